// Routing. A warp chooses a token's experts, and one block sorts all the choices by counting them.
// The order of an expert's rows differs from run to run, which changes no row's bits.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/layers/row_chunk.cuh"
#include "kernels/cuda/moe/routing.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kCombiningThreads = 128;

FULMEN_DEVICE std::uint64_t warp_largest(std::uint64_t key) {
#if __CUDA_ARCH__ >= 800
  const std::uint32_t high = __reduce_max_sync(kWholeWarp, static_cast<std::uint32_t>(key >> 32));
  return std::uint64_t{high} << 32 |
         __reduce_max_sync(kWholeWarp, key >> 32 == high ? static_cast<std::uint32_t>(key) : 0U);
#else
  return warp_fold(key, max<std::uint64_t>);
#endif
}

/// Lane j gets the expert with the j-th largest key. The first keys stay in registers.
template <typename KeyOf>
FULMEN_DEVICE int largest_keys(const Routing& routing, const KeyOf& key_of) {
  constexpr int kHeld = 8;
  std::uint64_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = 32 * i + lane_index();
    const std::uint64_t key = key_of(min(expert, routing.experts - 1));
    held[i] = expert < routing.experts ? key : 0;
  }
  int own = 0;
  std::uint64_t most = ~std::uint64_t{0};
#pragma unroll 1
  for (int j = 0; j < routing.top_k; ++j) {
    std::uint64_t best = 0;
    const auto offer = [&](std::uint64_t key) { best = key <= most ? max(best, key) : best; };
#pragma unroll
    for (const std::uint64_t key : held) offer(key);
#pragma unroll 1
    for (int expert = 32 * kHeld + lane_index(); expert < routing.experts; expert += 32) {
      offer(key_of(expert));
    }
    best = warp_largest(best);
    if (lane_index() == j) own = expert_of(best);
    most = best - 1;
  }
  return own;
}

struct Choice {
  int expert;
  float weight;
};

template <typename Logits>
FULMEN_DEVICE Choice choose_by_softmax(const Routing& routing, const Logits& logit_of) {
  const int own =
      largest_keys(routing, [&](int expert) { return choice_key(logit_of(expert), expert); });
  const float top = logit_of(uniform(own));
  const float weight = lane_index() < routing.top_k ? expf(logit_of(own) - top) : 0;
  float sum = routing.renormalize ? weight : 0;
  for (int expert = lane_index(); !routing.renormalize && expert < routing.experts; expert += 32) {
    sum += expf(logit_of(expert) - top);
  }
  return {own, weight / warp_fold(sum, plus<float>)};
}

/// A bit for each. A lane scores one group, and counts those that beat it.
template <typename Logits>
FULMEN_DEVICE unsigned open_groups(const Routing& routing, const Logits& logit_of) {
  const SigmoidScores& sigmoid = routing.sigmoid;
  if (sigmoid.top_groups == 0) return ~0U;
  const int groups = routing.experts / sigmoid.group_size;
  const std::uint64_t key = lane_index() < groups ? sigmoid.group_key(lane_index(), logit_of) : 0;
  int better = 0;
  for (int group = 0; group < groups; ++group) better += __shfl_sync(kWholeWarp, key, group) > key;
  return __ballot_sync(kWholeWarp, better < sigmoid.top_groups);
}

template <typename Logits>
FULMEN_DEVICE Choice choose_by_sigmoid(const Routing& routing, const Logits& logit_of) {
  const SigmoidScores& sigmoid = routing.sigmoid;
  const unsigned open = open_groups(routing, logit_of);
  const int own = largest_keys(routing, [&](int expert) -> std::uint64_t {
    if ((open >> expert / sigmoid.group_size & 1) == 0) return 0;
    return choice_key(sigmoid.score(logit_of(expert), expert), expert);
  });
  const float weight = lane_index() < routing.top_k ? SigmoidScores::weight(logit_of(own)) : 0;
  return {own, weight * sigmoid.factor(routing.renormalize, warp_fold(weight, plus<float>))};
}

/// Lane j keeps the j-th choice, and gives its expert, which it also leaves in `rows`.
template <bool kSigmoid, typename Logit>
FULMEN_DEVICE int choose(const Routing& routing, int token) {
  const Matrix& logits = routing.logits;
  const Logit* row = static_cast<const Logit*>(logits.data) + logits.offset(0, token, 0);
  const auto logit_of = [&](int expert) {
    return static_cast<float>(row[expert * logits.column_stride]);
  };
  const Choice choice =
      kSigmoid ? choose_by_sigmoid(routing, logit_of) : choose_by_softmax(routing, logit_of);
  if (lane_index() < routing.top_k)
    routing.set_choice(token, lane_index(), choice.expert, choice.weight);
  return choice.expert;
}

/// Sorts one block's choices with a single barrier: a choice's row is the number of those before
/// it.
FULMEN_DEVICE void rank_choices(const Routing& routing, int token, int expert) {
  __shared__ int chosen[kWarps * kMostChoices];
  const int choices = routing.tokens * routing.top_k;
  const int own = token * routing.top_k + lane_index();
  const bool has_choice = token < routing.tokens && lane_index() < routing.top_k;
  if (has_choice) chosen[own] = expert;
  __syncthreads();
  if (has_choice) {
    int row = 0;
#pragma unroll 4
    for (int i = 0; i < choices; ++i) row += chosen[i] < expert + (i < own);
    routing.rows[own] = row;
    routing.sources[row] = token;
  }
  // From the far end, whose warps are the likeliest to have no token.
  for (int group = kThreads - 1 - static_cast<int>(threadIdx.x); group < routing.experts;
       group += kThreads) {
    int end = 0;
#pragma unroll 4
    for (int i = 0; i < choices; ++i) end += chosen[i] <= group;
    routing.ends[group] = end;
  }
}

template <bool kSigmoid, typename Logit>
__global__ void __launch_bounds__(kThreads) route_kernel(const __grid_constant__ Routing routing) {
  pdl_trigger();
  pdl_wait();
  const int token = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const int expert = token < routing.tokens ? choose<kSigmoid, Logit>(routing, token) : 0;
  if (gridDim.x == 1) rank_choices(routing, token, expert);
}

/// One block sorts the choices of many.
__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Routing routing) {
  int* next = dynamic_shared<int[kMostExperts]>();
  const int thread = static_cast<int>(threadIdx.x);
  const int choices = routing.tokens * routing.top_k;
  for (int expert = thread; expert < routing.experts; expert += kThreads) next[expert] = 0;
  pdl_trigger();
  pdl_wait();
  __syncthreads();
#pragma unroll 8
  for (int i = thread; i < choices; i += kThreads) atomicAdd(&next[routing.rows[i]], 1);
  __syncthreads();
  for (int first = 0, start = 0; thread < 32 && first < routing.experts; first += 32) {
    const int expert = first + thread;
    const int count = expert < routing.experts ? next[expert] : 0;
    const int end = start + warp_scan(count, plus<int>);
    if (expert < routing.experts) {
      next[expert] = end - count;
      routing.ends[expert] = end;
    }
    start = __shfl_sync(kWholeWarp, end, 31);
  }
  __syncthreads();
  for (int i = thread; i < choices; i += kThreads) {
    const int row = routing.rows[i] = atomicAdd(&next[routing.rows[i]], 1);
    routing.sources[row] = i / routing.top_k;
  }
}

struct GatherParams {
  const std::int32_t* sources;
  Matrix x, to;
  int rows, columns;
};

/// A warp has one row.
__global__ void __launch_bounds__(kThreads, 2)
    gather_kernel(const __grid_constant__ GatherParams params) {
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= params.rows) return;
  const auto* from =
      static_cast<const std::uint16_t*>(params.x.data) + params.x.offset(0, params.sources[row], 0);
  auto* to = static_cast<std::uint16_t*>(params.to.data) + params.to.offset(0, row, 0);
  const auto places = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  const int chunks = params.x.column_stride == 1 && places % 16 == 0 ? params.columns / 8 : 0;
#pragma unroll 4
  for (int i = lane_index(); i < chunks; i += 32) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (int i = 8 * chunks + lane_index(); i < params.columns; i += 32) {
    to[i] = from[i * params.x.column_stride];
  }
}

/// A thread has a chunk of a row. Its lane fetches one choice for the warp.
template <bool kWhole>
__global__ void __launch_bounds__(kCombiningThreads)
    combine_kernel(const __grid_constant__ CombineParams params) {
  using namespace rows;
  constexpr int kInFlight = 8;
  const Routing& routing = params.routing;
  const int across = ceil_div(params.columns, kCombiningThreads * kSize);
  const int token = static_cast<int>(blockIdx.x) / across;
  const int first =
      (static_cast<int>(blockIdx.x) % across * kCombiningThreads + static_cast<int>(threadIdx.x)) *
      kSize;
  const int choice = token * routing.top_k + min(lane_index(), routing.top_k - 1);
  const Chunk<kWhole> own(0, token, first, params.columns);
  pdl_trigger();
  pdl_wait();
  const int row = routing.rows[choice];
  const float weight = routing.weights[choice];
  Values sums{};
#pragma unroll 1
  for (int done = 0; done < routing.top_k; done += kInFlight) {
    Bits bits[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      bits[j] = Chunk<kWhole>(0, __shfl_sync(kWholeWarp, row, done + j), first,
                              done + j < routing.top_k ? params.columns : 0)
                    .fetch(params.results);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (done + j >= routing.top_k) break;
      const float factor = __shfl_sync(kWholeWarp, weight, done + j);
      const Values x = chunks::to_float(bits[j], params.results.dtype);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums.at[i] = fmaf(factor, x.at[i], sums.at[i]);
    }
  }
  own.write(params.out, sums);
}

template <typename Logit>
void launch_route(const Routing& routing, const Launch& launch) {
  const auto run = routing.sigmoid.is_used ? launch_kernel<route_kernel<true, Logit>, Routing>
                                           : launch_kernel<route_kernel<false, Logit>, Routing>;
  run(routing, {ceil_div(routing.tokens, kWarps), kThreads}, launch, "routing");
}

}  // namespace

void route(const Routing& routing, const Launch& launch) {
  const DType dtype = routing.logits.dtype;
  (dtype == DType::kFloat32   ? launch_route<float>
   : dtype == DType::kFloat16 ? launch_route<__half>
                              : launch_route<__nv_bfloat16>)(routing, launch);
  if (routing.tokens <= kWarps) return;
  launch_kernel<sort_kernel>(
      routing, {1, kThreads, routing.experts * static_cast<int>(sizeof(int))}, launch, "routing");
}

void gather(const Routing& routing, const Matrix& x, const Matrix& to, int columns,
            const Launch& launch) {
  const GatherParams params{routing.sources, x, to, routing.tokens * routing.top_k, columns};
  launch_kernel<gather_kernel>(params, {ceil_div(params.rows, kWarps), kThreads}, launch,
                               "gathering tokens");
}

void combine(const CombineParams& params, const Launch& launch) {
  const int across = ceil_div(params.columns, kCombiningThreads * chunks::kSize);
  const bool is_whole = lies_in_runs(params.results, params.columns, chunks::kSize) &&
                        lies_in_runs(params.out, params.columns, chunks::kSize);
  const auto run = is_whole ? launch_kernel<combine_kernel<true>, CombineParams>
                            : launch_kernel<combine_kernel<false>, CombineParams>;
  run(params, {params.routing.tokens * across, kCombiningThreads}, launch, "combining experts");
}

}  // namespace fulmen::kernels::cuda
