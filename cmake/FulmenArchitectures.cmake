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

# Sets `result` to `architectures` as a plain list, whatever word stands for it.
function(fulmen_list_architectures architectures result)
  if(architectures STREQUAL "native")
    fulmen_native_architectures(architectures)
    if(NOT architectures)
      message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is 'native', but nvidia-smi finds no GPU. "
                          "Name an architecture, such as 90, or set FULMEN_CUDA=OFF.")
    endif()
  elseif(architectures MATCHES "^all(-major)?$")
    set(major "${CMAKE_MATCH_1}")
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE output)
    string(REGEX MATCHALL "[0-9]+" architectures "${output}")
    list(FILTER architectures EXCLUDE REGEX "^[1-6].$")
    if(major)
      list(FILTER architectures INCLUDE REGEX "0$|^75$")
    endif()
    list(SORT architectures COMPARE NATURAL)
    list(POP_BACK architectures newest)
    list(TRANSFORM architectures APPEND -real)
    list(APPEND architectures ${newest})
  endif()
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

# Sets FULMEN_GENERIC_GENCODE, FULMEN_SM80_GENCODE and FULMEN_HAS_SM90, and writes the header that
# tells the library which code it has.
#
# The sm80 backend uses nothing newer than Ampere's instructions, so newer GPUs get it from
# compute_80. Hopper has a backend of its own, and gets machine code for this one only if the build
# has no PTX that would do.
function(fulmen_choose_gpu_code architectures)
  fulmen_list_architectures("${architectures}" architectures)
  foreach(list generic sm80 machine_code exact_code ptx)
    set(${list} "")
  endforeach()
  set(hopper OFF)
  foreach(entry IN LISTS architectures)
    if(NOT entry MATCHES "^([7-9][0-9]|[1-9][0-9][0-9])([af]?)(-real|-virtual)?$")
      message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES has '${entry}'. Allowed are 'native', 'all', "
                          "'all-major', or a list of entries from 70 up, such as 86, 90a and "
                          "90-real.")
    endif()
    set(number "${CMAKE_MATCH_1}")
    set(name "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    set(kind "${CMAKE_MATCH_3}")
    set(source ${number})
    if(number GREATER_EQUAL 90)
      set(source 80)
    endif()
    if(number EQUAL 90)
      set(hopper ON)
    endif()
    if(NOT kind STREQUAL "-virtual")
      list(APPEND generic "-gencode=arch=compute_${name},code=sm_${name}")
      list(APPEND sm80 "-gencode=arch=compute_${source},code=sm_${number}")
      if(name MATCHES "a$")
        list(APPEND exact_code ${number})
      else()
        list(APPEND machine_code ${number})
      endif()
    endif()
    if(NOT kind STREQUAL "-real")
      list(APPEND generic "-gencode=arch=compute_${number},code=compute_${number}")
      list(APPEND sm80 "-gencode=arch=compute_${source},code=compute_${source}")
      list(APPEND ptx ${number})
    endif()
  endforeach()
  if(ptx MATCHES "(^|;)8.(;|$)")
    list(FILTER sm80 EXCLUDE REGEX "code=sm_90$")
  endif()
  list(REMOVE_DUPLICATES generic)
  list(REMOVE_DUPLICATES sm80)
  set(FULMEN_GENERIC_GENCODE "${generic}" PARENT_SCOPE)
  set(FULMEN_SM80_GENCODE "${sm80}" PARENT_SCOPE)
  set(FULMEN_HAS_SM90 ${hopper} PARENT_SCOPE)

  list(JOIN machine_code "," machine_code)
  list(JOIN exact_code "," exact_code)
  list(JOIN ptx "," ptx)
  configure_file("${PROJECT_SOURCE_DIR}/cmake/fulmen_gpu_code.h.in"
                 "${FULMEN_GENERATED_DIR}/fulmen_gpu_code.h" @ONLY)
endfunction()
