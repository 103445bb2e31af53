// Moves vectors between the caller's dtypes and strides and padded fp32 rows.
//
// Rounding is to nearest even and keeps NaN and infinity. Where Highway's conversions are not the
// hardware's they promise neither, so those cases are done here on the bits.
#if defined(FULMEN_CPU_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_CONVERT_INL_H
#undef FULMEN_CPU_CONVERT_INL_H
#else
#define FULMEN_CPU_CONVERT_INL_H
#endif

#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

using HalfBitsTag = hn::Rebind<std::uint16_t, FloatTag>;
using HalfBits = hn::Vec<HalfBitsTag>;

HWY_INLINE Ints load_half_bits(const std::uint16_t* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(HalfBitsTag(), from));
}

HWY_INLINE void store_half_bits(Ints bits, std::uint16_t* to) {
  hn::StoreU(hn::DemoteTo(HalfBitsTag(), hn::And(bits, splat(0xFFFF))), HalfBitsTag(), to);
}

/// Drops the low bits, rounding to nearest even.
template <int kDropped>
HWY_INLINE Ints round_bits(Ints bits) {
  const Ints odd = hn::And(hn::ShiftRight<kDropped>(bits), splat(1));
  return hn::ShiftRight<kDropped>(hn::Add(bits, hn::Add(odd, splat((1 << (kDropped - 1)) - 1))));
}

struct Float32Format {
  using Stored = float;
  static HWY_INLINE Floats read(const Stored* from) { return hn::LoadU(FloatTag(), from); }
  static HWY_INLINE void write(Floats value, Stored* to) { hn::StoreU(value, FloatTag(), to); }
};

struct BFloat16Format {
  using Stored = std::uint16_t;
  static HWY_INLINE Floats read(const Stored* from) {
    return from_bits(hn::ShiftLeft<16>(load_half_bits(from)));
  }
  static HWY_INLINE void write(Floats value, Stored* to) {
    // Rounding could carry a NaN's payload into its sign, so all NaNs become the plain one.
    const Floats plain = hn::IfThenElse(hn::IsNaN(value), from_bits(splat(0x7FC00000)), value);
    store_half_bits(round_bits<16>(bits_of(plain)), to);
  }
};

struct HardwareFloat16Format {
  using Stored = std::uint16_t;
  using Tag = hn::Rebind<hwy::float16_t, FloatTag>;
  static HWY_INLINE Floats widen(HalfBits bits) {
    return hn::PromoteTo(FloatTag(), hn::BitCast(Tag(), bits));
  }
  static HWY_INLINE Floats read(const Stored* from) {
    return widen(hn::LoadU(HalfBitsTag(), from));
  }
  static HWY_INLINE void write(Floats value, Stored* to) {
    hn::StoreU(hn::BitCast(HalfBitsTag(), hn::DemoteTo(Tag(), value)), HalfBitsTag(), to);
  }
};

struct SoftwareFloat16Format {
  using Stored = std::uint16_t;
  static constexpr int kRebias = (127 - 15) << 23;
  static constexpr int kInfinityBits = 0x7C00;

  static HWY_INLINE Floats read(const Stored* from) {
    return widen(hn::LoadU(HalfBitsTag(), from));
  }

  static HWY_INLINE Floats widen(HalfBits half) {
    const Ints bits = hn::PromoteTo(IntTag(), half);
    const Ints magnitude = hn::And(bits, splat(0x7FFF));
    const Ints rebias =
        hn::IfThenElse(hn::Lt(magnitude, splat(kInfinityBits)), splat(kRebias), splat(2 * kRebias));
    const Ints normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
    const Ints subnormal = bits_of(hn::Mul(hn::ConvertTo(FloatTag(), magnitude), splat(0x1p-24F)));
    const Ints sign = hn::ShiftLeft<16>(hn::Xor(bits, magnitude));
    return from_bits(
        hn::Or(sign, hn::IfThenElse(hn::Lt(magnitude, splat(0x400)), subnormal, normal)));
  }

  static HWY_INLINE void write(Floats value, Stored* to) {
    const Ints magnitude = hn::And(bits_of(value), splat(0x7FFFFFFF));
    const Ints normal =
        hn::Min(round_bits<13>(hn::Sub(magnitude, splat(kRebias))), splat(kInfinityBits));
    // Floats near 0.5 are as far apart as fp16's subnormals, so the addition does the rounding.
    const Ints subnormal =
        hn::Sub(bits_of(hn::Add(from_bits(magnitude), splat(0.5F))), bits_of(splat(0.5F)));
    Ints bits = hn::IfThenElse(hn::Lt(magnitude, bits_of(splat(0x1p-14F))), subnormal, normal);
    bits = hn::IfThenElse(hn::Gt(magnitude, splat(0x7F800000)), splat(0x7E00), bits);
    store_half_bits(hn::Or(bits, hn::And(hn::ShiftRight<16>(bits_of(value)), splat(0x8000))), to);
  }
};

using Float16Format =
    std::conditional_t<kConvertsFloat16, HardwareFloat16Format, SoftwareFloat16Format>;

/// e4m3, which has no infinity: whatever is too large for it becomes 448.
struct Float8Format {
  using Stored = std::int8_t;

  /// Moved into an fp16's place, the bits stand for 1/256 of their value, subnormals too. The
  /// exponent's top bit then holds a copy of the sign, and should be set only for NaN: the one
  /// magnitude that carries into that bit when 1 is added.
  template <typename Tag>
  static HWY_INLINE auto read_moved(Tag tag, const Stored* from) {
    const auto moved =
        hn::ShiftLeft<7>(hn::PromoteTo(tag, hn::LoadU(hn::Rebind<Stored, Tag>(), from)));
    const auto flip = hn::And(hn::Add(moved, hn::Set(tag, 0x80)), hn::Set(tag, 0x4000));
    return hn::BitCast(hn::RebindToUnsigned<Tag>(), hn::Xor(moved, flip));
  }
  static HWY_INLINE Floats widen(HalfBits moved) {
    return hn::Mul(Float16Format::widen(moved), splat(256.0F));
  }
  static HWY_INLINE Floats read(const Stored* from) {
    return widen(read_moved(hn::Rebind<std::int16_t, FloatTag>(), from));
  }

  static HWY_INLINE void write(Floats value, Stored* to) {
    const Ints magnitude = hn::And(bits_of(value), splat(0x7FFFFFFF));
    const Ints limited = hn::Min(magnitude, bits_of(splat(448.0F)));
    const Ints normal = round_bits<20>(hn::Sub(limited, splat((127 - 7) << 23)));
    // Floats near 2^14 are as far apart as e4m3's subnormals, so the addition does the rounding.
    const Ints subnormal =
        hn::Sub(bits_of(hn::Add(from_bits(limited), splat(0x1p14F))), bits_of(splat(0x1p14F)));
    Ints bits = hn::IfThenElse(hn::Lt(limited, bits_of(splat(0x1p-6F))), subnormal, normal);
    bits = hn::IfThenElse(hn::Gt(magnitude, splat(0x7F800000)), splat(0x7F), bits);
    const Ints sign = hn::And(hn::ShiftRight<24>(bits_of(value)), splat(-0x80));
    const hn::Rebind<Stored, FloatTag> tag;
    hn::StoreU(hn::DemoteTo(tag, hn::Or(bits, sign)), tag, to);
  }
};

/// Whatever is too large becomes 127 or -127.
struct Int8Format {
  using Stored = std::int8_t;
  using Tag = hn::Rebind<Stored, FloatTag>;
  static HWY_INLINE Floats read(const Stored* from) {
    return hn::ConvertTo(FloatTag(), hn::PromoteTo(IntTag(), hn::LoadU(Tag(), from)));
  }
  static HWY_INLINE void write(Floats value, Stored* to) {
    const Floats number = hn::IfThenZeroElse(hn::IsNaN(value), value);
    const Floats limited = hn::Min(hn::Max(number, splat(-127.0F)), splat(127.0F));
    // Floats near 1.5 * 2^23 are whole numbers, so the addition does the rounding.
    const Floats shift = splat(0x1.8p23F);
    const Ints whole = hn::Sub(bits_of(hn::Add(limited, shift)), bits_of(shift));
    hn::StoreU(hn::DemoteTo(Tag(), whole), Tag(), to);
  }
};

/// Two neighbouring vectors. e4m3 takes its 16-bit steps on both at once.
template <typename Format>
HWY_INLINE void read_pair(const typename Format::Stored* from, Vectors<2>& pair) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<Format, Float8Format>) {
    const auto moved = Format::read_moved(hn::Repartition<std::int16_t, FloatTag>(), from);
    pair[0] = Format::widen(hn::LowerHalf(HalfBitsTag(), moved));
    pair[1] = Format::widen(hn::UpperHalf(HalfBitsTag(), moved));
    return;
  }
#endif
  pair[0] = Format::read(from);
  pair[1] = Format::read(from + kLanes);
}

/// How many leading elements can be moved as whole vectors. The others move one at a time.
HWY_INLINE int vector_part(const Elements& elements) {
  return elements.stride == 1 ? elements.size / kLanes * kLanes : 0;
}

template <typename Format>
HWY_INLINE void load_as(Elements from, float* to) {
  using Stored = typename Format::Stored;
  const auto* data = static_cast<const Stored*>(from.data);
  const int whole = vector_part(from);
  int i = 0;
#pragma GCC unroll 4
  for (; i < whole; i += kLanes) store(Format::read(data + i), to + i);
  for (; i < from.size; i += kLanes) {
    std::array<Stored, kLanes> lanes{};
    const int count = min(kLanes, from.size - i);
    for (int j = 0; j < count; ++j) lanes[j] = data[(i + j) * from.stride];
    store(Format::read(lanes.data()), to + i);
  }
}

template <typename Format>
HWY_INLINE void load_rows_as(ElementRows from, Tile to) {
  auto* data = static_cast<typename Format::Stored*>(from.first.data);
  const auto row = [&](int i) {
    return Elements{data + i * from.step, from.first.stride, from.first.size, from.first.dtype};
  };
  for (int i = 0; i < from.count; ++i) {
    if (i + kPrefetchDistance < from.available) prefetch(row(i + kPrefetchDistance));
    load_as<Format>(row(i), to.row(i));
  }
}

template <typename Format>
HWY_INLINE void store_as(const float* from, Floats factor, Elements to) {
  using Stored = typename Format::Stored;
  auto* data = static_cast<Stored*>(to.data);
  int i = 0;
  for (; i < vector_part(to); i += kLanes) Format::write(hn::Mul(load(from + i), factor), data + i);
  for (; i < to.size; i += kLanes) {
    std::array<Stored, kLanes> lanes{};
    Format::write(hn::Mul(load(from + i), factor), lanes.data());
    const int count = min(kLanes, to.size - i);
    for (int j = 0; j < count; ++j) data[(i + j) * to.stride] = lanes[j];
  }
}

inline void load_elements(const Elements& from, float* to) {
  if (from.dtype == DType::kFloat32) {
    load_as<Float32Format>(from, to);
  } else if (from.dtype == DType::kBFloat16) {
    load_as<BFloat16Format>(from, to);
  } else if (from.dtype == DType::kFloat16) {
    load_as<Float16Format>(from, to);
  } else if (from.dtype == DType::kInt8) {
    load_as<Int8Format>(from, to);
  } else {
    load_as<Float8Format>(from, to);
  }
}

inline void load_rows(const ElementRows& from, Tile to) {
  if (from.first.dtype == DType::kFloat32) {
    load_rows_as<Float32Format>(from, to);
  } else if (from.first.dtype == DType::kBFloat16) {
    load_rows_as<BFloat16Format>(from, to);
  } else if (from.first.dtype == DType::kFloat16) {
    load_rows_as<Float16Format>(from, to);
  } else if (from.first.dtype == DType::kInt8) {
    load_rows_as<Int8Format>(from, to);
  } else {
    load_rows_as<Float8Format>(from, to);
  }
}

inline void store_elements(const float* from, float factor, const Elements& to) {
  if (to.dtype == DType::kFloat32) {
    store_as<Float32Format>(from, splat(factor), to);
  } else if (to.dtype == DType::kBFloat16) {
    store_as<BFloat16Format>(from, splat(factor), to);
  } else if (to.dtype == DType::kFloat16) {
    store_as<Float16Format>(from, splat(factor), to);
  } else if (to.dtype == DType::kInt8) {
    store_as<Int8Format>(from, splat(factor), to);
  } else {
    store_as<Float8Format>(from, splat(factor), to);
  }
}

inline void add_to_elements(const float* from, const Elements& to) {
  auto* data = static_cast<float*>(to.data);
  const int whole = vector_part(to);
  for (int i = 0; i < whole; i += kLanes) {
    Float32Format::write(hn::Add(Float32Format::read(data + i), load(from + i)), data + i);
  }
  for (int i = whole; i < to.size; ++i) data[i * to.stride] += from[i];
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
