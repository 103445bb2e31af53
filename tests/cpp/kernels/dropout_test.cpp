#include "kernels/dropout.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <set>

#include "kernels/cpu/simd/isa.h"

namespace fulmen::kernels {
namespace {

using Words = std::array<std::uint32_t, 4>;

Words words_of(PhiloxWords words) { return {words.x, words.y, words.z, words.w}; }

TEST(Dropout, StateInMemoryReplacesTheSeed) {
  const std::array<std::uint32_t, 8> state{1, 0, 2, 0, 3, 0, 4, 0};
  const DropoutPlan by_value{.seed = {1, 2, 3, 4}};
  const DropoutPlan in_memory{.seed = {9, 9, 9, 9}, .state = state.data(), .state_stride = 2};
  EXPECT_EQ(words_of(by_value.stream(5, 6).identity), words_of(in_memory.stream(5, 6).identity));
}

TEST(Dropout, PlacesThatDifferByPowersOfTwoDrawOtherBits) {
  const DropoutPlan plan{.seed = {1, 2, 3, 4}};
  std::set<Words> draws;
  for (int bit = 4; bit < 29; ++bit) {
    draws.insert(words_of(plan.stream(1 << bit, 0).draw(0, 0, 0)));
    draws.insert(words_of(plan.stream(0, 1 << bit).draw(0, 0, 0)));
    draws.insert(words_of(plan.stream(0, 0).draw(DropoutStream::cell_row(1 << bit), 0, 0)));
    draws.insert(words_of(plan.stream(0, 0).draw(0, DropoutStream::cell_column(1 << bit), 0)));
  }
  EXPECT_EQ(draws.size(), 4U * 25);
}

TEST(Dropout, TheRateIsExactAndTheWeightsThatShareBitsAreAllButIndependent) {
  for (const std::uint32_t value : {0, 1, 255, 655, 6554, 32768, 58982, 65535, 65536}) {
    const auto threshold = DropoutThreshold::at(value);
    std::uint32_t dropped = 0;
    std::uint32_t both = 0;
    for (std::uint32_t bytes = 0; bytes < 65536; ++bytes) {
      const std::uint32_t cell =
          threshold.exceeds([&](int i) { return (bytes >> i & 1) | (bytes >> (8 + i) & 1) << 16; });
      dropped += cell & 1;
      both += cell & cell >> 16 & 1;
    }
    EXPECT_EQ(dropped, value);
    const double rate = value / 65536.0;
    if (value > 255 && value < 65535) {
      EXPECT_NEAR(both / 65536.0, rate * rate, 0.01 * rate * (1 - rate)) << value;
    }
  }
}

TEST(Dropout, EveryInstructionSetFollowsTheIndexMaths) {
  const DropoutStream stream = DropoutPlan{.seed = {1, 2, 3, 4}}.stream(7, 3);
  constexpr auto kThreshold = DropoutThreshold::at(20000);
  for (const cpu::Isa* isa : cpu::supported_isas()) {
    for (const int query : {0, 7, 8, 29, 1 << 28}) {
      for (const Range keys : {Range{0, 256}, Range{96, 131}, Range{1 << 28, (1 << 28) + 70}}) {
        alignas(cpu::kCacheLine) std::array<float, cpu::kMaxScoreKeys> factors{};
        isa->dropout_factors({stream, query, keys, &kThreshold, 2.0F}, factors.data());
        for (int key = keys.begin; key < keys.end; ++key) {
          const std::uint32_t cell = stream.dropped(DropoutStream::cell_row(query),
                                                    DropoutStream::cell_column(key), kThreshold);
          const bool dropped = (cell >> DropoutStream::bit_of(query, key) & 1) != 0;
          ASSERT_EQ(factors[key - keys.begin], dropped ? 0.0F : 2.0F)
              << isa->name << ", query " << query << ", key " << key;
        }
      }
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels
