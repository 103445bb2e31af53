// One operand's K tile in shared memory: how it gets there, and how a warp reads its fragments from
// it.
//
// A K tile is made of lines of 128 bytes, whose 16-byte chunks are swizzled. A line holds elements
// of one row of the operand; or, when the operand is transposed, one element of 64 rows. "Place" is
// a row's number within the tile.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/sm80/mma.cuh"
#include "kernels/cuda/gemm/sm80/config.h"

namespace fulmen::kernels::sm80 {

/// Eight lines put a chunk in eight different places, as ldmatrix wants, and four lines put a pair
/// of chunks in four, as loads of 8 bytes want.
FULMEN_HOST_DEVICE constexpr int swizzled_offset(int line, int chunk) {
  return line * kKTileBytes + 16 * (chunk ^ ((line & 3) << 1 | (line >> 2 & 1)));
}

/// Which rows of an operand a tile has.
struct KTileRows {
  int first;
  int count;     ///< Those that exist from `first` on, which may be more than the tile has.
  int gap = 0;   ///< Skipped after the first half of the places.
  int half = 0;  ///< If there is a gap, the places before it. `count` then holds for each half.

  FULMEN_DEVICE int row(int place) const { return first + place + (place >= half ? gap : 0); }
  FULMEN_DEVICE bool has(int place) const { return place - (place >= half ? half : 0) < count; }
};

/// A thread's share of the copies, a chunk in each pass. It goes from K tile to K tile by itself.
template <typename Element, int kRows, int kPanels, int kThreads, bool kTransposed>
class KTileLoader {
 public:
  static constexpr int kPasses = kRows * kPanels * 8 / kThreads;

  FULMEN_DEVICE KTileLoader(const Matrix& operand, int batch, KTileRows rows, int first_k)
      : row_stride_(kTransposed ? kBytes : operand.row_stride * kBytes),
        k_stride_(kTransposed ? operand.column_stride * kBytes : kBytes),
        gap_(rows.gap),
        target_(swizzled_offset(threadIdx.x / 8, threadIdx.x % 8)) {
    const Spot spot = own_spot();
    source_ = static_cast<const char*>(operand.data) + batch * operand.batch_stride * kBytes +
              rows.row(spot.place) * row_stride_ + (first_k + spot.k) * k_stride_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      present_ |= unsigned{rows.has(spot.place + spot_of(pass).place)} << pass;
    }
  }

  /// Loads the K tile so far ahead, of which only the first `k_left` may exist, and stays where
  /// it is.
  FULMEN_DEVICE void load_ragged(std::uint32_t k_tile, int ahead, int k_left) const {
    const char* source = source_ + ahead * kK * k_stride_;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int left = (present_ >> pass & 1) == 0 ? 0 : k_left - own_spot().k - spot_of(pass).k;
      const int bytes = left * (kTransposed ? 16 : kBytes);
      if (bytes < 16) cuda::store_chunk(target_of(k_tile, pass), {});
      cuda::copy_chunk_start(target_of(k_tile, pass), source, bytes);
      source += step_after(pass);
    }
  }

  /// Starts one of so many parts of the next K tile.
  FULMEN_DEVICE void start(std::uint32_t k_tile, int part = 0, int parts = 1) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool present = (present_ >> pass & 1) != 0;
#if __CUDA_ARCH__ >= 800
      if (pass * parts / kPasses != part) continue;
      cuda::copy_chunk(target_of(k_tile, pass), source_, present);
#else
      if (part > 0) continue;
      held_[pass] = present ? *reinterpret_cast<const uint4*>(source_) : uint4{};
#endif
      source_ += step_after(pass);
      // Otherwise the compiler keeps an address for every pass, and runs out of registers.
      asm volatile("" : "+l"(source_));
    }
  }

  /// Without cp.async, the K tile has waited in registers.
  FULMEN_DEVICE void finish([[maybe_unused]] std::uint32_t k_tile) const {
#if __CUDA_ARCH__ < 800
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      cuda::store_chunk(target_of(k_tile, pass), held_[pass]);
#endif
  }

  /// All later K tiles are zeros.
  FULMEN_DEVICE void stop() { present_ = 0; }

 private:
  static constexpr int kBytes = sizeof(Element);
  static constexpr int kK = kPanels * kKTileBytes / kBytes;

  struct Spot {
    int place, k;
  };

  static FULMEN_DEVICE constexpr Spot spot_at(int line, int chunk) {
    if (kTransposed) return {line / 64 * 64 + 8 * chunk, line % 64};
    return {line % kRows, (line / kRows * kKTileBytes + 16 * chunk) / kBytes};
  }
  static FULMEN_DEVICE Spot own_spot() { return spot_at(threadIdx.x / 8, threadIdx.x % 8); }
  /// What a pass adds to every thread's spot. The one after the last is in the next K tile.
  static FULMEN_DEVICE constexpr Spot spot_of(int pass) {
    return pass == kPasses ? Spot{0, kK} : spot_at(pass * kThreads / 8, 0);
  }

  FULMEN_DEVICE std::int64_t step_after(int pass) const {
    const Spot from = spot_of(pass);
    const Spot to = spot_of(pass + 1);
    const int gaps = 2 * to.place / kRows - 2 * from.place / kRows;
    return (to.place - from.place + gaps * gap_) * row_stride_ + (to.k - from.k) * k_stride_;
  }

  FULMEN_DEVICE std::uint32_t target_of(std::uint32_t k_tile, int pass) const {
    return k_tile + target_ + 16 * kThreads * pass;
  }

  std::int64_t row_stride_, k_stride_;  ///< In bytes.
  int gap_;
  std::uint32_t target_;
  const char* source_;
  unsigned present_ = 0;  ///< A bit for each pass.
#if __CUDA_ARCH__ < 800
  uint4 held_[kPasses];
#endif
};

/// Weights are mma.sync's left operand, and tokens its right one.
enum class Side : std::uint8_t { kWeights, kTokens };

/// Reads 16 rows by 32 bytes: a left operand, or two right ones. A warp's rows lie within one 64.
template <Side kSide, bool kTransposed>
class DirectReader {
 public:
  FULMEN_DEVICE explicit DirectReader(int first_place) {
    const int lane = cuda::lane_index();
    const int far_rows = kSide == Side::kWeights ? lane / 8 % 2 : lane / 16;
    const int far_k = kSide == Side::kWeights ? lane / 16 : lane / 8 % 2;
    offset_ = kTransposed ? swizzled_offset(first_place / 64 * 64 + 8 * far_k + lane % 8,
                                            first_place % 64 / 8 + far_rows)
                          : swizzled_offset(first_place + 8 * far_rows + lane % 8, far_k);
  }

  FULMEN_DEVICE Fragment read(std::uint32_t k_tile, int group, int step) const {
    return load_matrices<kTransposed>(k_tile + (offset_ ^ 32 * (kTransposed ? group : step)) +
                                      16 * kKTileBytes * (kTransposed ? step : group));
  }
  static FULMEN_DEVICE Fragment operand(Fragment loaded) { return loaded; }

 private:
  std::uint32_t offset_;
};

FULMEN_DEVICE const unsigned char* shared_pointer(std::uint32_t address) {
  return static_cast<const unsigned char*>(__cvta_shared_to_generic(address));
}

/// Reads 16 rows by 16 elements of 8 bits, and dequantises them to T. A lane gets four neighbouring
/// elements, which is not mma.sync's order; any order will do that both sides share.
template <Side kSide, typename Element, typename T>
class DequantizingReader {
 public:
  FULMEN_DEVICE explicit DequantizingReader(int first_place)
      : offset_(swizzled_offset(first_place + cuda::lane_index() / 4, 0) +
                cuda::lane_index() % 4 * 4) {}

  FULMEN_DEVICE uint2 read(std::uint32_t k_tile, int group, int step) const {
    const auto* words = reinterpret_cast<const std::uint32_t*>(
        shared_pointer(k_tile + (offset_ ^ 16 * step)) + 16 * kKTileBytes * group);
    return {words[0], words[8 * kKTileBytes / 4]};
  }

  static FULMEN_DEVICE Fragment operand(uint2 words) {
    const uint2 near = dequantize(words.x);
    const uint2 far = dequantize(words.y);
    return kSide == Side::kWeights ? Fragment{{near.x, far.x, near.y, far.y}}
                                   : Fragment{{near.x, near.y, far.x, far.y}};
  }

 private:
  static FULMEN_DEVICE uint2 dequantize(std::uint32_t bytes) {
    return std::is_integral_v<Element> ? cuda::dequantize_int8<T>(bytes)
                                       : cuda::dequantize_fp8<T>(bytes);
  }

  std::uint32_t offset_;
};

/// Reads 16 tokens by 16 elements of 16 bits, from two panels, in a DequantizingReader's order.
template <int kRows>
class MatchingReader {
 public:
  FULMEN_DEVICE explicit MatchingReader(int first_place)
      : offset_(swizzled_offset(first_place + cuda::lane_index() / 4, cuda::lane_index() / 2 % 2) +
                cuda::lane_index() % 2 * 8) {}

  FULMEN_DEVICE Fragment read(std::uint32_t k_tile, int group, int step) const {
    const auto* words =
        reinterpret_cast<const uint2*>(shared_pointer(k_tile + (offset_ ^ step % 4 * 32)) +
                                       (step / 4 * kRows + 16 * group) * kKTileBytes);
    const uint2 near = words[0];
    const uint2 far = words[8 * kKTileBytes / 8];
    return {{near.x, near.y, far.x, far.y}};
  }
  static FULMEN_DEVICE Fragment operand(Fragment loaded) { return loaded; }

 private:
  std::uint32_t offset_;
};

}  // namespace fulmen::kernels::sm80
