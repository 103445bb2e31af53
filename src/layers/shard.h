// Which part of a model one rank holds.
#pragma once

#include <cstdint>

#include "core/text.h"
#include "kernels/sequence.h"

namespace fulmen::layers {

using kernels::Range;

struct Shard {
  int rank = 0;
  int size = 1;

  /// A part of `count` things, cut at multiples of `unit`. `what` names them in an error.
  [[nodiscard]] Range of(int count, int unit, const char* what) const {
    const std::int64_t units = kernels::ceil_div(count, unit);
    if (units < size) {
      refuse("tensor_parallel_size is ", size, "; expected at most ", units, ", as ", what, " is ",
             count, " and is cut at multiples of ", unit);
    }
    const auto start = [&](int of_rank) { return static_cast<int>(units * of_rank / size * unit); };
    return {start(rank), kernels::min(start(rank + 1), count)};
  }

  [[nodiscard]] Range of_heads(int heads) const {
    if (heads % size != 0) {
      refuse("tensor_parallel_size is ", size, "; expected a divisor of the ", heads,
             " attention heads");
    }
    return of(heads, 1, "the number of heads");
  }

  /// With fewer heads than ranks, several hold the same one.
  [[nodiscard]] Range of_kv_heads(int heads) const {
    if (heads % size == 0) return of_heads(heads);
    if (size % heads != 0) {
      refuse("tensor_parallel_size is ", size, "; expected a divisor or a multiple of the ", heads,
             " key/value heads");
    }
    return {rank / (size / heads), rank / (size / heads) + 1};
  }

  /// Rows of 16 bytes, which a GPU reads fastest.
  static constexpr int kUnit = 8;

  [[nodiscard]] Range of_vocabulary(int tokens) const {
    return of(tokens, kUnit, "the vocabulary");
  }
};

/// The elements of runs of `width`.
inline Range operator*(Range runs, int width) { return {runs.begin * width, runs.end * width}; }
inline Range operator+(Range range, int offset) {
  return {range.begin + offset, range.end + offset};
}

}  // namespace fulmen::layers
