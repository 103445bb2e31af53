# The list of attention kernels. Each gets a translation unit of its own in the build folder, so
# that they compile in parallel.

set(FULMEN_HEAD_DIMS 32 64 96 128 192 256)
set(FULMEN_PASSES forward backward paged)
set(FULMEN_DTYPE_NAMES fp16 bf16)
set(FULMEN_DTYPE_TYPES __half __nv_bfloat16)
set(FULMEN_GENERATED_DIR "${PROJECT_BINARY_DIR}/generated")

# A header, because nvcc would split a -D flag at its commas.
list(JOIN FULMEN_HEAD_DIMS "," head_dims)
configure_file("${PROJECT_SOURCE_DIR}/cmake/fulmen_head_dims.h.in"
               "${FULMEN_GENERATED_DIR}/fulmen_head_dims.h" @ONLY)

# Writes `backend`'s translation units from cmake/<backend>_attention.cu.in, and lists them in
# `result`.
function(fulmen_generate_attention_sources backend result)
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
  set(${result} "${sources}" PARENT_SCOPE)
endfunction()
