# Third-party C++ libraries: the system's copy if there is one, and otherwise a pinned release.

include(FetchContent)

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

# Sets `variable` to the folder that holds HEADER: the system's, or else that of the RELEASE (an
# address and its SHA-256). Only headers are used, so that nothing needs the library at run time.
function(fulmen_find_headers variable)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PACKAGE" "RELEASE")
  # find_package would insist on a binary library beside them.
  find_path(${variable} ${arg_HEADER} DOC "The folder that holds ${arg_HEADER}")
  if(${variable})
    return()
  endif()
  list(POP_FRONT arg_RELEASE url sha256)
  message(NOTICE "Fulmen: ${arg_HEADER} is not installed, so ${url} is downloaded. If that fails, "
                 "install it (Debian: ${arg_PACKAGE}), or set ${variable}.")
  # With no CMakeLists.txt in SOURCE_SUBDIR, it is unpacked and not built.
  FetchContent_Declare(${arg_PACKAGE} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${arg_PACKAGE})
  find_path(${variable} ${arg_HEADER} PATHS "${${arg_PACKAGE}_SOURCE_DIR}" PATH_SUFFIXES include
            NO_DEFAULT_PATH REQUIRED)
endfunction()

fulmen_find_headers(
  FULMEN_HIGHWAY_INCLUDE_DIR
  HEADER hwy/highway.h
  RELEASE https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
          566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e
  PACKAGE libhwy-dev)

fulmen_find_headers(
  FULMEN_JSON_INCLUDE_DIR
  HEADER nlohmann/json.hpp
  RELEASE https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz
          8c4b26bf4b422252e13f332bc5e388ec0ab5c3443d24399acb675e68278d341f
  PACKAGE nlohmann-json3-dev)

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
