// Chooses between the chunked kernels and the recurrent ones, and lays out the workspace.
#include <algorithm>
#include <initializer_list>

#include "kernels/cuda/linear_attention/alignment.h"
#include "kernels/cuda/linear_attention/chunked/chunked.h"
#include "kernels/cuda/linear_attention/linear_attention.h"
#include "kernels/cuda/linear_attention/recurrent.h"

namespace fulmen::kernels::cuda {
namespace {

/// Up to this many tokens cost the recurrent kernel little more than moving the state does.
constexpr int kLongestRecurrent = 8;

bool fits_chunks(const DeltaProblem& problem, std::initializer_list<HeadTensor> others,
                 const Launch& launch) {
  const DeltaTensors& inputs = problem.inputs;
  const auto aligned = [&](const HeadTensor& tensor) {
    return lies_in_runs(tensor, problem.key_dim, 8);
  };
  return launch.architecture >= 80 && launch.shared_bytes >= chunked::kSharedBytes &&
         inputs.q.dtype != DType::kFloat32 && problem.key_dim <= chunked::kKeyDim &&
         problem.value_dim % chunked::kSliceColumns == 0 && problem.sequences.count > 0 &&
         problem.sequences.rows > 0 && aligned(inputs.q) && aligned(inputs.k) &&
         aligned(inputs.v) && std::ranges::all_of(others, aligned);
}

bool uses_chunks(const DeltaForwardParams& params, const Launch& launch) {
  const Sequences& sequences = params.problem.sequences;
  const bool only_decodes = sequences.packed() && sequences.rows <= sequences.count;
  return !params.problem.batch_invariant && !only_decodes && sequences.rows > kLongestRecurrent &&
         fits_chunks(params.problem, {params.out}, launch);
}

bool uses_chunks(const DeltaBackwardParams& params, const Launch& launch) {
  const DeltaTensors& gradients = params.gradients;
  return fits_chunks(params.problem, {params.dout, gradients.q, gradients.k, gradients.v}, launch);
}

std::size_t records(const DeltaProblem& problem) {
  return static_cast<std::size_t>(chunk_count(problem.sequences)) * problem.heads;
}

/// Where the parts of the backward pass's workspace start, after the scan's terms.
struct BackwardLayout {
  explicit BackwardLayout(const DeltaProblem& problem) {
    const std::size_t state_bytes =
        records(problem) * (problem.value_dim / 16) * sizeof(chunked::StateSlab);
    const auto tokens =
        static_cast<std::size_t>(problem.sequences.batch()) * problem.sequences.rows;
    gradient_terms = round_up<std::size_t>(records(problem) * sizeof(chunked::ScanTerms), 256);
    states = gradient_terms + records(problem) * sizeof(chunked::GradientTerms);
    dstates = states + state_bytes;
    residuals = dstates + state_bytes;
    size = residuals + tokens * problem.heads * problem.value_dim * size_of(problem.inputs.v.dtype);
  }

  std::size_t gradient_terms, states, dstates, residuals, size;
};

chunked::Work backward_work(const DeltaBackwardParams& params) {
  const DeltaProblem& problem = params.problem;
  const BackwardLayout layout(problem);
  const auto at = [&](std::size_t offset) -> void* {
    return static_cast<std::byte*>(params.workspace) + offset;
  };
  const std::int64_t row = std::int64_t{problem.heads} * problem.value_dim;
  return {.scan_terms = static_cast<chunked::ScanTerms*>(at(0)),
          .gradient_terms = static_cast<chunked::GradientTerms*>(at(layout.gradient_terms)),
          .states = static_cast<chunked::StateSlab*>(at(layout.states)),
          .dstates = static_cast<chunked::StateSlab*>(at(layout.dstates)),
          .residuals = {at(layout.residuals), problem.sequences.rows * row, row, problem.value_dim,
                        1, problem.inputs.v.dtype}};
}

}  // namespace

std::size_t delta_rule_workspace(const DeltaForwardParams& params, const Launch& launch) {
  return uses_chunks(params, launch) ? records(params.problem) * sizeof(chunked::ScanTerms) : 0;
}

std::size_t delta_rule_workspace(const DeltaBackwardParams& params, const Launch& launch) {
  return uses_chunks(params, launch) ? BackwardLayout(params.problem).size
                                     : recurrent_backward_workspace(params.problem, launch);
}

void delta_rule_forward(const DeltaForwardParams& params, const Launch& launch) {
  if (!uses_chunks(params, launch)) return recurrent_forward(params, kMaxExtent, launch);
  if (params.problem.sequences.packed()) recurrent_forward(params, kLongestRecurrent, launch);
  const chunked::Work work{.shortest = kLongestRecurrent + 1,
                           .scan_terms = static_cast<chunked::ScanTerms*>(params.workspace)};
  chunked::prepare({params.problem, work}, launch);
  chunked::scan({params, work}, launch);
}

void delta_rule_backward(const DeltaBackwardParams& params, const Launch& launch) {
  if (uses_chunks(params, launch)) {
    const chunked::Work work = backward_work(params);
    chunked::prepare({params.problem, work}, launch);
    chunked::scan_both_ways({params, work}, launch);
    chunked::gradients({params, work}, launch);
  } else {
    recurrent_backward(params, launch);
  }
  clear_spare_gradients(params, launch);
}

}  // namespace fulmen::kernels::cuda
