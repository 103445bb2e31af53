// With lse = log(exp(lse_a) + exp(lse_b)) and shares w_a = exp(lse_a - lse), w_b = 1 - w_a:
//
//   out    = w_a out_a + w_b out_b
//   dout_a = w_a dout
//   dlse_a = w_a dlse + w_a w_b dout.(out_a - out_b), and likewise for b.
//
// No shared memory. Merging in place is safe: a chunk is read and written by the same lane, and the
// LSE is written only after the whole team has read it.
#include <math_constants.h>

#include "kernels/cuda/attention/merge.h"
#include "kernels/cuda/device/copy_chunks.cuh"

namespace fulmen::kernels::cuda {
namespace {

using chunks::Bits;
using chunks::Place;
using chunks::Values;

/// One side's part in the merged result.
struct Share {
  bool present;  ///< False when the side saw no key. Its output may then hold anything.
  float weight;

  [[nodiscard]] __device__ float of(float value) const { return present ? weight * value : 0.0F; }
};

struct Blend {
  Share a, b;
  float lse;
};

__device__ __forceinline__ float& at(const RowTensor& tensor, const Place& place) {
  return tensor.at(place.batch, place.row, place.head);
}

__device__ __forceinline__ Blend blend_of(float lse_a, float lse_b) {
  const bool has_a = lse_a != -CUDART_INF_F;
  const bool has_b = lse_b != -CUDART_INF_F;
  if (!has_a && !has_b) return {{false, 0.0F}, {false, 0.0F}, -CUDART_INF_F};
  const float ratio = expf(-fabsf(lse_a - lse_b));
  const float larger = 1.0F / (1.0F + ratio);
  const float smaller = ratio * larger;
  const bool a_leads = lse_a >= lse_b;
  return {{has_a, a_leads ? larger : smaller},
          {has_b, a_leads ? smaller : larger},
          fmaxf(lse_a, lse_b) + log1pf(ratio)};
}

__device__ __forceinline__ Values share_of(const Values& values, const Share& share) {
  Values part;
#pragma unroll
  for (int i = 0; i < chunks::kSize; ++i) part.at[i] = share.of(values.at[i]);
  return part;
}

__device__ __forceinline__ float team_sum(float value, const Place& place) {
  for (int distance = place.team_size / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(place.team_mask, value, distance);
  }
  return value;
}

/// Calls `visit` for each of the lane's chunks of a vector: a warp's first chunks may not cover it.
template <typename Visit>
__device__ __forceinline__ void for_own_chunks(Place place, int head_dim, Visit visit) {
  do {
    visit(place);
    place.first += place.team_size * chunks::kSize;
    place.count = min(head_dim - place.first, int{chunks::kSize});
  } while (place.count > 0);
}

__global__ void __launch_bounds__(chunks::kThreads)
    merge_kernel(const __grid_constant__ MergeParams params) {
  chunks::for_each(params.shape, [&](const Place& place) {
    const float lse_a = at(params.a.lse, place);
    const float lse_b = at(params.b.lse, place);
    Blend blend;
    for_own_chunks(place, params.shape.head_dim, [&](const Place& chunk) {
      const Bits bits_a = chunks::load(params.a.out, chunk);
      const Bits bits_b = chunks::load(params.b.out, chunk);

      blend = blend_of(lse_a, lse_b);
      const Values a = chunks::to_float(bits_a, params.a.out.dtype);
      const Values b = chunks::to_float(bits_b, params.b.out.dtype);
      Values merged;
#pragma unroll
      for (int i = 0; i < chunks::kSize; ++i)
        merged.at[i] = blend.a.of(a.at[i]) + blend.b.of(b.at[i]);
      chunks::store(params.merged.out, chunk, merged);
    });

    __syncwarp(place.team_mask);
    if (place.first == 0) at(params.merged.lse, place) = blend.lse;
  });
}

__global__ void __launch_bounds__(chunks::kThreads)
    merge_backward_kernel(const __grid_constant__ MergeBackwardParams params) {
  chunks::for_each(params.shape, [&](const Place& place) {
    const float lse_a = at(params.a.lse, place);
    const float lse_b = at(params.b.lse, place);
    const float dlse = params.dmerged.lse.data != nullptr ? at(params.dmerged.lse, place) : 0.0F;
    Blend blend;
    float dot = 0.0F;
    for_own_chunks(place, params.shape.head_dim, [&](const Place& chunk) {
      const Bits bits_a = chunks::load(params.a.out, chunk);
      const Bits bits_b = chunks::load(params.b.out, chunk);
      const Bits bits_dout = chunks::load(params.dmerged.out, chunk);

      blend = blend_of(lse_a, lse_b);
      const Values a = chunks::to_float(bits_a, params.a.out.dtype);
      const Values b = chunks::to_float(bits_b, params.b.out.dtype);
      const Values dout = chunks::to_float(bits_dout, params.dmerged.out.dtype);
#pragma unroll
      for (int i = 0; i < chunks::kSize; ++i) dot += dout.at[i] * (a.at[i] - b.at[i]);
      chunks::store(params.da.out, chunk, share_of(dout, blend.a));
      chunks::store(params.db.out, chunk, share_of(dout, blend.b));
    });

    dot = team_sum(dot, place);
    if (place.first == 0) {
      at(params.da.lse, place) = blend.a.of(dlse + blend.b.of(dot));
      at(params.db.lse, place) = blend.b.of(dlse - blend.a.of(dot));
    }
  });
}

}  // namespace

void merge(const MergeParams& params, const Launch& launch) {
  chunks::launch_over(merge_kernel, params, params.shape, launch, "launching the merge kernel");
}

void merge_backward(const MergeBackwardParams& params, const Launch& launch) {
  chunks::launch_over(merge_backward_kernel, params, params.shape, launch,
                      "launching the merge's backward kernel");
}

}  // namespace fulmen::kernels::cuda
