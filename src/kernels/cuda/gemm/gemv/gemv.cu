// GEMV: GEMMs of few rows with a packed weight, or with a weight for each group of rows.
//
// Algorithm. A block takes 32 rows of one weight, all of K, and up to 64 rows of one group. Every
// warp finds that tile for itself from the groups' ends, so the host never reads them. The warps
// take turns along K. It is made for few rows in a group, where reading the weights is all that
// counts. Its blocks need no cluster and little shared memory, so they can wait beside those of the
// kernel before.
//
// Shared memory. Each warp's sums for eight rows, which are added in a fixed order.
#include "kernels/cuda/gemm/gemv/gemv.h"

#include <cstdint>
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/cuda/quant/dequantize_fp4.cuh"
#include "kernels/cuda/quant/dequantize_integers.cuh"
#include "kernels/fp4.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWeightWarps = 8;
constexpr int kWeightRows = 32;

struct WeightTile {
  int group;
  Range rows;  ///< Of the result.
  int column;

  /// When gated, 16 gates and then their up projections. Rows past the end repeat the last.
  FULMEN_DEVICE int weight_row(const GemmParams& params, int i) const {
    const int last = params.out_columns() - 1;
    if (!params.is_gated()) return min(column + i, last);
    return min(column + i % 16, last) + i / 16 * params.out_columns();
  }
  /// Of the weight, or of its blocks' scales.
  FULMEN_DEVICE const std::uint8_t* start_of(const Matrix& matrix, int row) const {
    return static_cast<const std::uint8_t*>(matrix.data) +
           matrix.offset(group, row, 0) * size_of(matrix.dtype);
  }
  FULMEN_DEVICE const std::uint32_t* groups_of(const GemmParams& params, int row) const {
    return reinterpret_cast<const std::uint32_t*>(start_of(params.block_scales, row));
  }
  FULMEN_DEVICE std::int64_t a_offset(const GemmParams& params, int i) const {
    return params.a.offset(0, params.source_of(min(rows.begin + i, rows.end - 1)), 0);
  }
};

/// Asks L2 for a tile's weights some steps before the warps load them, so that memory has more in
/// flight than registers could hold.
class ReadAhead {
 public:
  /// Asks for all the scales of 4-bit weights.
  FULMEN_DEVICE ReadAhead(const GemmParams& params, const WeightTile& tile) {
    const int row = tile.weight_row(params, static_cast<int>(threadIdx.x) / kWeightWarps);
    const int own = static_cast<int>(threadIdx.x) % kWeightWarps * kOwnBytes;
    const std::uint8_t* values = tile.start_of(params.b, row);
    next_ = values + own;
    end_ = values +
           (params.is_packed() ? params.k / 2 : std::int64_t{params.k} * size_of(params.b.dtype));
    if (!params.is_packed() || params.block_scales.column_stride != 1) return;
    const std::uint8_t* scales = tile.start_of(params.block_scales, row);
    const int count = params.k / params.format.group;
#pragma unroll 1
    for (int i = own; i < count; i += kStepBytes) prefetch_at(scales + i);
  }

  /// The same for integers, whose scales take a word each.
  static FULMEN_DEVICE void ask_for_groups(const GemmParams& params, const WeightTile& tile) {
    const int row = tile.weight_row(params, static_cast<int>(threadIdx.x) / kWeightWarps);
    const int count = params.k / params.format.group;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x) % kWeightWarps * (kOwnBytes / 4); i < count;
         i += kStepBytes / 4) {
      prefetch_at(tile.groups_of(params, row) + i * params.block_scales.column_stride);
    }
  }

  FULMEN_DEVICE void advance(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i, next_ += kStepBytes) {
      if (next_ < end_) prefetch_at(next_);
    }
  }

 private:
  static constexpr int kOwnBytes = 64;
  /// What the block's warps take of each row at a step.
  static constexpr int kStepBytes = kOwnBytes * kWeightWarps;

  const std::uint8_t *next_, *end_;
};

/// Rows are 36 floats apart, so that a fragment's stores meet no bank twice.
using WarpSums = float[8][kWeightRows + 4];

/// One warp's share of a tile. `add` walks its part of K, and `write` puts the sums of eight rows
/// of a into shared memory.
///
/// The weight goes from global memory straight into the 16-row side of mma.sync, and is dequantised
/// on the way. A lane reads 16 bytes of each of four rows at a step. The order of elements in a
/// sum is free, so it keeps them, and reads the same elements of a. With kIntegers, those lie
/// within one group.
template <typename T, DType kStored, int kOctets, bool kIntegers>
class TensorSums {
 public:
  static constexpr int kRows = 8 * kOctets;
  static constexpr bool kReadsAhead = true;
  static constexpr bool kReadsGroups = kIntegers;
  /// Blocks on a multiprocessor, as many as have registers for their sums and dequantised weights.
  static constexpr int kNeighbours = [] {
    if (kOctets > 2) return 1;
    if (kIntegers) return 2;
    return size_of(kStored) == 2 || (kOctets == 1 && kStored != DType::kUInt8) ? 3 : 2;
  }();

  FULMEN_DEVICE void add(const GemmParams& params, const WeightTile& tile, int warp,
                         ReadAhead& ahead) {
    if constexpr (has_products<T>()) {
      const T* a[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        a[octet] = static_cast<const T*>(params.a.data) +
                   tile.a_offset(params, 8 * octet + lane_index() / 4);
      }
      const int own = lane_index() % 4 * kK;
      Source source(params, tile, 4 * warp + lane_index() % 4);
#pragma unroll 1
      for (int first = warp * 4 * kK; first < params.k; first += kWeightWarps * 4 * kK) {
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
  static constexpr int kPacking = kStored == DType::kUInt8 ? 2 : 1;
  static constexpr bool kFp4 = kPacking == 2 && !kIntegers;
  static constexpr int kK = 16 * kPacking / size_of(kStored);
  static constexpr int kParts = kK / 8;
  static constexpr bool kBytes = kK == 16 && !kIntegers;

  struct Piece {
    uint4 rows[4];
    std::uint32_t scales[4];  ///< Each row's one or two bytes of FP4, or its group's word.
    uint4 a[kParts];          ///< Of the first octet.
  };

  static FULMEN_DEVICE bool is_mx(const GemmParams& params) {
    return params.format.scale_type == DType::kUInt8;
  }

  /// Where the lane's next piece of the weight lies.
  struct Source {
    const uint4* rows[4];
    const std::uint8_t* scales[4];
    int scale_bytes;
    // For integers.
    const std::uint32_t* groups[4];
    std::int64_t group_stride;
    int k, shift;

    FULMEN_DEVICE Source(const GemmParams& params, const WeightTile& tile, int chunk)
        : scale_bytes(is_mx(params) ? 1 : 2) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int row = tile.weight_row(params, 8 * r + lane_index() / 4);
        rows[r] = reinterpret_cast<const uint4*>(tile.start_of(params.b, row)) + chunk;
        if (kFp4) scales[r] = tile.start_of(params.block_scales, row) + chunk * scale_bytes;
        if constexpr (kIntegers) groups[r] = tile.groups_of(params, row);
      }
      if constexpr (kIntegers) {
        group_stride = params.block_scales.column_stride;
        k = chunk * kK;
        shift = integers::group_shift(params.format.group);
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
        } else if constexpr (kIntegers) {
          piece.scales[r] = groups[r][(k >> shift) * group_stride];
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
      if constexpr (kIntegers) k += 4 * kWeightWarps * kK;
    }
  };

  /// The eight elements of a row from 8 * part on. `scales` are its block's.
  static FULMEN_DEVICE uint4 dequantize(uint4 row, int part, std::uint32_t scales) {
    const std::uint32_t words[] = {row.x, row.y, row.z, row.w};
    if constexpr (kFp4) {
      const std::uint32_t scale = Fp4<T>::spread(scales, part / 2);
      const auto pair = [&](int i) { return Fp4<T>::dequantize(words[part], i, scale); };
      return {pair(0), pair(1), pair(2), pair(3)};
    } else if constexpr (kIntegers) {
      return Integers<T, kPacking>::eight(&words[2 / kPacking * part], scales);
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

  FULMEN_DEVICE void multiply(const GemmParams& params, const WeightTile& tile, const Piece& piece,
                              const T* (&a)[kOctets], int first, int own) {
    std::uint32_t block_scales[4] = {};
#pragma unroll
    for (int r = 0; kFp4 && r < 4; r += 2) {
      const uint2 pairs = Fp4<T>::scales_of(
          piece.scales[r] | piece.scales[r + 1] << (is_mx(params) ? 8 : 16), is_mx(params));
      block_scales[r] = pairs.x;
      block_scales[r + 1] = pairs.y;
    }
    if constexpr (kIntegers) {
#pragma unroll
      for (int r = 0; r < 4; ++r)
        block_scales[r] = Integers<T, kPacking>::group_of(piece.scales[r]);
    }
    // An 8-bit step lies within one block of its scales.
    float scales[4] = {1, 1, 1, 1};
    if (kBytes && params.b_scale.varies_along_k()) {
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
      for (int r = 0; r < 4; ++r) w[r] = dequantize(piece.rows[r], part, block_scales[r]);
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
template <bool kIntegers>
class SimtSums {
 public:
  static constexpr int kRows = 8;
  static constexpr bool kReadsAhead = false;
  static constexpr bool kReadsGroups = false;
  static constexpr int kNeighbours = 3;

  FULMEN_DEVICE void add(const GemmParams& params, const WeightTile& tile, int warp, ReadAhead&) {
    const int row = tile.weight_row(params, lane_index());
    std::int64_t starts[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) starts[i] = tile.a_offset(params, i);
    const Matrix& a = params.a;
    for (int k = warp; k < params.k; k += kWeightWarps) {
      const float weight = weight_at(params, tile.group, row, k);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float x = load_float(a.data, a.dtype, starts[i] + k * a.column_stride);
        sums_[i] = fmaf(x, weight, sums_[i]);
      }
    }
  }

  FULMEN_DEVICE void write(int /*octet*/, WarpSums& to) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) to[i][lane_index()] = sums_[i];
  }

 private:
  static FULMEN_DEVICE float weight_at(const GemmParams& params, int group, int row, int k) {
    const Matrix& b = params.b;
    if constexpr (kIntegers) {
      const Matrix& groups = params.block_scales;
      const std::uint32_t word = static_cast<const std::uint32_t*>(
          groups.data)[groups.offset(group, row, k / params.format.group)];
      const int value =
          integers::value_at(static_cast<const std::uint8_t*>(b.data) + b.offset(group, row, 0), k,
                             params.format.packing);
      return static_cast<float>(value - integers::zero_of(word)) * integers::scale_of(word);
    }
    if (params.format.element == WeightElement::kPlain) {
      const float value = load_number(b.data, b.dtype, b.offset(group, row, k));
      if (!params.b_scale.varies_along_k()) return value;
      return value * params.b_scale.at(group, row, k / kScaleBlock);
    }
    const auto byte_at = [&](const Matrix& matrix, int column) {
      return static_cast<const std::uint8_t*>(matrix.data)[matrix.offset(group, row, column)];
    };
    return fp4::value_of(byte_at(b, k / 2) >> k % 2 * 4) *
           fp4::scale_of(byte_at(params.block_scales, k / params.format.group),
                         params.format.scale_type);
  }

  float sums_[kRows] = {};
};

using BlockSums = WarpSums[kWeightWarps];

FULMEN_HOST_DEVICE int tile_columns(const GemmParams& params) {
  return params.is_gated() ? kWeightRows / 2 : kWeightRows;
}

FULMEN_HOST_DEVICE int tiles_across(const GemmParams& params) {
  return ceil_div(params.out_columns(), tile_columns(params));
}

/// For a whole warp. With groups, it waits for the kernel before.
template <int kRows>
FULMEN_DEVICE WeightTile own_tile(const GemmParams& params) {
  const int block = static_cast<int>(blockIdx.x);
  if (params.is_grouped()) {
    pdl_wait();
  } else if (params.m <= kRows) {
    return {0, {0, params.m}, block * tile_columns(params)};
  }
  const GroupTile found = GroupTiles<kRows>(params, tiles_across(params)).at(block);
  return {found.group, found.rows, found.column * tile_columns(params)};
}

/// A warp has one row of the result, and each lane the sum for one row of the weight.
FULMEN_DEVICE void finish_row(const GemmParams& params, const WeightTile& tile, int row,
                              float sum) {
  float value[] = {sum};
  float up = __shfl_down_sync(kWholeWarp, value[0], kWeightRows / 2);
  if (!params.gate.is_plain()) {
    value[0] = params.gate.gate_of(value[0]);
    up = params.gate.up_of(up);
  }
  activate(params.activation, value);
  if (params.is_gated()) value[0] *= up;

  const int column = tile.column + lane_index();
  if (lane_index() >= tile_columns(params) || column >= params.out_columns()) return;
  const Matrix& c = params.c;
  if (c.data != nullptr) {
    value[0] = fmaf(params.beta, load_float(c.data, c.dtype, c.offset(0, row, column)), value[0]);
  }
  store_float(params.out.data, params.out.dtype, params.out.offset(0, row, column), value[0]);
}

template <typename Sums>
__global__ void __launch_bounds__(32 * kWeightWarps, Sums::kNeighbours)
    gemv_kernel(const __grid_constant__ GemmParams params) {
  constexpr int kStepsAhead = 4;
  auto& shared = dynamic_shared<BlockSums>();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const WeightTile tile = own_tile<Sums::kRows>(params);
  if (tile.rows.empty()) return;
  Sums sums;
  ScaleBias scale_bias{1, 0};
  if (tile.group < params.groups) {
    ReadAhead ahead(params, tile);
    if constexpr (Sums::kReadsGroups) ReadAhead::ask_for_groups(params, tile);
    if (Sums::kReadsAhead) ahead.advance(kStepsAhead);
    pdl_wait();
    // Any sooner, and later kernels would read ahead at this one's cost.
    pdl_trigger();
    if (warp < tile.rows.size()) {
      scale_bias = ScaleBias::of(params, tile.group, tile.weight_row(params, lane_index()));
    }
    sums.add(params, tile, warp, ahead);
  }

#pragma unroll
  for (int octet = 0; octet < Sums::kRows / 8; ++octet) {
    if (8 * octet >= tile.rows.size()) break;
    if (octet > 0) __syncthreads();
    sums.write(octet, shared[warp]);
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const WarpSums& part : shared) sum += part[warp][lane_index()];
    const int row = tile.rows.begin + 8 * octet + warp;
    if (row < tile.rows.end) finish_row(params, tile, row, scale_bias.apply(sum, params.alpha));
  }
}

template <typename Sums>
void launch_with(const GemmParams& params, const Launch& launch) {
  const int blocks = most_group_tiles(params, Sums::kRows, kWeightRows);
  // Blocks that start beside the kernel before are put in pairs while multiprocessors stay free,
  // and dequantising 4 bits then takes twice as long. Over half of the shared memory keeps them
  // apart.
  const bool alone =
      params.is_packed() && launch.architecture >= 90 && blocks <= launch.multiprocessors;
  const int bytes = max<int>(sizeof(BlockSums), alone ? launch.shared_bytes / 2 + 1024 : 0);
  launch_kernel<gemv_kernel<Sums>>(params, {blocks, 32 * kWeightWarps, bytes}, launch, "gemv");
}

template <typename T, DType kStored, bool kIntegers = false>
void launch_stored(const GemmParams& params, const Launch& launch) {
  if (params.m <= 8) {
    launch_with<TensorSums<T, kStored, 1, kIntegers>>(params, launch);
  } else if (params.m <= 16 || params.has_small_groups()) {
    launch_with<TensorSums<T, kStored, 2, kIntegers>>(params, launch);
  } else {
    launch_with<TensorSums<T, kStored, 8, kIntegers>>(params, launch);
  }
}

template <typename T>
void launch_as(const GemmParams& params, const Launch& launch) {
  if (params.has_integer_groups()) {
    if (params.is_packed()) return launch_stored<T, DType::kUInt8, true>(params, launch);
    return launch_stored<T, DType::kInt8, true>(params, launch);
  }
  if (params.format.element == WeightElement::kE2m1)
    return launch_stored<T, DType::kUInt8>(params, launch);
  if (params.b.dtype == DType::kInt8) return launch_stored<T, DType::kInt8>(params, launch);
  if (params.b.dtype == DType::kFloat8E4M3) {
    return launch_stored<T, DType::kFloat8E4M3>(params, launch);
  }
  launch_stored<T, DType::kFloat16>(params, launch);  // Any 16 bits are taken as they are.
}

}  // namespace

void gemv(const GemmParams& params, const Launch& launch) {
  if (!gemv_uses_tensor_cores(params)) {
    if (params.has_integer_groups()) return launch_with<SimtSums<true>>(params, launch);
    return launch_with<SimtSums<false>>(params, launch);
  }
  if (params.a.dtype == DType::kFloat16) return launch_as<__half>(params, launch);
  launch_as<__nv_bfloat16>(params, launch);
}

}  // namespace fulmen::kernels::cuda
