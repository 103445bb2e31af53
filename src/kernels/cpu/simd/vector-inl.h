// The fp32 vector of the target being compiled, and small routines on it.
//
// Like every -inl.h file, this is included once for each target: its guard flips with Highway's.
#if defined(FULMEN_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_VECTOR_INL_H
#undef FULMEN_CPU_VECTOR_INL_H
#else
#define FULMEN_CPU_VECTOR_INL_H
#endif

#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/simd/targets.h"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

/// Registers, as long as every loop over them is unrolled.
template <int kCount>
using Vectors = Floats[kCount];

inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(FloatTag()));
static_assert(kMaxLanes % kLanes == 0);

#if HWY_TARGET == HWY_AVX3
inline constexpr const char* kIsaName = "AVX512";
inline constexpr int kRegisters = 32;
inline constexpr bool kConvertsFloat16 = true;
#elif HWY_TARGET == HWY_AVX2
inline constexpr const char* kIsaName = "AVX2";
inline constexpr int kRegisters = 16;
inline constexpr bool kConvertsFloat16 = true;
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
inline constexpr const char* kIsaName = "NEON";
inline constexpr int kRegisters = 32;
inline constexpr bool kConvertsFloat16 = true;
#else
inline constexpr const char* kIsaName = "baseline";
inline constexpr int kRegisters = 16;
inline constexpr bool kConvertsFloat16 = false;
#endif

HWY_INLINE Floats splat(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Ints splat(int value) { return hn::Set(IntTag(), value); }
HWY_INLINE Floats load(const float* from) { return hn::Load(FloatTag(), from); }
HWY_INLINE void store(Floats value, float* to) { hn::Store(value, FloatTag(), to); }
HWY_INLINE Ints bits_of(Floats value) { return hn::BitCast(IntTag(), value); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(FloatTag(), bits); }
HWY_INLINE float sum_of(Floats value) { return hn::GetLane(hn::SumOfLanes(FloatTag(), value)); }
HWY_INLINE float max_of(Floats value) { return hn::GetLane(hn::MaxOfLanes(FloatTag(), value)); }

inline float dot(const float* a, const float* b, int size) {
  Floats sum = splat(0.0F);
  for (int i = 0; i < size; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void store_four_sums(const Floats* sums, float* to) {
  for (int i = 0; i < 4; ++i) to[i] = sum_of(sums[i]);
}

#else

template <typename Tag>
HWY_INLINE void store_sum_of_blocks(Tag tag, hn::Vec<Tag> blocks, float* to) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    hn::StoreU(blocks, tag, to);
  } else {
    const hn::Half<Tag> half;
    store_sum_of_blocks(half, hn::Add(hn::LowerHalf(half, blocks), hn::UpperHalf(half, blocks)),
                        to);
  }
}

HWY_INLINE Floats add_interleaved(Floats a, Floats b) {
  return hn::Add(hn::InterleaveLower(FloatTag(), a, b), hn::InterleaveUpper(FloatTag(), a, b));
}

/// Sums the lanes of four vectors at once, each in the same order.
HWY_INLINE void store_four_sums(const Floats* sums, float* to) {
  const Floats blocks =
      add_interleaved(add_interleaved(sums[0], sums[2]), add_interleaved(sums[1], sums[3]));
  store_sum_of_blocks(FloatTag(), blocks, to);
}

#endif

#if HWY_TARGET == HWY_SCALAR

inline void transpose(Tile from, int columns, Tile to) {
  for (int j = 0; j < columns; ++j) *to.row(j) = from.data[j];
}

#else

/// Four floats from every fourth row, one row to each 128-bit block.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const float* from, std::int64_t stride) {
  constexpr int kTagLanes = static_cast<int>(hn::MaxLanes(Tag()));
  if constexpr (kTagLanes == 4) {
    return hn::Load(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, from + kTagLanes / 2 * stride, stride),
                       load_blocks(half, from, stride));
  }
}

/// The loads place the blocks, which leaves only 4 x 4 transposes inside them: the cheap shuffles.
inline void transpose(Tile from, int columns, Tile to) {
  const FloatTag tag;
  for (int j = 0; j < columns; j += 4) {
    const Floats row0 = load_blocks(tag, from.row(0) + j, from.stride);
    const Floats row1 = load_blocks(tag, from.row(1) + j, from.stride);
    const Floats row2 = load_blocks(tag, from.row(2) + j, from.stride);
    const Floats row3 = load_blocks(tag, from.row(3) + j, from.stride);
    const Floats low02 = hn::InterleaveLower(tag, row0, row2);
    const Floats low13 = hn::InterleaveLower(tag, row1, row3);
    const Floats high02 = hn::InterleaveUpper(tag, row0, row2);
    const Floats high13 = hn::InterleaveUpper(tag, row1, row3);
    store(hn::InterleaveLower(tag, low02, low13), to.row(j));
    store(hn::InterleaveUpper(tag, low02, low13), to.row(j + 1));
    store(hn::InterleaveLower(tag, high02, high13), to.row(j + 2));
    store(hn::InterleaveUpper(tag, high02, high13), to.row(j + 3));
  }
}

#endif

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
