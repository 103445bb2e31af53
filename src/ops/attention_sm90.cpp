#include "ops/attention_sm90.h"

#ifdef FULMEN_HAS_SM90

#include <atomic>

#include "core/warning.h"
#include "kernels/cuda/sm90/sm90.h"
#include "ops/gpu_call.h"
#include "ops/staging.h"

namespace fulmen::ops {
namespace {

namespace sm90 = kernels::sm90;
using kernels::AttentionProblem;
using kernels::HeadShape;
using kernels::HeadTensor;

HeadShape query_shape(const AttentionProblem& problem) {
  return {problem.tensor_batch(), problem.q_rows, problem.heads, problem.head_dim};
}

HeadShape key_shape(const AttentionProblem& problem) {
  return {problem.tensor_batch(), problem.k_rows, problem.kv_heads, problem.head_dim};
}

template <typename Params>
void stage_inputs(const Checks& check, Params& params, Staging& staging) {
  const auto stage = [&](const char* name, HeadTensor& tensor, const HeadShape& shape) {
    if (sm90::addressable(tensor, shape)) return;
    if (shape.rows > 0) warn_of_copy_once(check, name);
    staging.add(tensor, shape, tensor.dtype);
  };
  stage("q", params.q, query_shape(params.problem));
  stage("k", params.k, key_shape(params.problem));
  stage("v", params.v, key_shape(params.problem));
}

}  // namespace

void run_on_sm90(const Checks& check, kernels::AttentionForwardParams params,
                 const Context& context) {
  GpuCall call(check, context);
  Staging staging;
  stage_inputs(check, params, staging);
  params.workspace = staging.copy(call, sm90::attention_forward_workspace(params));
  sm90::attention_forward(params, call.launch());
}

void run_on_sm90(const Checks& check, kernels::AttentionBackwardParams params,
                 const Context& context) {
  GpuCall call(check, context);
  Staging staging;
  stage_inputs(check, params, staging);
  // No warning here: autograd, not the caller, chooses the gradient's dtype and layout.
  const HeadShape shape = query_shape(params.problem);
  if (params.dout.dtype != params.q.dtype || !sm90::addressable(params.dout, shape)) {
    staging.add(params.dout, shape, params.q.dtype);
  }
  params.workspace = staging.copy(call, sm90::attention_backward_workspace(params, call.launch()));
  sm90::attention_backward(params, call.launch());
}

void run_on_sm90(const Checks& check, kernels::PagedAttentionParams params,
                 const Context& context) {
  GpuCall call(check, context);
  const kernels::PagePools& cache = params.cache;
  const HeadShape pool{cache.table.pages, cache.table.page_size, params.problem.kv_heads,
                       params.problem.head_dim};
  if (pool.batch > 0 &&
      !(sm90::has_whole_chunks(cache.k, pool) && sm90::has_whole_chunks(cache.v, pool))) {
    static std::atomic<bool> warned{false};
    if (!warned.exchange(true)) {
      warn(
          "paged_attention: the pools are read byte by byte, which is many times slower, "
          "because their head dim has a stride other than 1, or its size, their address or "
          "another stride is not a multiple of 16 bytes. This warning is given once.");
    }
  }
  params.workspace = call.workspace(sm90::paged_attention_workspace(params, call.launch()));
  sm90::paged_attention(params, call.launch());
}

}  // namespace fulmen::ops

#endif
