// A few rows times a dense 4-bit weight, on any GPU from Ampere on.
//
// Algorithm. Dequantising takes over half as long as reading, so it must be spread evenly over the
// multiprocessors and needs many warps to hide its waits. Each multiprocessor gets one block, whose
// warps each take a strip of 16 rows of the weight and a part of K. A warp streams its strip
// through a ring of its own, so it never waits for another. As in gemv.cu, a lane keeps a run of 32
// elements from each of its rows, and reads the same elements of a.
//
// Shared memory. The rings, which in the end hold the warps' sums; then all of a.
//
// Barriers. The block's, after a has landed and after the sums are written.
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemv/four_bit_gemv.h"
#include "kernels/cuda/quant/blocks.cuh"

namespace fulmen::kernels::cuda {
namespace {

using namespace strips;  // NOLINT(google-build-using-namespace)

struct StripArguments {
  GemmParams params;
  GemmPlan plan;
  Divisor splits;
  Divisor tile_n;
};

union WarpMemory {
  uint4 ring[kStages][2][32];
  float sums[kMostTokens][kStripRows];
};

/// Row i of the block's strips. When gated, a strip has 8 gates and then their up projections. Rows
/// past the end repeat the last.
struct StripRow {
  int column;  ///< Of the result.
  int row;     ///< Of the weight.

  FULMEN_DEVICE StripRow(const StripArguments& arguments, int i) {
    const GemmParams& params = arguments.params;
    i += static_cast<int>(blockIdx.x) * arguments.tile_n;
    column = params.is_gated() ? i / 16 * 8 + i % 8 : i;
    row =
        min(column, params.out_columns() - 1) + (params.is_gated() ? i / 8 % 2 * params.n / 2 : 0);
  }
};

/// Asks L2 for the start of the warp's strip, and for all its scales.
template <typename Decoder>
FULMEN_DEVICE void read_ahead(const StripArguments& arguments, const Decoder& blocks, int strip,
                              Range steps) {
  const GemmParams& params = arguments.params;
  const int row = StripRow(arguments, strip * kStripRows + lane_index() % kStripRows).row;
  const int end = min(steps.end * kStepK, params.k);
  const int odd = lane_index() / kStripRows;
  const auto* values = static_cast<const char*>(params.b.data) + params.b.offset(0, row, 0);
  const int early = min((steps.begin + arguments.plan.early_k_tiles) * kStepK, end);
#pragma unroll 1
  for (int k = (steps.begin + odd) * kStepK; k < early; k += 2 * kStepK)
    prefetch_at(values + k / 2);
  // A line has the scales of at least so many elements.
  constexpr int kLineK = 1024;
#pragma unroll 1
  for (int k = steps.begin * kStepK + odd * kLineK; k < end + kLineK; k += 2 * kLineK)
    prefetch_at(blocks.address(blocks.row(0, row), min(k, end - 1)));
}

/// The lanes of a quad read neighbouring chunks: a's lie as [step][chunk of a run][token][run].
FULMEN_DEVICE void load_tokens(const StripArguments& arguments, std::uint32_t target) {
  const GemmParams& params = arguments.params;
#pragma unroll 1
  for (int token = 0; token < params.m; ++token) {
    const auto* row = reinterpret_cast<const uint4*>(
        static_cast<const std::uint16_t*>(params.a.data) + params.a.offset(0, token, 0));
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < arguments.plan.k_tiles * (kStepK / 8); i += blockDim.x) {
      const unsigned place = ((i / 16 * 4 + i % 4) * params.m + token) * 4 + i / 4 % 4;
      copy_chunk(target + 16 * place, row + i, 8 * i < params.k);
    }
  }
}

template <typename T, WeightElement kElement>
class StripSums {
 public:
  FULMEN_DEVICE StripSums(const StripArguments& arguments, int strip, Range steps, WarpMemory& own)
      : arguments_(arguments),
        blocks_(arguments.params),
        own_(own),
        steps_(steps),
        end_(min(steps.end * kStepK, arguments.params.k)) {
    const Matrix& b = arguments.params.b;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = StripRow(arguments, strip * kStripRows + 8 * half + lane_index() / 4).row;
      values_[half] = static_cast<const char*>(b.data) + b.offset(0, row, 0);
      scales_[half] = blocks_.row(0, row);
    }
    read_ahead(arguments, blocks_, strip, steps);
  }

  /// For the whole block. Leaves the warp's sums in its memory.
  FULMEN_DEVICE void run(const uint4* tokens) {
    const int m = arguments_.params.m;
    int k = steps_.begin * kStepK + lane_index() % 4 * kBlockRun;
    load_tokens(arguments_, shared_address(tokens));
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage, k + stage * kStepK);
    uint2 next = fetch_scales(k);
    wait_chunks<kStages - 2>();
    __syncthreads();
    tokens += (steps_.begin * 4 * m + min(lane_index() / 4, m - 1)) * 4 + lane_index() % 4;
    int reading = 0;
    int filling = kStages - 1;
#pragma unroll 1
    for (int left = steps_.size(); left > 0; --left, k += kStepK, tokens += 16 * m) {
      load(filling, k + (kStages - 1) * kStepK);
      if (left == min(arguments_.plan.helper_k_tiles, steps_.size())) pdl_trigger();
      const uint2 scales{blocks_.decode(next.x), blocks_.decode(next.y)};
      next = fetch_scales(k + kStepK);
      wait_chunks<kStages - 1>();
      multiply(reading, scales, tokens, 4 * m);
      filling = reading;
      reading = reading + 1 == kStages ? 0 : reading + 1;
    }
    wait_chunks<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own_.sums[lane_index() % 4 * 2 + i % 2][i / 2 * 8 + lane_index() / 4] =
          (sums_[0][i] + sums_[1][i]) * blocks_.kUnit;
    }
  }

 private:
  FULMEN_DEVICE void load(int stage, int k) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_chunk_start(shared_address(&own_.ring[stage][half][lane_index()]),
                       values_[half] + static_cast<unsigned>(k) / 2, k < end_ ? 16 : 0);
    }
    commit_chunks();
  }

  /// Past the end a is zeros, and whatever the ring holds gets a finite scale.
  FULMEN_DEVICE uint2 fetch_scales(int k) const {
    if (k >= end_) return {};
    return {blocks_.load(scales_[0], k), blocks_.load(scales_[1], k)};
  }

  FULMEN_DEVICE void multiply(int stage, uint2 scales, const uint4* tokens, int pitch) {
    const uint4 upper = own_.ring[stage][0][lane_index()];
    const uint4 lower = own_.ring[stage][1][lane_index()];
    const std::uint32_t words[2][4] = {{upper.x, upper.y, upper.z, upper.w},
                                       {lower.x, lower.y, lower.z, lower.w}};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 x = tokens[part * pitch];
      const uint4 u = blocks_.eight(&words[0][part], scales.x, part / 2);
      const uint4 l = blocks_.eight(&words[1][part], scales.y, part / 2);
      mma<T>(sums_[0], {{u.x, l.x, u.y, l.y}}, x.x, x.y);
      mma<T>(sums_[1], {{u.z, l.z, u.w, l.w}}, x.z, x.w);
    }
  }

  const StripArguments& arguments_;
  Blocks<T, kElement, 2> blocks_;
  WarpMemory& own_;
  Range steps_;
  int end_;  ///< Along K.
  const char* values_[2];
  const void* scales_[2];
  float sums_[2][4] = {};  ///< Two, or every mma would wait for the one before.
};

template <typename T, WeightElement kElement>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    four_bit_gemv_kernel(const __grid_constant__ StripArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    const GemmParams& params = arguments.params;
    auto* memory = &dynamic_shared<WarpMemory>();
    const int thread = static_cast<int>(threadIdx.x);
    const int warp = uniform(thread / 32);
    const Range steps =
        split_k_tiles(arguments.plan.k_tiles, warp % arguments.splits, arguments.splits);
    StripSums<T, kElement> sums(arguments, warp / arguments.splits, steps, memory[warp]);
    pdl_wait();
    // In the epilogue a thread has one row of the weight.
    const int place = thread % arguments.tile_n;
    const StripRow own(arguments, place);
    const ScaleBias scale_bias = ScaleBias::of(params, 0, own.row);
    sums.run(reinterpret_cast<const uint4*>(memory + blockDim.x / 32));
    __syncthreads();

    const WarpMemory* parts = memory + place / kStripRows * arguments.splits;
#pragma unroll 1
    for (int first = 0; first < params.m; first += 2 * arguments.splits) {
      const int token = first + thread / arguments.tile_n;
      float value[] = {0};
#pragma unroll 4
      for (int split = 0; split < arguments.splits; ++split)
        value[0] += parts[split].sums[token % kMostTokens][place % kStripRows];
      value[0] = scale_bias.apply(value[0], params.alpha);
      const float up = __shfl_down_sync(kWholeWarp, value[0], 8);
      activate(params.activation, value);
      if (params.is_gated()) value[0] *= up;
      if (token >= params.m || own.column >= params.out_columns() ||
          (params.is_gated() && place % kStripRows >= 8)) {
        continue;
      }
      const Matrix& c = params.c;
      if (c.data != nullptr) {
        value[0] = fmaf(params.beta, load_float(c.data, c.dtype, c.offset(0, token, own.column)),
                        value[0]);
      }
      const Matrix& out = params.out;
      store_float(out.data, out.dtype, out.offset(0, token, own.column), value[0]);
    }
  }
}

template <typename T>
auto launcher_for(const GemmParams& params) {
  using enum WeightElement;
  return params.has_integer_groups()
             ? launch_kernel<four_bit_gemv_kernel<T, kInteger>, StripArguments>
             : launch_kernel<four_bit_gemv_kernel<T, kE2m1>, StripArguments>;
}

}  // namespace

void four_bit_gemv(const GemmParams& params, const GemmPlan& plan, const Launch& launch) {
  const int warps = plan.tile_n / kStripRows * plan.splits;
  const int bytes = max<int>(strips::shared_bytes(params, warps),
                             plan.exclusive ? launch.shared_bytes / 2 + 1024 : 0);
  const auto launcher = params.a.dtype == DType::kFloat16 ? launcher_for<__half>(params)
                                                          : launcher_for<__nv_bfloat16>(params);
  launcher({params, plan, Divisor(plan.splits), Divisor(plan.tile_n)},
           {plan.blocks, 32 * warps, bytes}, launch, "gemv");
}

}  // namespace fulmen::kernels::cuda
