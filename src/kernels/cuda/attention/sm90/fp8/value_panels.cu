// Transposes V into panels (value_panels.h).
//
// A warp takes a slice: 64 dims of a panel. Each lane loads 16 dims of the four keys that share a
// word of a panel's row, and turns them in its registers. The words pass through the warp's own
// shared memory, so that they leave in whole lines. There are no barriers.
#include "kernels/cuda/attention/sm90/fp8/value_panels.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/numeric.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tile_layout.h"

namespace fulmen::kernels::sm90::fp8 {
namespace {

constexpr int kWarps = 8;
constexpr int kSliceDims = 64;
constexpr int kLaneDims = 16;
constexpr int kParts = kSliceDims / kLaneDims;
/// The rows of a panel that eight lanes write.
using Part = TileLayout<kLaneDims, kPanelKeys / 2>;

struct Shared {
  /// The spare row puts each part in other banks.
  alignas(16) std::byte parts[kWarps][kParts][Part::kBytes + Part::kRowBytes];
};

struct Arguments {
  AttentionProblem problem;
  HeadTensor v;
  int value_dim;
  ValuePanels panels;
  std::byte* target;

  [[nodiscard]] FULMEN_HOST_DEVICE int panel_slices() const {
    return panels.head_dim() / kSliceDims;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t slices() const {
    return panels.panels() * problem.kv_heads * panel_slices();
  }
};

/// Takes four keys of four dims each, and gives four dims of four keys each.
FULMEN_DEVICE uint4 turn(std::uint32_t a, std::uint32_t b, std::uint32_t c, std::uint32_t d) {
  const std::uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const std::uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

FULMEN_DEVICE void transpose_slice(const Arguments& arguments, std::int64_t panel, int kv_head,
                                   int first_dim) {
  const auto [sequence, first_key] = arguments.panels.find(arguments.problem, panel);
  const Range seen = ValuePanels::seen_keys(sequence);
  if (first_key >= seen.end || first_key + kPanelKeys <= seen.begin) return;

  const int lane = cuda::lane_index();
  const int word = lane % 8;
  const int dim = first_dim + lane / 8 * kLaneDims;
  // What lies past the value dim in its last 16 bytes reaches only columns that are never stored.
  uint4 keys[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = first_key + word / 4 * 16 + word % 4 * 2 + i / 2 * 8 + i % 2;
    if (key < seen.begin || key >= seen.end || dim >= arguments.value_dim) continue;
    keys[i] = __ldcs(reinterpret_cast<const uint4*>(
        arguments.v.at<std::byte>(sequence.batch, sequence.k_start + key, kv_head) + dim));
  }

  auto& parts = dynamic_shared<Shared>().parts[threadIdx.x / 32];
  const auto keep = [&](int first_row, uint4 dims) {
    const std::uint32_t rows[] = {dims.x, dims.y, dims.z, dims.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<std::uint32_t*>(parts[lane / 8] + Part::offset(first_row + i, 2 * word)) =
          rows[i];
    }
  };
  __syncwarp();
  keep(0, turn(keys[0].x, keys[1].x, keys[2].x, keys[3].x));
  keep(4, turn(keys[0].y, keys[1].y, keys[2].y, keys[3].y));
  keep(8, turn(keys[0].z, keys[1].z, keys[2].z, keys[3].z));
  keep(12, turn(keys[0].w, keys[1].w, keys[2].w, keys[3].w));
  __syncwarp();

  auto* target = reinterpret_cast<uint4*>(
      arguments.target + arguments.panels.offset(kv_head, panel) + first_dim * kPanelKeys);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    target[32 * part + lane] = reinterpret_cast<const uint4*>(parts[part])[lane];
  }
}

__global__ void __launch_bounds__(32 * kWarps)
    transpose_values_kernel(const __grid_constant__ Arguments arguments) {
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (blockIdx.x == 0) {
    const int chunks = ValuePanels::kZeroPanels * arguments.panels.panel_bytes() / 16;
    for (int i = static_cast<int>(threadIdx.x); i < chunks; i += 32 * kWarps) {
      reinterpret_cast<uint4*>(arguments.target)[i] = {};
    }
  }
  // Neighbouring warps take neighbouring dims and heads, which is how v usually lies.
  const int heads = arguments.problem.kv_heads;
  for (std::int64_t slice = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
       slice < arguments.slices(); slice += std::int64_t{gridDim.x} * kWarps) {
    const std::int64_t vector = slice / arguments.panel_slices();
    transpose_slice(arguments, vector / heads, static_cast<int>(vector % heads),
                    static_cast<int>(slice % arguments.panel_slices()) * kSliceDims);
  }
}

}  // namespace

void transpose_values(const AttentionProblem& problem, const HeadTensor& v, int value_dim,
                      const ValuePanels& panels, std::byte* target, const cuda::Launch& launch) {
  constexpr std::int64_t kMaxBlocks = 1 << 20;
  const Arguments arguments{problem, v, value_dim, panels, target};
  const auto blocks = min(ceil_div<std::int64_t>(arguments.slices(), kWarps), kMaxBlocks);
  launch_kernel<transpose_values_kernel>(
      arguments, {static_cast<int>(blocks), 32 * kWarps, sizeof(Shared)}, launch, "attention");
}

}  // namespace fulmen::kernels::sm90::fp8
