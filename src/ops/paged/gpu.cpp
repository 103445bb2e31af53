#include "ops/paged/gpu.h"

#ifdef FULMEN_HAS_CUDA

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/warning.h"
#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/split_kv.h"
#include "ops/attention/staging.h"
#include "ops/gpu_call.h"
#include "ops/older_gpus.h"
#include "runtime/build.h"

namespace fulmen::ops {
namespace {

namespace cuda = kernels::cuda;

cuda::PagedKernel paged_kernels(Backend backend, DType dtype) {
  if (dtype == DType::kFloat32) return kernels::fp32::paged_kernels();
  if constexpr (runtime::kBuild.sm90) {
    if (backend == Backend::kSm90) return kernels::sm90::paged_kernels();
  }
  return kernels::sm80::paged_kernels();
}

/// A schedule counts rows, tiles and blocks of keys in an int.
void check_size(const Checks& check, const kernels::PagedAttentionParams& params,
                const cuda::Launch& launch) {
  const kernels::AttentionProblem& problem = params.problem;
  const std::int64_t sequences = sequence_count(problem);
  const std::int64_t vectors =
      (std::int64_t{problem.tensor_batch()} * problem.q_rows + sequences) * problem.heads;
  const std::int64_t tiles = sequences + std::int64_t{2} * launch.multiprocessors;
  if (vectors > cuda::kMostPagedWork ||
      tiles * (params.cache.table.capacity / 32 + 1) > cuda::kMostPagedWork) {
    check.bad_value(
        "the batch has more than 2^30 heads over all its tokens, or page_table has room for more "
        "than 2^35 keys over all its sequences; split it");
  }
}

void warn_of_slow_pools(const kernels::PagedAttentionParams& params, int value_dim) {
  const kernels::HeadShape keys = kernels::pool_shape(params);
  kernels::HeadShape values = keys;
  values.head_dim = value_dim;
  if (keys.batch == 0 || (cuda::has_whole_chunks(params.cache.k, keys) &&
                          cuda::has_whole_chunks(params.cache.v, values))) {
    return;
  }
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  warn(
      "paged_attention: the pools are read byte by byte, which is many times slower, "
      "because their head dim has a stride other than 1, or its size, their address or "
      "another stride is not a multiple of 16 bytes. This warning is given once.");
}

}  // namespace

void run_on_gpu(const Checks& check, Backend backend, kernels::PagedAttentionParams params,
                const kernels::ScoreModParams& mod_params, const Context& context) {
  warn_of_slow_pools(params, mod_params.value_dim);
  GpuCall call(check, context);
  const int dim = std::max(params.problem.head_dim, mod_params.value_dim);
  const DType dtype = backend == Backend::kSm80
                          ? attention_dtype_on_sm80(check, params.q.dtype, dim, call.launch())
                          : params.q.dtype;
  check_size(check, params, call.launch());
  Staging staging;
  if (dtype != params.q.dtype) {
    // The fp32 kernel reads pools of any dtype in place.
    staging.add(params.q, cuda::query_shape(params.problem), dtype);
    staging.add_result(params.out, cuda::query_shape(params.problem, mod_params.value_dim));
  }
  const cuda::PagedKernel kernel = paged_kernels(backend, dtype);
  params.workspace = staging.copy(call, kernel.workspace(params, mod_params, call.launch()));
  kernel.run(params, mod_params, call.launch());
  staging.finish(call);
}

}  // namespace fulmen::ops

#endif
