# Turns CMAKE_CUDA_ARCHITECTURES into nvcc's flags. CMake's own translation won't do: Hopper's
# kernels need sm_90a however 9.0 was spelled, and older CMake rejects the suffix "a".

# Sets `result` to the architectures of this machine's GPUs, such as "90-real". It may be empty.
function(fulmen_native_architectures result)
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE output
    RESULT_VARIABLE status
    ERROR_QUIET)
  set(found "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${output}")
    list(TRANSFORM found REPLACE "^([0-9]+)\\.([0-9])$" "\\1\\2-real")
    list(REMOVE_DUPLICATES found)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Sets `flags_result` to the flags for generic GPU code, and `sm90_result` to whether Hopper is
# among `architectures`.
function(fulmen_architecture_flags architectures flags_result sm90_result)
  if(architectures MATCHES "^all(-major)?$")
    set(${flags_result} "-arch=${architectures}" PARENT_SCOPE)
    set(${sm90_result} ON PARENT_SCOPE)
    return()
  endif()

  if(architectures STREQUAL "native")
    fulmen_native_architectures(architectures)
    if(NOT architectures)
      message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is 'native', but nvidia-smi finds no GPU. "
                          "Name an architecture, such as 90, or set FULMEN_CUDA=OFF.")
    endif()
  endif()

  set(flags "")
  set(sm90 OFF)
  foreach(entry IN LISTS architectures)
    if(NOT entry MATCHES "^(([0-9][0-9]+)[af]?)(-real|-virtual)?$")
      message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES has '${entry}'. Allowed are 'native', 'all', "
                          "'all-major', or a list of entries such as 90, 90a and 90-real.")
    endif()
    set(name "${CMAKE_MATCH_1}")
    if(CMAKE_MATCH_2 EQUAL 90)
      set(sm90 ON)
    endif()
    if(NOT "${CMAKE_MATCH_3}" STREQUAL "-virtual")
      list(APPEND flags "-gencode=arch=compute_${name},code=sm_${name}")
    endif()
    if(NOT "${CMAKE_MATCH_3}" STREQUAL "-real")
      list(APPEND flags "-gencode=arch=compute_${name},code=compute_${name}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES flags)
  set(${flags_result} "${flags}" PARENT_SCOPE)
  set(${sm90_result} ${sm90} PARENT_SCOPE)
endfunction()
