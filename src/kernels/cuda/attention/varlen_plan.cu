// One block sorts the sequences by the cost of their tiles, with a counting sort over buckets that
// are a quarter of an octave wide. The order inside a bucket varies from run to run, which changes
// only which worker computes a tile and never its result.
#include "kernels/cuda/attention/varlen_plan.h"

#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBuckets = 128;

/// Wide enough for the totals of offsets that make every sequence the whole tensor.
using Count = unsigned long long;

/// Bucket 0 is the dearest.
FULMEN_DEVICE int bucket_of(const Sequence& sequence, Cut cut) {
  const Range met = cut.along == Cut::Along::kQueries
                        ? sequence.keys_seen_by_any({sequence.q_len - 1, sequence.q_len})
                        : sequence.queries_seeing_any({0, 1});
  const int quarter_octaves = (__float_as_int(static_cast<float>(met.size() + 1)) >> 21) - 127 * 4;
  return kBuckets - 1 - quarter_octaves;
}

FULMEN_DEVICE Count tiles_of(const Sequence& sequence, Cut cut) {
  return ceil_div(cut.along == Cut::Along::kQueries ? sequence.q_len : sequence.k_len, cut.rows);
}

__global__ void __launch_bounds__(kThreads)
    plan_kernel(AttentionProblem problem, Cut cut, int capacity, Plan* plan) {
  __shared__ Count totals[kBuckets];
  __shared__ Count cursors[kBuckets];
  const int thread = static_cast<int>(threadIdx.x);
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  if (thread < kBuckets) totals[thread] = 0;
  __syncthreads();

  for (int index = thread; index < sequence_count(problem); index += kThreads) {
    const Sequence sequence = sequence_at(problem, index);
    atomicAdd(&totals[bucket_of(sequence, cut)], tiles_of(sequence, cut));
  }
  __syncthreads();

  if (thread <= kBuckets) {
    Count before = 0;
    for (int bucket = 0; bucket < thread; ++bucket) before += totals[bucket];
    if (thread < kBuckets) {
      cursors[thread] = before;
    } else {
      *plan = {0, static_cast<int>(min<Count>(before, capacity))};
    }
  }
  __syncthreads();

  for (int index = thread; index < sequence_count(problem); index += kThreads) {
    const Sequence sequence = sequence_at(problem, index);
    const Count tiles = tiles_of(sequence, cut);
    const Count first = atomicAdd(&cursors[bucket_of(sequence, cut)], tiles);
    for (Count slot = first; slot < min<Count>(first + tiles, capacity); ++slot) {
      plan->table()[slot] = {sequence, index, static_cast<int>(first)};
    }
  }
}

}  // namespace

Plan* make_plan(const AttentionProblem& problem, Cut cut, void* memory, const Launch& launch) {
  auto* plan = static_cast<Plan*>(memory);
  plan_kernel<<<1, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(
      problem, cut, static_cast<int>(most_tiles(problem, cut)), plan);
  check(cudaGetLastError(), "planning attention");
  return plan;
}

}  // namespace fulmen::kernels::cuda
