# The lists of kernels. Each gets a translation unit of its own in the build folder, so
# that they compile in parallel.

set(FULMEN_HEAD_DIMS 32 64 96 128 192 256)
set(FULMEN_PASSES forward backward paged)
set(FULMEN_DTYPE_NAMES fp16 bf16)
set(FULMEN_DTYPE_TYPES __half __nv_bfloat16)
set(FULMEN_GEMM_KERNELS tiled streamed)
set(FULMEN_GEMM_NAMES ${FULMEN_DTYPE_NAMES} fp8 int8 tf32)
set(FULMEN_GEMM_TYPES ${FULMEN_DTYPE_TYPES} __nv_fp8_e4m3 std::int8_t float)
set(FULMEN_GENERATED_DIR "${PROJECT_BINARY_DIR}/generated")

# A header, because nvcc would split a -D flag at its commas.
list(JOIN FULMEN_HEAD_DIMS "," head_dims)
configure_file("${PROJECT_SOURCE_DIR}/cmake/fulmen_head_dims.h.in"
               "${FULMEN_GENERATED_DIR}/fulmen_head_dims.h" @ONLY)

# Writes `backend`'s translation units from cmake/<backend>_*.cu.in, and lists them in `result`.
function(fulmen_generate_kernel_sources backend result)
  set(sources "")
  foreach(pass IN LISTS FULMEN_PASSES)
    foreach(dtype type IN ZIP_LISTS FULMEN_DTYPE_NAMES FULMEN_DTYPE_TYPES)
      foreach(head_dim IN LISTS FULMEN_HEAD_DIMS)
        set(source "${FULMEN_GENERATED_DIR}/${backend}_${pass}_${dtype}_d${head_dim}.cu")
        configure_file("${PROJECT_SOURCE_DIR}/cmake/${backend}_attention.cu.in" "${source}" @ONLY)
        list(APPEND sources "${source}")
      endforeach()
    endforeach()
  endforeach()
  foreach(kernel IN LISTS FULMEN_GEMM_KERNELS)
    foreach(dtype type IN ZIP_LISTS FULMEN_GEMM_NAMES FULMEN_GEMM_TYPES)
      set(source "${FULMEN_GENERATED_DIR}/${backend}_${kernel}_gemm_${dtype}.cu")
      configure_file("${PROJECT_SOURCE_DIR}/cmake/${backend}_gemm.cu.in" "${source}" @ONLY)
      list(APPEND sources "${source}")
    endforeach()
  endforeach()
  set(${result} "${sources}" PARENT_SCOPE)
endfunction()
