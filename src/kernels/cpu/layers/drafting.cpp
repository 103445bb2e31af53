#include "kernels/cpu/layers/drafting.h"

#include <array>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu.h"

namespace fulmen::kernels::cpu {
namespace {

/// Some rows of a matrix, in fp32.
struct Floats {
  std::vector<float> values;
  Matrix matrix;

  Floats(int rows, int columns)
      : values(static_cast<std::size_t>(rows) * columns), matrix{values.data(), 0, columns, 1} {}
  Floats(Matrix from, Range rows, int columns) : Floats(rows.size(), columns) {
    from.data =
        static_cast<std::byte*>(from.data) + from.offset(0, rows.begin, 0) * size_of(from.dtype);
    copy({rows.size(), columns, from, matrix}, 1);
  }
};

}  // namespace

void spread_logits(const SpreadParams& params) {
  for (int row = 0; row < params.rows; ++row) {
    for (int token = 0; token < params.tokens; ++token) params.write(row, token);
  }
}

void rescore_logits(const RescoreParams& params) {
  for (int row = 0; row < params.rows; ++row) {
    const Floats state(params.states, {row, row + 1}, params.columns);
    for (int first = 0; first < min(params.tokens, RescoreParams::kClasses); ++first) {
      int best = first;
      for (int token = first; token < params.tokens; token += RescoreParams::kClasses) {
        if (float_at(params.logits, row, token) > float_at(params.logits, row, best)) best = token;
      }
      const Floats weights(params.weight, {best, best + 1}, params.columns);
      float_at(params.logits, row, best) = std::transform_reduce(
          state.values.begin(), state.values.end(), weights.values.begin(), 0.0F);
    }
  }
}

void block_conv(const BlockConvParams& params) {
  const Floats x(params.x, {0, params.rows}, params.columns);
  const Floats weights(params.weights, {0, params.taps}, params.columns);
  const Floats changes(params.changes, {0, params.rows}, params.taps * params.groups);
  const Floats out(params.rows, params.columns);
  BlockConvParams wide = params;
  wide.x = x.matrix;
  wide.weights = weights.matrix;
  wide.changes = changes.matrix;
  for (int row = 0; row < params.rows; ++row) {
    for (int column = 0; column < params.columns; ++column)
      float_at(out.matrix, row, column) = wide.result(row, column, float_at);
  }
  copy({params.rows, params.columns, out.matrix, params.out}, 1);
}

void score_path(const PathParams& params) {
  std::array<float, kMostCandidates> sums{};
  for (int sequence = 0; sequence < params.sequences; ++sequence) {
    int before = params.anchor(sequence);
    for (int row = sequence * params.slots; row < (sequence + 1) * params.slots; ++row) {
      const Floats from(params.predecessors, {before, before + 1}, params.rank);
      for (int candidate = 0; candidate < params.candidates; ++candidate) {
        const int token = params.token(row, candidate);
        const Floats to(params.successors, {token, token + 1}, params.rank);
        float sum = 0;
        for (int i = 0; i < params.rank; ++i)
          sum += float_at(params.context, row, i) * from.values[i] * to.values[i];
        sums[candidate] = float_at(params.scores, row, candidate) + sum;
        float_at(params.out, row, token) = sums[candidate];
      }
      before = params.best_token(row, sums.data());
    }
  }
}

}  // namespace fulmen::kernels::cpu
