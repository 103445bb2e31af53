// Which weights dropout removes: a pure function of the seed and of a weight's place, so the
// backward pass finds them again and no tiling changes them.
//
// The generator is Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). Each
// head of each sequence gets a stream of its own, so no count of weights can wrap a counter. One
// draw holds 16 bits for each of the queries {i, i + 8} with the keys {j, j + 8, j + 16, j + 24}.
// A thread of a tensor-core fragment owns all eight, or four if the scores are transposed, and
// eight neighbouring draws fill whole vectors of a row on a CPU.
#pragma once

#include <cstdint>

#include "kernels/portable.h"

namespace fulmen::kernels {

struct RandomWords {
  std::uint32_t x = 0, y = 0, z = 0, w = 0;
};

inline constexpr std::uint32_t kPhiloxFirstFactor = 0xD2511F53;
inline constexpr std::uint32_t kPhiloxSecondFactor = 0xCD9E8D57;
inline constexpr std::uint32_t kPhiloxFirstStep = 0x9E3779B9;
inline constexpr std::uint32_t kPhiloxSecondStep = 0xBB67AE85;

template <int kRounds>
FULMEN_HOST_DEVICE RandomWords philox(RandomWords counter, std::uint32_t key0, std::uint32_t key1) {
  if constexpr (kRounds == 0) {
    return counter;
  } else {
    const std::uint64_t first = std::uint64_t{kPhiloxFirstFactor} * counter.x;
    const std::uint64_t second = std::uint64_t{kPhiloxSecondFactor} * counter.z;
    return philox<kRounds - 1>({static_cast<std::uint32_t>(second >> 32) ^ counter.y ^ key0,
                                static_cast<std::uint32_t>(second),
                                static_cast<std::uint32_t>(first >> 32) ^ counter.w ^ key1,
                                static_cast<std::uint32_t>(first)},
                               key0 + kPhiloxFirstStep, key1 + kPhiloxSecondStep);
  }
}

/// The random bits of one head of one sequence. Queries and keys count from the sequence's start.
struct DropoutStream {
  /// Draws lie this far apart along the keys, and one serves keys this far apart.
  static constexpr int kKeyStep = 8;
  /// The keys that kKeyStep neighbouring draws cover.
  static constexpr int kKeyRun = 4 * kKeyStep;

  static constexpr int kRounds = 7;

  RandomWords identity;

  /// The number, along the keys, of the draw that holds a key.
  static FULMEN_HOST_DEVICE int column_of(int key) {
    return key / kKeyRun * kKeyStep + key % kKeyStep;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE RandomWords counter(int query, int column) const {
    return {static_cast<std::uint32_t>(column), static_cast<std::uint32_t>(query & ~8), identity.z,
            identity.w};
  }

  /// x and y serve the earlier query, z and w the later; each word's low half the earlier key.
  [[nodiscard]] FULMEN_HOST_DEVICE RandomWords draw(int query, int column) const {
    return philox<kRounds>(counter(query, column), identity.x, identity.y);
  }

  static FULMEN_HOST_DEVICE bool is_later(int query) { return (query & 8) != 0; }

  /// One weight's 16 bits.
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint32_t bits(int query, int key) const {
    const RandomWords words = draw(query, column_of(key));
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
  RandomWords seed;
  const std::uint32_t* state = nullptr;
  std::int64_t state_stride = 1;

  [[nodiscard]] FULMEN_HOST_DEVICE bool active() const { return threshold > 0 || factor != 1.0F; }

  [[nodiscard]] FULMEN_HOST_DEVICE DropoutStream stream(int sequence, int head) const {
    const RandomWords words = state == nullptr
                                  ? seed
                                  : RandomWords{state[0], state[state_stride],
                                                state[2 * state_stride], state[3 * state_stride]};
    return {philox<10>(
        {words.z, words.w, static_cast<std::uint32_t>(sequence), static_cast<std::uint32_t>(head)},
        words.x, words.y)};
  }
};

}  // namespace fulmen::kernels
