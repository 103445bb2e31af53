// Appends tokens to a paged cache: rotate in fp32, divide by the scale, round once.
//
// A thread takes two chunks of one head of q, k or v, chosen so that it has both elements of every
// pair that it rotates. That also makes it safe to rotate q in place.
#include "kernels/cuda/paged/append.h"

#include <bit>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/rms.cuh"
#include "kernels/pages.h"

namespace fulmen::kernels::cuda {
namespace {

using chunks::Bits;
using chunks::kSize;
using chunks::Place;
using chunks::Values;

FULMEN_HOST_DEVICE int rotating_threads(const Rotary& rotary) {
  return ceil_div(rotary.pairs, int{kSize});
}

struct Append : AppendParams {
  int value_dim;
  HeadNorms norms;
  bool lets_next_start = false;
};

/// A head of v is cut up as if it were rotated too.
FULMEN_HOST_DEVICE int threads_of_head(const Append& params) {
  const int widest = max(params.shape.head_dim, params.value_dim);
  return rotating_threads(params.rotary) + ceil_div(widest - 2 * params.rotary.pairs, 2 * kSize);
}

FULMEN_HOST_DEVICE std::int64_t threads_of_token(const Append& params) {
  return std::int64_t{threads_of_head(params)} * (params.q_heads + 2 * params.shape.heads);
}

/// The dims of one of a thread's two chunks.
FULMEN_DEVICE Range dims_of(const AppendParams& params, int head_dim, int thread, int chunk) {
  const int pairs = params.rotary.pairs;
  const auto up_to = [&](int first, int end) {
    return Range{first, min(first + kSize, min(end, head_dim))};
  };
  if (const int plain = thread - rotating_threads(params.rotary); plain >= 0) {
    return up_to(2 * pairs + (2 * plain + chunk) * kSize, head_dim);
  }
  if (params.rotary.interleaved) return up_to((2 * thread + chunk) * kSize, 2 * pairs);
  return up_to(chunk * pairs + thread * kSize, (chunk + 1) * pairs);
}

template <bool kWhole>
FULMEN_DEVICE Bits fetch(const HeadTensor& tensor, int batch, int row, int head, Range dims) {
  return chunks::load<kWhole>(tensor, {batch, row, head, dims.begin, dims.size(), 1, 0});
}

template <bool kWhole>
FULMEN_DEVICE void write(const HeadTensor& tensor, int batch, int row, int head, Range dims,
                         const Values& values) {
  const Place place{batch, row, head, dims.begin, dims.size(), 1, 0};
  if (tensor.dtype != DType::kFloat8E4M3) return chunks::store<kWhole>(tensor, place, values);
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    words[i / 4] |= pack_fp8_pair(values.at[i], values.at[i + 1]) << i % 4 * 8;
  }
  auto* start = chunks::start_of<std::uint8_t>(tensor, place);
  const bool is_dense = place.count == kSize && tensor.dim_stride == 1 &&
                        reinterpret_cast<std::uintptr_t>(start) % sizeof(uint2) == 0;
  if (kWhole ? place.count > 0 : is_dense) {
    *reinterpret_cast<uint2*>(start) = {words[0], words[1]};
  } else if (!kWhole) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < place.count) start[i * tensor.dim_stride] = words[i / 4] >> i % 4 * 8;
    }
  }
}

FULMEN_DEVICE void rotate(const Rotary& rotary, const Bits (&angles)[2], Values (&x)[2]) {
  const Values cos = chunks::to_float(angles[0], rotary.cos.dtype);
  const Values sin = chunks::to_float(angles[1], rotary.sin.dtype);
  const auto turn = [&](int pair, float& first, float& second) {
    const float a = first;
    first = a * cos.at[pair] - second * sin.at[pair];
    second = second * cos.at[pair] + a * sin.at[pair];
  };
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (rotary.interleaved) {
      turn(i, x[i / 4].at[i % 4 * 2], x[i / 4].at[i % 4 * 2 + 1]);
    } else {
      turn(i, x[0].at[i], x[1].at[i]);
    }
  }
}

/// A head's threads are a team within a warp.
FULMEN_DEVICE void normalize(const Append& params, const Bits (&weights)[2], Values (&x)[2]) {
  const int team = threads_of_head(params);
  const unsigned lanes = kWholeWarp >> (32 - team) << (lane_index() & -team);
  const float factor =
      rms_factor(team_sum(add_squares(x[0], 0) + add_squares(x[1], 0), team, lanes),
                 params.shape.head_dim, params.norms.epsilon);
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    const Values scale = chunks::to_float(weights[chunk], params.norms.weights.dtype);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      x[chunk].at[i] = rounded_to(params.k.dtype, x[chunk].at[i] * factor * scale.at[i]);
  }
}

/// For a decode step, asks L2 for what a token's position leads to. The length may still be
/// changing, so it is read past L1, and serves for nothing else.
FULMEN_DEVICE void prefetch_place(const Append& params, int sequence, int thread) {
  const PageTable& table = params.cache.table;
  if (params.cu_seqlens.data != nullptr || params.shape.rows > 1 || table.capacity == 0) return;
  const int length = __ldcg(table.lengths.data + sequence * table.lengths.stride);
  const int position = clamped(length, 1, table.capacity) - 1;
  prefetch_at(table.entries + sequence * table.sequence_stride +
              position / table.page_size * table.entry_stride);
  const Rotary& rotary = params.rotary;
  if (thread >= rotating_threads(rotary)) return;
  const auto prefetch_row = [&](const HeadTensor& angles) {
    const std::int64_t own =
        angles.offset(0, rotary_row(rotary, position), 0) + thread * kSize * angles.dim_stride;
    prefetch_at(static_cast<const char*>(angles.data) + own * size_of(angles.dtype));
  };
  prefetch_row(rotary.cos);
  prefetch_row(rotary.sin);
}

/// Waits for the kernel before once it has worked out what it can. `head` counts through those of
/// q, k and v. Loads that don't depend on each other all come before the first is used.
template <bool kWhole>
FULMEN_DEVICE void append_part(const Append& params, int batch, int row, int head, int thread) {
  if (head == 0) prefetch_place(params, batch, thread);
  const int normed_head = kWhole && head < params.norms.heads ? head : -1;
  const bool is_q = head < params.q_heads;
  const bool is_v = head >= params.q_heads + params.shape.heads;
  if (!is_q) head -= params.q_heads + (is_v ? params.shape.heads : 0);
  const int head_dim = is_v ? params.value_dim : params.shape.head_dim;
  const Range dims[] = {dims_of(params, head_dim, thread, 0), dims_of(params, head_dim, thread, 1)};
  const HeadTensor& source = is_q ? params.q : is_v ? params.v : params.k;
  const HeadTensor& target = is_q ? params.q_out : is_v ? params.cache.v : params.cache.k;
  const Rotary& rotary = params.rotary;
  const Range pairs{thread * kSize, is_v ? 0 : min((thread + 1) * kSize, rotary.pairs)};
  Bits weights[2] = {};
#pragma unroll
  for (int chunk = 0; chunk < 2 && normed_head >= 0; ++chunk)
    weights[chunk] = fetch<true>(params.norms.weights, 0, normed_head, 0, dims[chunk]);

  pdl_wait();
  const Bits bits[] = {fetch<kWhole>(source, batch, row, head, dims[0]),
                       fetch<kWhole>(source, batch, row, head, dims[1])};
  const float scale = is_q ? 1.0F : (is_v ? params.cache.v_scale : params.cache.k_scale)[head];
  const NewToken token = new_token_at(params, batch, row);
  const int angles_row = rotary_row(rotary, token.position);
  const Bits angles[] = {fetch<kWhole>(rotary.cos, 0, angles_row, 0, pairs),
                         fetch<kWhole>(rotary.sin, 0, angles_row, 0, pairs)};
  const Slot slot =
      is_q ? Slot{batch, row} : slot_to_write(params.cache.table, token.sequence, token.position);
  if (!slot.exists()) return;

  Values x[] = {chunks::to_float(bits[0], source.dtype), chunks::to_float(bits[1], source.dtype)};
  if (normed_head >= 0) normalize(params, weights, x);
  if (token.position < 0) {
    x[0] = x[1] = {};
  } else if (!pairs.empty()) {
    rotate(rotary, angles, x);
  }
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    if (scale != 1.0F) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) x[chunk].at[i] /= scale;
    }
    write<kWhole>(target, slot.page, slot.row, head, dims[chunk], x[chunk]);
  }
}

template <bool kWhole>
__global__ void __launch_bounds__(chunks::kThreads)
    append_kernel(const __grid_constant__ Append params) {
  if (params.lets_next_start) pdl_trigger();
  const std::int64_t each = threads_of_token(params);
  const std::int64_t all = each * params.shape.batch * params.shape.rows;
  for (std::int64_t i = std::int64_t{blockIdx.x} * chunks::kThreads + threadIdx.x; i < all;
       i += std::int64_t{gridDim.x} * chunks::kThreads) {
    const std::int64_t token = i / each;
    const std::int64_t rest = i % each;
    append_part<kWhole>(params, static_cast<int>(token / params.shape.rows),
                        static_cast<int>(token % params.shape.rows),
                        static_cast<int>(rest / threads_of_head(params)),
                        static_cast<int>(rest % threads_of_head(params)));
  }
}

/// Whether every chunk that a thread moves is whole or empty.
bool moves_whole_chunks(const Append& params) {
  const auto whole = [](const HeadTensor& tensor, HeadShape shape, int heads, int dims) {
    shape.heads = heads;
    shape.head_dim = dims;
    return heads == 0 || dims == 0 || (dims % kSize == 0 && has_whole_chunks(tensor, shape));
  };
  const HeadShape& shape = params.shape;
  const HeadShape pool{params.cache.table.pages, params.cache.table.page_size};
  const HeadShape angles{1, params.rotary.positions};
  return whole(params.q, shape, params.q_heads, shape.head_dim) &&
         whole(params.q_out, shape, params.q_heads, shape.head_dim) &&
         whole(params.k, shape, shape.heads, shape.head_dim) &&
         whole(params.v, shape, shape.heads, params.value_dim) &&
         whole(params.cache.k, pool, shape.heads, shape.head_dim) &&
         whole(params.cache.v, pool, shape.heads, params.value_dim) &&
         whole(params.rotary.cos, angles, 1, params.rotary.pairs) &&
         whole(params.rotary.sin, angles, 1, params.rotary.pairs);
}

}  // namespace

bool append_takes(const AppendParams& arguments, int value_dim, const HeadNorms& norms) {
  const Append params{arguments, value_dim, norms};
  const int dim = params.shape.head_dim;
  const auto team = static_cast<unsigned>(threads_of_head(params));
  return params.q_heads > 0 && value_dim == dim && std::has_single_bit(team) && team <= 32 &&
         moves_whole_chunks(params) && has_whole_chunks(norms.weights, {1, norms.heads, 1, dim});
}

void append_kv(const AppendParams& arguments, int value_dim, const Launch& launch,
               const HeadNorms& norms) {
  // A multiprocessor divides its memory between L1 and shared memory only when it is empty. After a
  // product, L1 is too small for the loads that the decode kernel keeps in flight, and with many
  // sequences that costs more than its early start gains.
  constexpr int kManySequences = 32;
  const bool many_decode = arguments.shape.rows == 1 && arguments.shape.batch >= kManySequences;
  const Append params{arguments, value_dim, norms, !many_decode};
  const std::int64_t threads = threads_of_token(params) * params.shape.batch * params.shape.rows;
  const auto run = moves_whole_chunks(params) ? launch_kernel<append_kernel<true>, Append>
                                              : launch_kernel<append_kernel<false>, Append>;
  run(params, {chunks::blocks_for(threads), chunks::kThreads}, launch, "append_kv");
}

}  // namespace fulmen::kernels::cuda
