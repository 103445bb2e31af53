// Which probabilities dropout removes: a pure function of the seed and of a probability's place, so
// the backward pass finds them again and no tiling changes them.
//
// Each head of each sequence gets a Philox stream of its own, so no count of probabilities can wrap
// a counter. A square of 16 queries by 16 keys is cut into eight cells of 32 probabilities:
//
//   the queries 2a + {0, 1, 8, 9}   with the keys 4b + {0, 1, 2, 3, 8, 9, 10, 11}
//
// A lane of a tensor-core fragment finds all its probabilities of a square in one cell, whether or
// not the scores are transposed. Two draws give a cell eight words, and each probability one bit of
// each, so that a single instruction compares a bit of all 32.
//
// A probability is dropped when its 16-bit number is below a threshold. The high byte is its own.
// The low one, which matters for one probability in 256, is that of the query 8 away with its bits
// reversed. That halves the draws, and leaves those two probabilities with a correlation under 1%.
#pragma once

#include <cstdint>

#include "kernels/philox.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// From 0 to 2^16, with each bit spread over a word.
struct DropoutThreshold {
  static constexpr int kBits = 16;
  std::uint32_t bits[kBits + 1] = {};  // NOLINT(modernize-avoid-c-arrays): GPUs read it too.
  bool drops = false;

  static constexpr DropoutThreshold at(std::uint32_t value) {
    DropoutThreshold threshold{.drops = value > 0};
    for (int i = 0; i <= kBits; ++i) threshold.bits[i] = (value >> i & 1) != 0 ? ~0U : 0U;
    return threshold;
  }

  /// Which of a cell's probabilities lie below it. plane(i) is the word that has bit i of their
  /// bytes.
  template <typename Plane>
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t exceeds(const Plane& plane) const {
    std::uint32_t below = 0;
    const auto compare = [&](std::uint32_t own, std::uint32_t bit) {
      below = (~own & bit) | (~(own ^ bit) & below);
    };
    for (int i = 0; i < 8; ++i) compare(plane(7 - i), bits[i]);
    below = below << 16 | below >> 16;
    for (int i = 0; i < 8; ++i) compare(plane(i), bits[8 + i]);
    return below | bits[kBits];
  }
};

/// The random bits of one head of one sequence. Queries and keys count from the sequence's start.
struct DropoutStream {
  static constexpr int kSquare = 16;
  static constexpr int kRounds = 7;

  PhiloxWords identity{};

  static FULMEN_HOST_DEVICE constexpr int cell_row(int query) {
    return query / 16 * 4 + query / 2 % 4;
  }
  static FULMEN_HOST_DEVICE constexpr int cell_column(int key) {
    return key / 16 * 2 + key / 4 % 2;
  }
  static FULMEN_HOST_DEVICE constexpr int bit_of(int query, int key) {
    return key % 4 + query % 2 * 4 + key / 8 % 2 * 8 + query / 8 % 2 * 16;
  }

  /// Of the draw for a cell's four lower planes, or its four upper ones.
  [[nodiscard]] FULMEN_HOST_DEVICE PhiloxWords counter(int row, int column, int upper) const {
    return {static_cast<std::uint32_t>(2 * column + upper), static_cast<std::uint32_t>(row),
            identity.z, identity.w};
  }

  [[nodiscard]] FULMEN_HOST_DEVICE PhiloxWords draw(int row, int column, int upper) const {
    return philox<kRounds>(counter(row, column, upper), identity.x, identity.y);
  }

  /// A cell's dropped probabilities, each at its bit_of.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t dropped(int row, int column,
                                                         const DropoutThreshold& threshold) const {
    const PhiloxWords lower = draw(row, column, 0);
    const PhiloxWords upper = draw(row, column, 1);
    return threshold.exceeds([&](int i) { return (i < 4 ? lower : upper).word(i % 4); });
  }
};

struct DropoutPlan {
  DropoutThreshold threshold{};
  float factor = 1.0F;  ///< Multiplies the probabilities that stay.
  /// The seed and the offset, low words first. `state`, on the tensors' device, replaces them.
  PhiloxWords seed{};
  const std::uint32_t* state = nullptr;
  std::int64_t state_stride = 1;

  [[nodiscard]] FULMEN_HOST_DEVICE bool active() const { return threshold.drops || factor != 1.0F; }

  [[nodiscard]] FULMEN_HOST_DEVICE DropoutStream stream(int sequence, int head) const {
    const PhiloxWords words = state == nullptr
                                  ? seed
                                  : PhiloxWords{state[0], state[state_stride],
                                                state[2 * state_stride], state[3 * state_stride]};
    return {philox(
        {words.z, words.w, static_cast<std::uint32_t>(sequence), static_cast<std::uint32_t>(head)},
        words.x, words.y)};
  }
};

}  // namespace fulmen::kernels
