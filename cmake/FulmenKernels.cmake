# Each kernel gets a translation unit of its own in the build folder, so that they compile in
# parallel. The files named units.cmake under src/kernels/cuda list them.

set(FULMEN_HEAD_DIMS 32 64 96 128 192 256)
# The kernels with score modifiers serve the other head dims padded. Those that have all of them at
# once are the slowest to compile, and the least used unless a backend has no others.
set(FULMEN_SCORE_MOD_HEAD_DIMS 64 96 128 256)
set(FULMEN_ALL_MODS_HEAD_DIMS 64 128 256)
set(FULMEN_TYPE_fp16 __half)
set(FULMEN_TYPE_bf16 __nv_bfloat16)
set(FULMEN_TYPE_fp8 __nv_fp8_e4m3)
set(FULMEN_TYPE_int8 std::int8_t)
set(FULMEN_TYPE_tf32 float)
set(FULMEN_TYPE_fp32 float)

# A header, because nvcc would split a -D flag at its commas.
list(JOIN FULMEN_HEAD_DIMS "," head_dims)
list(JOIN FULMEN_ALL_MODS_HEAD_DIMS "," all_mods_head_dims)
list(JOIN FULMEN_SCORE_MOD_HEAD_DIMS "," score_mod_head_dims)
configure_file("${PROJECT_SOURCE_DIR}/cmake/fulmen_head_dims.h.in"
               "${FULMEN_GENERATED_DIR}/fulmen_head_dims.h" @ONLY)

# FULMEN_KERNELS lists dtypes, each perhaps with one head dim. The dispatch learns of it by a header.
string(REPLACE "," ";" FULMEN_KERNEL_SUBSET "${FULMEN_KERNELS}")
if(FULMEN_KERNELS MATCHES "^(all)?$")
  set(FULMEN_KERNEL_SUBSET fp16 bf16)
endif()
list(JOIN FULMEN_HEAD_DIMS "|" any_head_dim)
set(subset "")
foreach(entry IN LISTS FULMEN_KERNEL_SUBSET)
  if(NOT entry MATCHES "^(fp16|bf16)(_d(${any_head_dim}|512|576))?$")
    message(FATAL_ERROR "FULMEN_KERNELS has '${entry}'. Allowed are 'all', or a list of entries such "
                        "as bf16 and fp16_d128, with a head dim of ${head_dims}, 512 or 576.")
  endif()
  set(head_dim kEveryHeadDim)
  if(entry MATCHES "_d(.*)")
    set(head_dim ${CMAKE_MATCH_1})
  endif()
  set(dtype kFloat16)
  if(entry MATCHES "^bf16")
    set(dtype kBFloat16)
  endif()
  string(APPEND subset "{DType::${dtype}, ${head_dim}}, ")
endforeach()
configure_file("${PROJECT_SOURCE_DIR}/cmake/fulmen_kernel_subset.h.in"
               "${FULMEN_GENERATED_DIR}/fulmen_kernel_subset.h" @ONLY)

# Writes <name>_<dtype>_d<head dim>.cu for every pair, which instantiates LAUNCHER<type, head dim>
# from HEADER, and appends it to `units`. DTYPES or HEAD_DIMS may be left out. LAST is one more
# template argument.
#
# FULMEN_KERNELS may leave out any pair, so its launcher must be reached through with_kernel() of
# attention/dispatch.cuh. SERVES_HEAD_DIM is the head dim of a launcher that takes only a type.
function(fulmen_kernel_units name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;LAUNCHER;LAST;SERVES_HEAD_DIM" "DTYPES;HEAD_DIMS")
  set(header "${arg_HEADER}")
  foreach(axis DTYPES HEAD_DIMS)
    if(NOT arg_${axis})
      set(arg_${axis} none)
    endif()
  endforeach()
  foreach(dtype IN LISTS arg_DTYPES)
    foreach(head_dim IN LISTS arg_HEAD_DIMS)
      string(REPLACE "_dnone" "_d${arg_SERVES_HEAD_DIM}" pair "${dtype}_d${head_dim}")
      if(pair MATCHES "^(fp16|bf16)_d[0-9]" AND NOT dtype IN_LIST FULMEN_KERNEL_SUBSET
         AND NOT pair IN_LIST FULMEN_KERNEL_SUBSET)
        continue()
      endif()
      set(arguments ${FULMEN_TYPE_${dtype}} ${head_dim} ${arg_LAST})
      list(REMOVE_ITEM arguments none)
      list(JOIN arguments ", " arguments)
      set(instance "${arg_LAUNCHER}<${arguments}>")
      string(REGEX REPLACE "_d?none" "" file "${name}_${dtype}_d${head_dim}.cu")
      configure_file("${PROJECT_SOURCE_DIR}/cmake/kernel_unit.cu.in"
                     "${FULMEN_GENERATED_DIR}/${file}" @ONLY)
      list(APPEND units "${FULMEN_GENERATED_DIR}/${file}")
    endforeach()
  endforeach()
  set(units "${units}" PARENT_SCOPE)
endfunction()

# The units of a backend's forward and backward kernels: the plain ones, and those of each
# ScoreClass that is named after the header.
macro(fulmen_attention_units backend header)
  foreach(pass forward backward)
    string(REPLACE "<pass>" ${pass} pass_header "${header}")
    set(common HEADER ${pass_header} LAUNCHER ${backend}::launch_${pass} DTYPES fp16 bf16)
    fulmen_kernel_units(${backend}_${pass} ${common} HEAD_DIMS ${FULMEN_HEAD_DIMS}
                        LAST cuda::ScoreClass::kPlain)
    foreach(class ${ARGN})
      string(TOLOWER ${class} class_name)
      set(dims ${FULMEN_SCORE_MOD_HEAD_DIMS})
      if("${class}" STREQUAL "All" AND NOT "${ARGN}" STREQUAL "All")
        set(dims ${FULMEN_ALL_MODS_HEAD_DIMS})
      endif()
      fulmen_kernel_units(${backend}_${class_name}_${pass} ${common}
                          HEAD_DIMS ${dims} LAST cuda::ScoreClass::k${class})
    endforeach()
  endforeach()
endmacro()

# Lists in `result` the sources of one library of src/kernels/cuda: those under a folder named sm80
# or sm90, or for `generic` all the others.
function(fulmen_kernel_sources result library)
  set(root "${PROJECT_SOURCE_DIR}/src/kernels/cuda")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.cpp" "${root}/*.cu"
       "${root}/units.cmake")
  if(library STREQUAL "generic")
    list(FILTER files EXCLUDE REGEX "/sm[89]0/")
  else()
    list(FILTER files INCLUDE REGEX "/${library}/")
  endif()
  set(units "")
  foreach(file IN LISTS files)
    if(file MATCHES "units.cmake$")
      include("${root}/${file}")
    else()
      list(APPEND units "${root}/${file}")
    endif()
  endforeach()
  set(${result} "${units}" PARENT_SCOPE)
endfunction()
