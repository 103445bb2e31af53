# Finds libraries of which only the headers are used, so that nothing needs them at run time.

# Unpacks a pinned release into `dir`, if it can be downloaded.
function(fulmen_unpack_release dir url sha256)
  cmake_path(GET url FILENAME name)
  set(archive "${dir}/archive-${name}")
  file(DOWNLOAD ${url} "${archive}" STATUS status TIMEOUT 60 TLS_VERIFY ON)
  list(GET status 0 code)
  if(NOT code EQUAL 0)
    message(STATUS "Fulmen: can't download ${url}: ${status}")
    return()
  endif()
  file(SHA256 "${archive}" digest)
  if(NOT digest STREQUAL sha256)
    message(WARNING "Ignoring ${url}: its SHA-256 is ${digest}, not ${sha256}.")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${dir}")
endfunction()

# Unpacks the distribution's package into `dir`, for networks that reach only a package mirror.
# apt keeps its lists in `dir` too, so this needs no root and changes nothing on the system.
function(fulmen_unpack_package dir name)
  file(MAKE_DIRECTORY "${dir}/lists/partial")
  set(apt apt-get -qq "-oDir::State::Lists=${dir}/lists" "-oDir::Cache=${dir}/lists")
  execute_process(COMMAND ${apt} update OUTPUT_QUIET ERROR_QUIET TIMEOUT 120)
  execute_process(COMMAND ${apt} download ${name} WORKING_DIRECTORY "${dir}" ERROR_QUIET
                  TIMEOUT 120)
  file(REMOVE_RECURSE "${dir}/lists")
  file(GLOB package "${dir}/${name}*.deb")
  if(package)
    execute_process(COMMAND dpkg-deb --extract "${package}" "${dir}")
  endif()
endfunction()

# Sets `variable` to the folder that holds HEADER: the system's, else that of the RELEASE (an
# address and its SHA-256), else that of the Debian PACKAGE.
function(fulmen_find_headers variable)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PACKAGE" "RELEASE")
  set(dir "${PROJECT_BINARY_DIR}/${arg_PACKAGE}")
  find_path(${variable} ${arg_HEADER} DOC "The folder that holds ${arg_HEADER}")
  foreach(origin RELEASE PACKAGE)
    if(NOT ${variable})
      cmake_language(CALL fulmen_unpack_${origin} "${dir}" ${arg_${origin}})
      file(GLOB unpacked "${dir}/*")
      find_path(${variable} ${arg_HEADER} PATHS ${unpacked} PATH_SUFFIXES include NO_DEFAULT_PATH)
    endif()
  endforeach()
  if(NOT ${variable})
    message(FATAL_ERROR "${arg_HEADER} is not installed and can't be downloaded. Install it "
                        "(Debian: ${arg_PACKAGE}), or set ${variable}.")
  endif()
endfunction()
