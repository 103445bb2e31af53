# Third-party C++ libraries: the system's copy if there is one, and otherwise a pinned release.

include(FetchContent)
include(FulmenHighway)

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

fulmen_find_highway()

# Defines GTest::gtest_main and GTest::gmock.
function(fulmen_find_googletest)
  find_package(GTest CONFIG QUIET)
  if(TARGET GTest::gtest_main AND TARGET GTest::gmock)
    return()
  endif()
  FetchContent_Declare(
    googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7 SYSTEM)
  set(INSTALL_GTEST OFF)
  set(BUILD_SHARED_LIBS OFF)
  FetchContent_MakeAvailable(googletest)
endfunction()
