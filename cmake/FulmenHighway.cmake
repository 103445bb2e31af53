# Finds Highway's headers. The CPU kernels use none of its compiled library, so nothing that links
# them needs libhwy at run time.

set(FULMEN_HIGHWAY_URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz)
set(FULMEN_HIGHWAY_SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)

# Unpacks the pinned release into `dir`, if it can be downloaded.
function(fulmen_unpack_highway_release dir)
  set(archive "${dir}/highway.tar.gz")
  file(DOWNLOAD ${FULMEN_HIGHWAY_URL} "${archive}" STATUS status TIMEOUT 60 TLS_VERIFY ON)
  list(GET status 0 code)
  if(NOT code EQUAL 0)
    message(STATUS "Fulmen: can't download ${FULMEN_HIGHWAY_URL}: ${status}")
    return()
  endif()
  file(SHA256 "${archive}" digest)
  if(NOT digest STREQUAL FULMEN_HIGHWAY_SHA256)
    message(WARNING "Ignoring ${FULMEN_HIGHWAY_URL}: its SHA-256 is ${digest}, "
                    "not ${FULMEN_HIGHWAY_SHA256}.")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${dir}")
endfunction()

# Unpacks the distribution's package into `dir`, for networks that reach only a package mirror.
# apt keeps its lists in `dir` too, so this needs no root and changes nothing on the system.
function(fulmen_unpack_highway_package dir)
  file(MAKE_DIRECTORY "${dir}/lists/partial")
  set(apt apt-get -qq "-oDir::State::Lists=${dir}/lists" "-oDir::Cache=${dir}/lists")
  execute_process(COMMAND ${apt} update OUTPUT_QUIET ERROR_QUIET TIMEOUT 120)
  execute_process(COMMAND ${apt} download libhwy-dev WORKING_DIRECTORY "${dir}" ERROR_QUIET
                  TIMEOUT 120)
  file(REMOVE_RECURSE "${dir}/lists")
  file(GLOB package "${dir}/libhwy-dev*.deb")
  if(package)
    execute_process(COMMAND dpkg-deb --extract "${package}" "${dir}")
  endif()
endfunction()

# Sets FULMEN_HIGHWAY_INCLUDE_DIR.
function(fulmen_find_highway)
  set(dir "${PROJECT_BINARY_DIR}/highway")
  find_path(FULMEN_HIGHWAY_INCLUDE_DIR hwy/highway.h DOC "The folder that holds hwy/highway.h")
  foreach(origin release package)
    if(NOT FULMEN_HIGHWAY_INCLUDE_DIR)
      cmake_language(CALL fulmen_unpack_highway_${origin} "${dir}")
      file(GLOB unpacked "${dir}/highway-*" "${dir}/usr/include")
      find_path(FULMEN_HIGHWAY_INCLUDE_DIR hwy/highway.h PATHS ${unpacked} NO_DEFAULT_PATH)
    endif()
  endforeach()
  if(NOT FULMEN_HIGHWAY_INCLUDE_DIR)
    message(FATAL_ERROR "Highway's headers are not installed and can't be downloaded. Install them "
                        "(Debian: libhwy-dev), or set FULMEN_HIGHWAY_INCLUDE_DIR.")
  endif()
endfunction()
