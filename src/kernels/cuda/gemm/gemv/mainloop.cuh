// One warp's share of the sums of a WeightGemmParams's tile: 32 rows of a weight by a few of a.
//
// The block's warps take turns along K. Each kind of sums has `add`, which walks the warp's share,
// and `write`, which puts the sums of eight rows of a into shared memory.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/gemv/tile.cuh"
#include "kernels/cuda/quant/dequantize_fp4.cuh"

namespace fulmen::kernels::cuda {

/// Rows are 36 floats apart, so that a fragment's stores meet no bank twice.
using WarpSums = float[8][kWeightRows + 4];

/// The weight goes from global memory straight into the 16-row side of mma.sync, and is widened on
/// the way. A lane reads 16 bytes of each of four rows at a step. The order of terms in a product
/// is free, so it keeps them, and reads the same terms of a.
template <typename T, DType kStored, int kOctets>
class TensorSums {
 public:
  static constexpr int kRows = 8 * kOctets;
  static constexpr bool kReadsAhead = true;
  /// Blocks on a multiprocessor, as many as have registers for their sums and widened weights.
  static constexpr int kNeighbours = [] {
    if (kOctets > 2) return 1;
    return size_of(kStored) == 2 || (kOctets == 1 && kStored != DType::kUInt8) ? 3 : 2;
  }();

  FULMEN_DEVICE void add(const WeightGemmParams& params, const WeightTile& tile, int warp,
                         ReadAhead& ahead) {
    if constexpr (has_products<T>()) {
      const T* a[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        a[octet] = static_cast<const T*>(params.a.data) +
                   tile.a_offset(params, 8 * octet + lane_index() / 4);
      }
      const int own = lane_index() % 4 * kTerms;
      Source source(params, tile, 4 * warp + lane_index() % 4);
#pragma unroll 1
      for (int first = warp * 4 * kTerms; first < params.k; first += kWeightWarps * 4 * kTerms) {
        // Terms past the end are zeros.
        const Piece piece = first + own < params.k ? source.read(a[0] + first + own) : Piece{};
        source.advance();
        ahead.advance(1);
        multiply(params, tile, piece, a, first, own);
      }
    }
  }

  FULMEN_DEVICE void write(int octet, WarpSums& to) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      to[lane_index() % 4 * 2 + i % 2][i / 2 * 8 + lane_index() / 4] =
          sums_[octet][i] * (kFp4 ? Fp4<T>::kUnit : 1);
    }
  }

 private:
  static constexpr bool kFp4 = kStored == DType::kUInt8;
  static constexpr int kTerms = kFp4 ? 32 : 16 / size_of(kStored);
  static constexpr int kParts = kTerms / 8;
  static constexpr bool kBytes = kTerms == 16;

  struct Piece {
    uint4 rows[4];
    std::uint32_t scales[4];  ///< For 4 bits: each row's one or two bytes.
    uint4 a[kParts];          ///< Of the first octet.
  };

  static FULMEN_DEVICE bool is_mx(const WeightGemmParams& params) {
    return params.block_scales.dtype == DType::kUInt8;
  }

  /// Where the lane's next piece of the weight lies.
  struct Source {
    const uint4* rows[4];
    const std::uint8_t* scales[4];
    int scale_bytes;

    FULMEN_DEVICE Source(const WeightGemmParams& params, const WeightTile& tile, int chunk)
        : scale_bytes(is_mx(params) ? 1 : 2) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int row = tile.weight_row(params, 8 * r + lane_index() / 4);
        rows[r] = reinterpret_cast<const uint4*>(tile.start_of(params.b, row)) + chunk;
        if (kFp4) scales[r] = tile.start_of(params.block_scales, row) + chunk * scale_bytes;
      }
    }

    FULMEN_DEVICE Piece read(const T* a) const {
      Piece piece{};
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        piece.rows[r] = __ldcs(rows[r]);
        if constexpr (kFp4) {
          piece.scales[r] =
              scale_bytes == 1 ? *scales[r] : *reinterpret_cast<const std::uint16_t*>(scales[r]);
        }
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        piece.a[part] = reinterpret_cast<const uint4*>(a)[part];
      return piece;
    }

    FULMEN_DEVICE void advance() {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        rows[r] += 4 * kWeightWarps;
        if (kFp4) scales[r] += 4 * kWeightWarps * scale_bytes;
      }
    }
  };

  /// The eight terms of a row from 8 * part on. `scales` are for 4 bits.
  static FULMEN_DEVICE uint4 widen(uint4 row, int part, std::uint32_t scales) {
    const std::uint32_t words[] = {row.x, row.y, row.z, row.w};
    if constexpr (kFp4) {
      const std::uint32_t scale = Fp4<T>::spread(scales, part / 2);
      const auto pair = [&](int i) { return Fp4<T>::widen(words[part], i, scale); };
      return {pair(0), pair(1), pair(2), pair(3)};
    } else if constexpr (kBytes) {
      const auto four = [](std::uint32_t bytes) {
        return kStored == DType::kInt8 ? dequantize_int8<T>(bytes) : dequantize_fp8<T>(bytes);
      };
      const uint2 low = four(words[2 * part]);
      const uint2 high = four(words[2 * part + 1]);
      return {low.x, low.y, high.x, high.y};
    } else {
      return row;
    }
  }

  FULMEN_DEVICE void multiply(const WeightGemmParams& params, const WeightTile& tile,
                              const Piece& piece, const T* (&a)[kOctets], int first, int own) {
    std::uint32_t block_scales[4] = {};
#pragma unroll
    for (int r = 0; kFp4 && r < 4; r += 2) {
      const uint2 pairs = Fp4<T>::scales_of(
          piece.scales[r] | piece.scales[r + 1] << (is_mx(params) ? 8 : 16), is_mx(params));
      block_scales[r] = pairs.x;
      block_scales[r + 1] = pairs.y;
    }
    // An 8-bit step lies within one block of its scales.
    float scales[4] = {1, 1, 1, 1};
    if (kBytes && params.b_scale.varies_with_depth()) {
      const float scale = params.b_scale.at(
          tile.group, tile.weight_row(params, static_cast<int>(fresh_lane())), first / kScaleBlock);
#pragma unroll
      for (int r = 0; r < 4; ++r)
        scales[r] = __shfl_sync(kWholeWarp, scale, 8 * r + lane_index() / 4);
    }
    float unscaled[kOctets][8] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint4 w[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) w[r] = widen(piece.rows[r], part, block_scales[r]);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet > 0 && 8 * octet >= tile.rows.size()) break;
        uint4 x = piece.a[part];
        if (octet > 0 && first + own < params.k) {
          x = reinterpret_cast<const uint4*>(a[octet] + first + own)[part];
        }
        float* sums = kBytes ? unscaled[octet] : sums_[octet];
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          mma<T>(sums + 2 * r, {{w[r].x, w[r + 1].x, w[r].y, w[r + 1].y}}, x.x, x.y);
          mma<T>(sums + 2 * r, {{w[r].z, w[r + 1].z, w[r].w, w[r + 1].w}}, x.z, x.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; kBytes && i < 8 * kOctets; ++i) {
      sums_[i / 8][i % 8] = fmaf(unscaled[i / 8][i % 8], scales[i % 8 / 2], sums_[i / 8][i % 8]);
    }
  }

  float sums_[kOctets][8] = {};
};

/// For any dtypes and strides, with no tensor cores. A lane has one row of the weight.
class SimtSums {
 public:
  static constexpr int kRows = 8;
  static constexpr bool kReadsAhead = false;
  static constexpr int kNeighbours = 3;

  FULMEN_DEVICE void add(const WeightGemmParams& params, const WeightTile& tile, int warp,
                         ReadAhead&) {
    const int row = tile.weight_row(params, lane_index());
    std::int64_t starts[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) starts[i] = tile.a_offset(params, i);
    const Matrix& a = params.a;
    for (int term = warp; term < params.k; term += kWeightWarps) {
      const float weight = weight_at(params, tile.group, row, term);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float x = load_float(a.data, a.dtype, starts[i] + term * a.column_stride);
        sums_[i] = fmaf(x, weight, sums_[i]);
      }
    }
  }

  FULMEN_DEVICE void write(int /*octet*/, WarpSums& to) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) to[i][lane_index()] = sums_[i];
  }

 private:
  static FULMEN_DEVICE float weight_at(const WeightGemmParams& params, int group, int row,
                                       int term) {
    const Matrix& b = params.b;
    if (!params.has_4_bits()) {
      const float value = load_number(b.data, b.dtype, b.offset(group, row, term));
      if (!params.b_scale.varies_with_depth()) return value;
      return value * params.b_scale.at(group, row, term / kScaleBlock);
    }
    const auto byte_at = [&](const Matrix& matrix, int column) {
      return static_cast<const std::uint8_t*>(matrix.data)[matrix.offset(group, row, column)];
    };
    const DType format = params.block_scales.dtype;
    return fp4::value_of(byte_at(b, term / 2) >> term % 2 * 4) *
           fp4::scale_of(byte_at(params.block_scales, term / fp4::block_size(format)), format);
  }

  float sums_[kRows] = {};
};

}  // namespace fulmen::kernels::cuda
