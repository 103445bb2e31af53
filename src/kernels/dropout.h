// Which weights dropout removes: a pure function of the seed and of a weight's place, so the
// backward pass finds them again and no tiling changes them.
//
// Each head of each sequence gets a Philox stream of its own, so no count of weights can wrap a
// counter. One draw holds 16 bits for each of the queries {i, i + 8} with the keys
// {j, j + 8, j + 16, j + 24}.
//
// A thread of a tensor-core fragment owns all eight, or four if the scores are transposed, and
// eight neighbouring draws fill whole vectors of a row on a CPU.
#pragma once

#include <cstdint>

#include "kernels/philox.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// The random bits of one head of one sequence. Queries and keys count from the sequence's start.
struct DropoutStream {
  /// Draws lie this far apart along the keys, and one serves keys this far apart.
  static constexpr int kKeyStep = 8;
  /// The keys that kKeyStep neighbouring draws cover.
  static constexpr int kKeyRun = 4 * kKeyStep;

  static constexpr int kRounds = 7;

  PhiloxWords identity{};

  /// The number, along the keys, of the draw that holds a key.
  static FULMEN_HOST_DEVICE int column_of(int key) {
    return key / kKeyRun * kKeyStep + key % kKeyStep;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE PhiloxWords counter(int query, int column) const {
    return {static_cast<std::uint32_t>(column), static_cast<std::uint32_t>(query & ~8), identity.z,
            identity.w};
  }

  /// x and y serve the earlier query, z and w the later; each word's low half the earlier key.
  [[nodiscard]] FULMEN_HOST_DEVICE PhiloxWords draw(int query, int column) const {
    return philox<kRounds>(counter(query, column), identity.x, identity.y);
  }

  static FULMEN_HOST_DEVICE bool is_later(int query) { return (query & 8) != 0; }

  /// One weight's 16 bits.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t bits(int query, int key) const {
    const PhiloxWords words = draw(query, column_of(key));
    const bool second = (key & 2 * kKeyStep) != 0;
    const std::uint32_t word =
        is_later(query) ? (second ? words.w : words.z) : (second ? words.y : words.x);
    return (key & kKeyStep) != 0 ? word >> 16 : word & 0xFFFF;
  }
};

struct DropoutPlan {
  /// A weight is dropped when its bits are less than this, from 0 to 2^16.
  std::uint32_t threshold = 0;
  float factor = 1.0F;  ///< Multiplies the weights that stay.
  /// The seed and the offset, low words first. `state`, on the tensors' device, replaces them.
  PhiloxWords seed{};
  const std::uint32_t* state = nullptr;
  std::int64_t state_stride = 1;

  [[nodiscard]] FULMEN_HOST_DEVICE bool active() const { return threshold > 0 || factor != 1.0F; }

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
