#include "ops/attention/gpu.h"

#ifdef FULMEN_HAS_CUDA

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/warning.h"
#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/score_mod/gradients.h"
#include "kernels/cuda/attention/score_mod/renormalize.h"
#include "kernels/cuda/attention/sm90/backward/bias_gradient.h"
#include "kernels/cuda/attention/small/plan.h"
#include "kernels/cuda/attention/varlen_plan.h"
#include "ops/attention/staging.h"
#include "ops/gpu_call.h"
#include "ops/older_gpus.h"
#include "runtime/build.h"

namespace fulmen::ops {
namespace {

namespace cuda = kernels::cuda;
namespace sm90 = kernels::sm90;
using cuda::key_shape;
using cuda::query_shape;
using kernels::AttentionBackwardParams;
using kernels::AttentionForwardParams;
using kernels::AttentionProblem;
using kernels::HeadShape;
using kernels::HeadTensor;
using kernels::ScoreModParams;

int widest_dim(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return std::max(problem.head_dim, mod_params.value_dim);
}

bool is_wide(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return widest_dim(problem, mod_params) > kernels::kMaxHeadDim;
}

cuda::ForwardKernel forward_kernels(Backend backend, DType dtype, bool wide) {
  if (dtype == DType::kFloat32) return kernels::fp32::forward_kernels();
  if constexpr (runtime::kBuild.sm90) {
    if (backend == Backend::kSm90) {
      if (dtype == DType::kFloat8E4M3) return sm90::fp8_forward_kernels();
      return wide ? sm90::d512_forward_kernels() : sm90::forward_kernels();
    }
  }
  return kernels::sm80::forward_kernels();
}

cuda::BackwardKernel backward_kernels(Backend backend, DType dtype, bool wide) {
  if (dtype == DType::kFloat32) return kernels::fp32::backward_kernels();
  if constexpr (runtime::kBuild.sm90) {
    if (backend == Backend::kSm90) {
      return wide ? sm90::d512_backward_kernels() : sm90::backward_kernels();
    }
  }
  return kernels::sm80::backward_kernels();
}

/// The tiled kernels get `bias` copied, where that pays.
template <typename Params>
cuda::Kernel<Params> faster_of(cuda::Kernel<Params> tiled, cuda::Kernel<Params> small,
                               const Params& params, const ScoreModParams& mod_params,
                               const BiasCopy& bias, const cuda::Launch& launch) {
  if (!kernels::small::takes(params, mod_params)) return tiled;
  const double tiled_time = tiled.time(params, bias.planned(mod_params), launch);
  return small.time(params, mod_params, launch) < tiled_time ? small : tiled;
}

/// The dtype in which the kernels take q, k and v. bf16 holds every FP8 value exactly.
template <typename Params>
DType computed_dtype(const Checks& check, Backend backend, const Params& params,
                     const ScoreModParams& mod_params, const cuda::Launch& launch) {
  if (backend == Backend::kSm80) {
    return attention_dtype_on_sm80(check, params.q.dtype, widest_dim(params.problem, mod_params),
                                   launch);
  }
  if constexpr (runtime::kBuild.sm90) {
    if (params.q.dtype == DType::kFloat8E4M3 && !sm90::takes_fp8(params.problem, mod_params)) {
      static std::atomic<bool> warned{false};
      if (!warned.exchange(true)) {
        warn(
            "attention: FP8 inputs are widened to bfloat16 in workspace, and run at its speed, "
            "when they come with a mask, bias, softcap, ALiBi, dropout or a head dim above 256. "
            "This warning is given once.");
      }
      return DType::kBFloat16;
    }
  }
  return params.q.dtype;
}

/// Schedules count tiles in an int. The limit is far beyond any GPU's memory at useful head dims.
void check_tile_count(const Checks& check, const AttentionProblem& problem,
                      cuda::Cut::Along along) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 28;
  if (cuda::most_tiles(problem, {along, 64}) > kLimit / problem.heads) {
    check.bad_value("the batch has more than ", kLimit,
                    " tiles of 64 rows over all heads; split it");
  }
}

template <typename Params>
void stage_inputs(const Checks& check, Params& params, int value_dim, DType dtype,
                  Staging& staging) {
  const auto stage = [&](const char* name, HeadTensor& tensor, const HeadShape& shape) {
    if (tensor.dtype == dtype) {
      // The FP8 kernel reads pairs of elements, so it needs a zero after an odd number of them.
      const bool whole = dtype != DType::kFloat8E4M3 || shape.head_dim % 2 == 0;
      if (whole && cuda::addressable(tensor, shape)) return;
      if (shape.rows > 0) warn_of_copy_once(check, name);
    }
    staging.add(tensor, shape, dtype);
  };
  stage("q", params.q, query_shape(params.problem));
  stage("k", params.k, key_shape(params.problem));
  stage("v", params.v, key_shape(params.problem, value_dim));
}

/// TMA can't describe a tensor with no rows. One row that no query sees stands in for it, and is
/// never read.
void add_unseen_key(AttentionForwardParams& params, ScoreModParams& mod_params) {
  params.k = params.v = {.data = params.q.data, .dtype = params.q.dtype};
  params.problem.k_rows = 1;
  params.problem.q_offsets = {};
  params.problem.has_q_offset = true;
  params.problem.q_offset = -kernels::kUnbounded;
  params.problem.window_right = 0;
  ScoreModParams kept;
  kept.value_dim = mod_params.value_dim;
  kept.sinks = mod_params.sinks;
  mod_params = kept;
}

void clear_gradients(const AttentionBackwardParams& params, int value_dim,
                     const cuda::Launch& launch) {
  cuda::add_parts({params.dq, query_shape(params.problem)}, nullptr, launch);
  cuda::add_parts({params.dk, key_shape(params.problem)}, nullptr, launch);
  cuda::add_parts({params.dv, key_shape(params.problem, value_dim)}, nullptr, launch);
}

}  // namespace

void run_on_gpu(const Checks& check, Backend backend, AttentionForwardParams params,
                ScoreModParams mod_params, const Context& context) {
  check_tile_count(check, params.problem, cuda::Cut::Along::kQueries);
  GpuCall call(check, context);
  const DType dtype = computed_dtype(check, backend, params, mod_params, call.launch());
  Staging staging;
  stage_inputs(check, params, mod_params.value_dim, dtype, staging);
  if (dtype == DType::kFloat32)
    staging.add_result(params.out, query_shape(params.problem, mod_params.value_dim));
  const bool keyless = params.problem.k_rows == 0;
  BiasCopy bias(mod_params.bias, params.problem);
  const auto kernel =
      faster_of(forward_kernels(backend, dtype, is_wide(params.problem, mod_params)),
                kernels::small::forward_kernels(), params, mod_params, bias, call.launch());
  if (keyless) add_unseen_key(params, mod_params);
  if (kernel.run != kernels::small::forward_kernels().run) {
    mod_params = bias.planned(mod_params);
    bias.add(staging);
  }
  params.workspace = staging.copy(call, kernel.workspace(params, mod_params, call.launch()));
  bias.replace(mod_params.bias);
  if (keyless) params.k.data = params.v.data = params.q.data;  // A staged q has only now a place.
  kernel.run(params, mod_params, call.launch());
  staging.finish(call);
}

void run_on_gpu(const Checks& check, Backend backend, AttentionBackwardParams params,
                ScoreModParams mod_params, const kernels::ScoreModGradients& further,
                const Context& context) {
  const AttentionProblem& problem = params.problem;
  check_tile_count(check, problem, cuda::Cut::Along::kQueries);
  check_tile_count(check, problem, cuda::Cut::Along::kKeys);
  GpuCall call(check, context);
  const cuda::Launch& launch = call.launch();
  if (backend == Backend::kSm80) {
    kernels::sm80::require_architecture(launch, 80, check.operation(), "the backward pass");
    kernels::sm80::require_shared(launch, kernels::sm80::kTightShared, check.operation(),
                                  "the backward pass");
  }
  const DType dtype = computed_dtype(check, backend, params, mod_params, launch);
  Staging staging;
  stage_inputs(check, params, mod_params.value_dim, dtype, staging);
  // No warning here: autograd, not the caller, chooses the gradient's dtype and layout.
  const HeadShape shape = query_shape(problem, mod_params.value_dim);
  if (params.dout.dtype != dtype || !cuda::addressable(params.dout, shape)) {
    staging.add(params.dout, shape, dtype);
  }
  if (dtype == DType::kFloat32) {
    if (params.out.dtype != dtype) staging.add(params.out, shape, dtype);
    staging.add_result(params.dq, query_shape(problem));
    staging.add_result(params.dk, key_shape(problem));
    staging.add_result(params.dv, key_shape(problem, mod_params.value_dim));
  }

  const bool meet = problem.q_rows > 0 && problem.k_rows > 0 && problem.tensor_batch() > 0;
  const bool goes_further = further.dbias.present() || further.dsinks.present();
  BiasCopy bias(mod_params.bias, problem);
  const auto kernel =
      faster_of(backward_kernels(backend, dtype, is_wide(problem, mod_params)),
                kernels::small::backward_kernels(), params, mod_params, bias, launch);
  if (kernel.run != kernels::small::backward_kernels().run) bias.add(staging);
  const std::size_t kernel_bytes = kernels::round_up(
      std::max(meet ? kernel.workspace(params, mod_params, launch) : 0,
               goes_further
                   ? cuda::score_mod_gradients_workspace(params, mod_params, further, launch)
                   : 0),
      kWorkspaceAlignment);
  const bool renormalizes = meet && cuda::needs_renormalizing(mod_params);
  params.workspace = staging.copy(
      call,
      kernel_bytes + (renormalizes ? cuda::renormalized_bytes(params, mod_params.value_dim) : 0));
  bias.replace(mod_params.bias);
  if (renormalizes) {
    const AttentionBackwardParams given = params;
    params = cuda::renormalized(given, mod_params.value_dim,
                                static_cast<std::byte*>(params.workspace) + kernel_bytes);
    cuda::renormalize(given, params, mod_params, launch);
  }
  if (meet) {
    kernel.run(params, mod_params, launch);
  } else {
    clear_gradients(params, mod_params.value_dim, launch);
  }
  staging.finish(call);
  cuda::BiasKernel faster = nullptr;
  if constexpr (runtime::kBuild.sm90) {
    if (backend == Backend::kSm90) faster = kernels::sm90::try_bias_gradient;
  }
  if (goes_further) cuda::score_mod_gradients(params, mod_params, further, faster, launch);
}

}  // namespace fulmen::ops

#endif
