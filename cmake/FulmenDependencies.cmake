# Third-party C++ libraries: the system's copy if there is one, and otherwise a pinned release.

include(FetchContent)

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

# Puts Highway's headers on `target`'s include path. The CPU kernels use none of its compiled
# library, so nothing that links them needs libhwy at run time.
function(fulmen_use_highway target)
  find_path(FULMEN_HIGHWAY_INCLUDE_DIR hwy/highway.h DOC "The folder that holds hwy/")
  set(include_dir "${FULMEN_HIGHWAY_INCLUDE_DIR}")
  if(NOT include_dir)
    FetchContent_Declare(
      highway
      URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
      URL_HASH SHA256=566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e
      SOURCE_SUBDIR hwy) # It has no CMakeLists.txt, so nothing is built.
    FetchContent_MakeAvailable(highway)
    set(include_dir "${highway_SOURCE_DIR}")
  endif()
  target_include_directories(${target} SYSTEM PRIVATE "${include_dir}")
endfunction()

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
