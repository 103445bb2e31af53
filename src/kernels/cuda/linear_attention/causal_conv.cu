// A thread takes a few channels through one chunk of a sequence, with the last rows in registers.
//
// Only the first chunk reads the initial state, and it also writes the final one. So a state is
// replaced by the thread that has read it.

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/linear_attention/alignment.h"
#include "kernels/cuda/linear_attention/chunks.h"
#include "kernels/cuda/linear_attention/linear_attention.h"
#include "kernels/cuda/linear_attention/tokens.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPast = kMaxConvWidth - 1;
constexpr int kRowsInFlight = 8;

template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Run {
  T at[kCount];
};

/// The slots may still be changing, so they are read past L1, and serve for nothing else.
FULMEN_DEVICE int guess_slot(const StatePool& pool, int sequence) {
  const IndexList& slots = pool.slots;
  if (pool.size == 0) return -1;
  const int slot = slots.data != nullptr ? __ldcg(slots.data + sequence * slots.stride) : sequence;
  return slot < pool.size ? slot : -1;
}

FULMEN_DEVICE void prefetch_element(const HeadTensor& tensor, int batch, int row, int head,
                                    int dim) {
  prefetch_at(static_cast<const char*>(tensor.data) +
              (tensor.offset(batch, row, head) + dim * tensor.dim_stride) * size_of(tensor.dtype));
}

template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads)
    causal_conv_kernel(const __grid_constant__ CausalConvParams params) {
  using Row = Run<T, kCount>;
  const Sequences& sequences = params.sequences;
  const int parts = ceil_div(params.channels, kThreads * kCount);
  const int job = static_cast<int>(blockIdx.x) / parts;
  const int channel = (static_cast<int>(blockIdx.x) % parts * kThreads + threadIdx.x) * kCount;
  const auto at = [&](const HeadTensor& tensor, int batch, int row) -> Row& {
    return *reinterpret_cast<Row*>(tensor.at<T>(batch, row, 0) + channel * tensor.dim_stride);
  };
  pdl_trigger();
  // A decode step's taps and state were last used a whole step ago.
  if (channel < params.channels) {
    const bool decodes = !sequences.packed() && sequences.rows <= kChunkRows;
    const int slot = decodes ? guess_slot(params.initial, job) : -1;
#pragma unroll 1
    for (int j = 0; j < params.width; ++j) {
      prefetch_element(params.weight, 0, j, 0, channel);
      if (j > 0 && slot >= 0) prefetch_element(params.initial.tensor, slot, j - 1, 0, channel);
    }
  }
  pdl_wait();

  if (const int spare = job - chunk_count(sequences); spare >= 0) {
    const Range rows = sequences.at(sequences.count + spare).rows;
    for (int row = rows.begin; row < rows.end && channel < params.channels; ++row) {
      at(params.out, 0, row) = Row{};
    }
    return;
  }
  const ChunkPlace place = find_chunk(sequences, job);
  const Span span = sequences.at(place.sequence);
  const Range rows = chunk_of(span, place.index).rows;
  if (channel >= params.channels || (place.index != 0 && (place.index < 0 || rows.empty()))) return;

  // A narrower convolution leaves out the oldest taps.
  const int unused = kMaxConvWidth - params.width;
  const int initial = params.initial.slot_of(place.sequence);
  const int final = place.index == 0 ? params.final.slot_of(place.sequence) : -1;
  const auto load_before = [&](int end, Row(&to)[kPast]) {
#pragma unroll
    for (int j = 0; j < kPast; ++j) {
      const int row = end - kPast + j;
      to[j] = Row{};
      if (j < unused) continue;
      if (row >= span.rows.begin) {
        to[j] = at(params.x, span.batch, row);
      } else if (initial >= 0) {
        to[j] = at(params.initial.tensor, initial, row - span.rows.begin + params.width - 1);
      }
    }
  };
  Row window[kPast];
  Row last[kPast];
  load_before(rows.begin, window);
  if (final >= 0) load_before(span.rows.end, last);

  float taps[kMaxConvWidth][kCount] = {};
  with_float_type(params.weight.dtype, [&]<typename Weight>() {
#pragma unroll
    for (int j = 0; j < kMaxConvWidth; ++j) {
      const Weight* weights = params.weight.at<Weight>(0, max(j - unused, 0), 0);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        taps[j][c] = static_cast<float>(weights[(channel + c) * params.weight.dim_stride]);
      }
    }
  });
#pragma unroll 1
  for (int first = rows.begin; first < rows.end; first += kRowsInFlight) {
    Row ahead[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i < rows.end) ahead[i] = at(params.x, span.batch, first + i);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i >= rows.end) break;
      Row out;
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < kMaxConvWidth; ++j) {
          const T x = j < kPast ? window[j].at[c] : ahead[i].at[c];
          if (j >= unused) sum = fmaf(taps[j][c], static_cast<float>(x), sum);
        }
        out.at[c] = static_cast<T>(sum * fast_reciprocal(1 + fast_exp2(-kLog2E * sum)));
      }
      at(params.out, span.batch, first + i) = out;
#pragma unroll
      for (int j = 0; j < kPast; ++j) window[j] = j + 1 < kPast ? window[j + 1] : ahead[i];
    }
  }
#pragma unroll
  for (int j = 0; j < kPast; ++j) {
    if (final >= 0 && j >= unused) at(params.final.tensor, final, j - unused) = last[j];
  }
}

template <typename T, int kCount>
void launch_conv(const CausalConvParams& params, const Launch& launch) {
  const Sequences& sequences = params.sequences;
  const int jobs = chunk_count(sequences) + sequences.spans() - sequences.count;
  launch_kernel<causal_conv_kernel<T, kCount>>(
      params, {jobs * ceil_div(params.channels, kThreads * kCount), kThreads}, launch,
      "launching the causal convolution");
}

}  // namespace

void causal_conv_silu(const CausalConvParams& params, const Launch& launch) {
  constexpr int kRun = 4;
  bool in_runs = true;
  for (const HeadTensor& tensor :
       {params.x, params.out, params.initial.tensor, params.final.tensor}) {
    in_runs = in_runs && lies_in_runs(tensor, params.channels, kRun);
  }
  if (params.x.dtype == DType::kFloat32) return launch_conv<float, 1>(params, launch);
  if (params.x.dtype == DType::kFloat16) {
    return (in_runs ? launch_conv<__half, kRun> : launch_conv<__half, 1>)(params, launch);
  }
  (in_runs ? launch_conv<__nv_bfloat16, kRun> : launch_conv<__nv_bfloat16, 1>)(params, launch);
}

}  // namespace fulmen::kernels::cuda
