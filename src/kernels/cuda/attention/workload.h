// What the host can tell of a problem's work, to choose kernels by. It never affects a result
// beyond rounding, so lengths and offsets that only the GPU knows are estimated.
#pragma once

#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

/// The tiles of one head of one sequence, and how many steps they take.
struct Steps {
  int tiles = 1;
  double mean = 1;
  int most = 1;

  /// With each tile's steps shared out among `splits` tiles.
  [[nodiscard]] Steps split(int splits) const {
    return {tiles * splits, mean / splits, ceil_div(most, splits)};
  }
  /// With each tile's steps taken `times` over.
  [[nodiscard]] Steps repeated(int times) const { return {tiles, mean * times, most * times}; }
};

/// One multiprocessor's share of the work. Packed sequences are taken to be all alike.
class Workload {
 public:
  explicit Workload(const AttentionProblem& problem, int multiprocessors = 1)
      : problem_(problem), batch_(1.0 * problem.batch / multiprocessors) {
    const int sequences = problem.packed() ? max(problem.batch, 1) : 1;
    AttentionProblem alike;
    alike.batch = 1;
    alike.q_rows = max(problem.q_rows / sequences, 1);
    alike.k_rows = max(problem.k_rows / sequences, 1);
    alike.q_offset = problem.q_offset;
    alike.has_q_offset = problem.has_q_offset;
    alike.window_left = problem.window_left;
    alike.window_right = problem.window_right;
    sequence_ = sequence_at(alike, 0);
  }

  [[nodiscard]] int keys_per_query() const {
    const int middle = sequence_.q_len / 2;
    return sequence_.keys_seen_by_any({middle, middle + 1}).size();
  }

  [[nodiscard]] int group() const { return problem_.heads / problem_.kv_heads; }
  [[nodiscard]] double heads() const { return batch_ * problem_.heads; }
  [[nodiscard]] double kv_heads() const { return batch_ * problem_.kv_heads; }

  /// Of q, of k, and of the part of k that is seen, at two bytes to an element.
  [[nodiscard]] double query_bytes() const { return bytes(heads(), sequence_.q_len); }
  [[nodiscard]] double key_bytes() const { return bytes(kv_heads(), sequence_.k_len); }
  [[nodiscard]] double seen_bytes() const {
    return bytes(kv_heads(), sequence_.keys_seen_by_any({0, sequence_.q_len}).size());
  }

  /// Of q, if its rows were padded to whole tiles and its vectors to `columns`.
  [[nodiscard]] double query_bytes(int tile, int columns) const {
    return 2 * heads() * round_up(sequence_.q_len, tile) * columns;
  }

  /// For tiles of `rows` that step through keys. A query takes `packing` rows.
  [[nodiscard]] Steps key_steps(int rows, int keys, int packing = 1) const {
    return sample(sequence_.q_len * packing, rows, [&](Range tile) {
      const Range queries{tile.begin / packing, ceil_div(tile.end, packing)};
      return ceil_div(sequence_.keys_seen_by_any(queries).size(), keys);
    });
  }

  /// For tiles of `keys` that step through rows.
  [[nodiscard]] Steps query_steps(int keys, int rows, int packing = 1) const {
    return sample(sequence_.k_len, keys, [&](Range tile) {
      return ceil_div(sequence_.queries_seeing_any(tile).size() * packing, rows);
    });
  }

 private:
  [[nodiscard]] double bytes(double heads, int rows) const {
    return 2 * heads * rows * problem_.head_dim;
  }

  /// Steps vary smoothly along a sequence, so a few tiles, evenly spread, stand for all.
  template <typename StepsOf>
  static Steps sample(int length, int size, const StepsOf& steps_of) {
    constexpr int kSamples = 4;
    Steps steps{ceil_div(length, size), 0, 1};
    const int samples = min(steps.tiles, kSamples);
    for (int i = 0; i < samples; ++i) {
      const int begin = static_cast<int>((i + 0.5) * steps.tiles / samples) * size;
      const int count = steps_of(Range{begin, min(begin + size, length)});
      steps.mean += 1.0 * count / samples;
      steps.most = max(steps.most, count);
    }
    return steps;
  }

  const AttentionProblem& problem_;
  double batch_;
  Sequence sequence_;
};

}  // namespace fulmen::kernels::cuda
