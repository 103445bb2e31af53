// The gated delta rule token by token in fp32: for decoding, for batch invariance, and for whatever
// the chunked kernels don't take.
//
// In a decode step the tokens are staged while the state is still on its way, and the time is that
// of reading and writing the states.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear_attention/alignment.h"
#include "kernels/cuda/linear_attention/recurrence.cuh"
#include "kernels/cuda/linear_attention/recurrent.h"

namespace fulmen::kernels::cuda {
namespace {

using namespace recurrent;

struct Arguments : DeltaForwardParams {
  int longest;
};

template <int kDim, bool kInRuns>
__global__ void __launch_bounds__(kThreads, kDim <= 128 ? 4 : 2)
    recurrent_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Stage<kDim> stage;
  const DeltaProblem& problem = arguments.problem;
  const int parts = ceil_div(problem.value_dim, kColumns);
  const int first_column = static_cast<int>(blockIdx.x) % parts * kColumns;
  const int head = static_cast<int>(blockIdx.x) / parts % problem.heads;
  const int sequence = static_cast<int>(blockIdx.x) / parts / problem.heads;
  const int own_column = lane_column();
  // Each of the first four quads writes one of a lane's columns.
  const int written = lane_index() / 4;
  const int out_column = first_column + own_column + written;
  const bool writes = written < 4 && out_column < problem.value_dim;
  pdl_wait();
  pdl_trigger();

  const Span span = problem.sequences.at(sequence);
  if (sequence >= problem.sequences.count) {
    for (int row = span.rows.begin; row < span.rows.end && writes; ++row) {
      Token{0, row, head}.store(arguments.out, out_column, 0);
    }
    return;
  }
  const int initial = problem.initial.slot_of(sequence);
  const int final = arguments.final.slot_of(sequence);
  if (span.rows.size() > arguments.longest || (span.rows.empty() && final < 0)) return;

  LaneState<kDim, kInRuns> state(problem, head, first_column + own_column);
  state.load(problem.initial, initial);
#pragma unroll 1
  for (int first = span.rows.begin; first < span.rows.end; first += kStagedTokens) {
    if (first != span.rows.begin) __syncthreads();
    stage.fill(problem, {span.batch, first, head}, span.rows.end, first_column);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < min(span.rows.end - first, int{kStagedTokens}); ++i) {
      state.advance(stage, i, own_column);
      float sums[4];
      state.read(stage.q[i], sums);
      const float out =
          written < 2 ? (written == 0 ? sums[0] : sums[1]) : (written == 2 ? sums[2] : sums[3]);
      if (writes) Token{span.batch, first + i, head}.store(arguments.out, out_column, out);
    }
  }
  state.store(arguments.final, final);
}

template <int kDim, bool kInRuns>
void launch_recurrent(const Arguments& arguments, const Launch& launch) {
  const DeltaProblem& problem = arguments.problem;
  const int blocks =
      problem.sequences.spans() * problem.heads * ceil_div(problem.value_dim, kColumns);
  launch_kernel<recurrent_kernel<kDim, kInRuns>>(arguments, {blocks, kThreads}, launch,
                                                 "launching the recurrent delta rule");
}

}  // namespace

void recurrent_forward(const DeltaForwardParams& params, int longest, const Launch& launch) {
  const DeltaProblem& problem = params.problem;
  const Arguments arguments{params, longest};
  // Padding adds zeros to the end of each lane's sum, so all builds give the same bits.
  if (!lies_in_runs(problem.initial.tensor, problem.value_dim, 4) ||
      !lies_in_runs(params.final.tensor, problem.value_dim, 4)) {
    return launch_recurrent<kMaxDeltaKeyDim, false>(arguments, launch);
  }
  if (problem.key_dim <= 64) return launch_recurrent<64, true>(arguments, launch);
  if (problem.key_dim <= 128) return launch_recurrent<128, true>(arguments, launch);
  launch_recurrent<kMaxDeltaKeyDim, true>(arguments, launch);
}

}  // namespace fulmen::kernels::cuda
