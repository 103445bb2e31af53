#include "kernels/divisor.h"

#include <gtest/gtest.h>

#include <climits>
#include <random>

namespace fulmen::kernels {
namespace {

TEST(Divisor, AgreesWithDivisionAroundEveryKindOfMultiple) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const int value = trial < 300 ? trial + 1 : max<int>(random() >> (1 + trial % 31), 1);
    const int last = INT_MAX / value * value;
    for (const int number : {0, value - 1, value, last - 1, last, INT_MAX}) {
      ASSERT_EQ(number / Divisor(value), number / value) << number << " / " << value;
      ASSERT_EQ(number % Divisor(value), number % value) << number << " % " << value;
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels
