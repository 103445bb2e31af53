// Routing. A warp chooses a token's experts, and one block sorts all the choices by counting them.
// The order of an expert's rows differs from run to run, which changes no row's bits.
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/moe/routing.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;

/// Lane j gets the expert with the j-th largest key.
template <typename KeyOf>
FULMEN_DEVICE int largest_keys(const Routing& routing, const KeyOf& key_of) {
  int own = 0;
  std::uint64_t last = 0;
  for (int j = 0; j < routing.top_k; ++j) {
    std::uint64_t best = 0;
    for (int expert = lane_index(); expert < routing.experts; expert += 32) {
      const std::uint64_t key = key_of(expert);
      if (j == 0 || key < last) best = max(best, key);
    }
    last = warp_fold(best, max<std::uint64_t>);
    if (lane_index() == j) own = expert_of(last);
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

/// Lane j keeps the j-th choice, and leaves its expert in `rows`.
FULMEN_DEVICE void choose(const Routing& routing, int token) {
  const auto logit_of = [&](int expert) {
    const Matrix& logits = routing.logits;
    return load_float(logits.data, logits.dtype, logits.offset(0, token, expert));
  };
  const Choice choice = routing.sigmoid.is_used ? choose_by_sigmoid(routing, logit_of)
                                                : choose_by_softmax(routing, logit_of);
  if (lane_index() < routing.top_k)
    routing.set_choice(token, lane_index(), choice.expert, choice.weight);
}

/// For the whole block, whose earlier writes it sees.
FULMEN_DEVICE void sort_choices(const Routing& routing) {
  int* next = dynamic_shared<int[kMostExperts]>();
  const int thread = static_cast<int>(threadIdx.x);
  const int choices = routing.tokens * routing.top_k;
  for (int expert = thread; expert < routing.experts; expert += kThreads) next[expert] = 0;
  __syncthreads();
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

template <bool kChooses, bool kSorts>
__global__ void __launch_bounds__(kThreads) route_kernel(const __grid_constant__ Routing routing) {
  pdl_trigger();
  pdl_wait();
  const int token = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (kChooses && token < routing.tokens) choose(routing, token);
  if (kSorts) sort_choices(routing);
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

constexpr int kCombineThreads = 128;
constexpr int kCombineColumns = kCombineThreads * chunks::kSize;

/// A thread has a chunk of a token's row, and keeps several choices' loads in flight.
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineParams params) {
  constexpr int kInFlight = 4;
  pdl_trigger();
  pdl_wait();
  const Routing& routing = params.routing;
  const int across = ceil_div(params.columns, kCombineColumns);
  const int token = static_cast<int>(blockIdx.x) / across;
  const int first = static_cast<int>(blockIdx.x) % across * kCombineColumns +
                    static_cast<int>(threadIdx.x) * chunks::kSize;
  const int count = min(params.columns - first, int{chunks::kSize});
  if (count <= 0) return;
  const auto rows_of = [](const Matrix& of) {
    return HeadTensor{of.data, 0, of.row_stride, 0, of.column_stride, of.dtype};
  };
  const int end = (token + 1) * routing.top_k;
  chunks::Values sums{};
#pragma unroll 1
  for (int choice = token * routing.top_k; choice < end; choice += kInFlight) {
    int rows[kInFlight];
    float weights[kInFlight];
    chunks::Bits bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = routing.rows[min(choice + i, end - 1)];
      weights[i] = routing.weights[min(choice + i, end - 1)];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (choice + i >= end) break;
      bits[i] = chunks::load(rows_of(params.results), {0, rows[i], 0, first, count});
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (choice + i >= end) break;
      const chunks::Values values = chunks::to_float(bits[i], params.results.dtype);
#pragma unroll
      for (int j = 0; j < chunks::kSize; ++j)
        sums.at[j] = fmaf(weights[i], values.at[j], sums.at[j]);
    }
  }
  chunks::store(rows_of(params.out), {0, token, 0, first, count}, sums);
}

}  // namespace

void route(const Routing& routing, const Launch& launch) {
  const Grid one{1, kThreads, routing.experts * static_cast<int>(sizeof(int))};
  if (routing.tokens <= kWarps) {
    return launch_kernel<route_kernel<true, true>>(routing, one, launch, "routing");
  }
  launch_kernel<route_kernel<true, false>>(routing, {ceil_div(routing.tokens, kWarps), kThreads},
                                           launch, "routing");
  launch_kernel<route_kernel<false, true>>(routing, one, launch, "routing");
}

void gather(const Routing& routing, const Matrix& x, const Matrix& to, int columns,
            const Launch& launch) {
  const GatherParams params{routing.sources, x, to, routing.tokens * routing.top_k, columns};
  launch_kernel<gather_kernel>(params, {ceil_div(params.rows, kWarps), kThreads}, launch,
                               "gathering tokens");
}

void combine(const CombineParams& params, const Launch& launch) {
  const int blocks = params.routing.tokens * ceil_div(params.columns, kCombineColumns);
  launch_kernel<combine_kernel>(params, {blocks, kCombineThreads}, launch, "combining experts");
}

}  // namespace fulmen::kernels::cuda
