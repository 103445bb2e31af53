// What the chunked kernels share: blocks as factors of products, and copies into shared memory.
#pragma once

#include "kernels/cuda/device/sm80/shared_tile.cuh"
#include "kernels/cuda/linear_attention/chunked/chunked.h"

namespace fulmen::kernels::cuda::chunked {

using sm80::columns_of;
using sm80::rows_of;

/// Before Ampere the kernels are empty, and the host takes the recurrent ones.
inline constexpr bool kCompiled = FULMEN_ARCHITECTURE >= 80;

template <typename T>
using KeyTile = sm80::SharedTile<T, kChunkRows, kKeyDim>;

/// Turns a left factor into the right factor that is its transpose, and back.
FULMEN_DEVICE Fragment flipped(const Fragment& fragment) {
  return {{fragment.words[0], fragment.words[2], fragment.words[1], fragment.words[3]}};
}

/// A block in shared memory as a factor. Its transpose on the other side is `flipped`.
FULMEN_DEVICE Fragment as_left(const Block& block) {
  return load_matrices<false>(shared_address(&block) + 16 * lane_index());
}
FULMEN_DEVICE Fragment as_right(const Block& block) {
  return load_matrices<true>(shared_address(&block) + 16 * lane_index());
}

/// Eight of an accumulator's values, as a left factor.
template <typename T>
FULMEN_DEVICE Fragment rounded(const float* values) {
  return {{pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
           pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])}};
}

FULMEN_DEVICE void store(Block& block, const Fragment& left) {
#pragma unroll
  for (int i = 0; i < 4; ++i) block.words[32 * i + lane_index()] = left.words[i];
}

/// The value of a vector over the tokens for the column of an accumulator's register.
FULMEN_DEVICE float of_column(const float* vector, int i) {
  const float2 pair =
      *reinterpret_cast<const float2*>(vector + fragment_column(lane_index(), i & ~1));
  return i % 2 == 0 ? pair.x : pair.y;
}

/// Starts copying one head of a chunk, from `first_dim` on. Zeros lie past the rows and `dims`.
template <int kThreads, typename Tile>
FULMEN_DEVICE void copy_rows(Tile& tile, const HeadTensor& tensor, const Span& chunk, int head,
                             int dims, int first_dim = 0) {
  constexpr int kStep = kThreads / Tile::kChunks;
  const int row = static_cast<int>(threadIdx.x % kThreads) / Tile::kChunks;
  const int part = static_cast<int>(threadIdx.x) % Tile::kChunks;
  const int dim = first_dim + part * Tile::kChunkColumns;
  const int rows = dim < dims ? chunk.rows.size() : 0;
  const std::uint32_t target = tile.address() + Tile::offset(row, part);
  const auto* source =
      tensor.at<typename Tile::Element>(chunk.batch, chunk.rows.begin + row, head) + dim;
#pragma unroll
  for (int down = 0; down < kChunkRows; down += kStep, source += kStep * tensor.row_stride) {
    copy_chunk(target + down * Tile::kPitch, source, row + down < rows);
  }
}

/// Starts copying an object, or an array of them, from the workspace.
template <int kThreads, typename Object>
FULMEN_DEVICE void copy_object(Object& to, const void* from) {
  constexpr int kBytes = sizeof(Object);
#pragma unroll
  for (int first = 0; first < kBytes; first += 16 * kThreads) {
    const int byte = first + 16 * static_cast<int>(threadIdx.x % kThreads);
    if (first + 16 * kThreads <= kBytes || byte < kBytes) {
      copy_chunk(shared_address(&to) + byte, static_cast<const char*>(from) + byte, true);
    }
  }
}

/// The chunk and the key head of a block, in a grid of one for each. No rows if there is no work.
struct ChunkJob {
  FULMEN_DEVICE ChunkJob(const DeltaProblem& problem, const Work& work)
      : key_head(static_cast<int>(blockIdx.x) % problem.key_heads) {
    const int number = static_cast<int>(blockIdx.x) / problem.key_heads;
    const ChunkPlace place = find_chunk(problem.sequences, number);
    const Span sequence = problem.sequences.at(place.sequence);
    if (place.index >= 0 && sequence.rows.size() >= work.shortest) {
      chunk = chunk_of(sequence, place.index);
    }
    first_head = key_head * problem.group();
    first_record = std::int64_t{number} * problem.heads + first_head;
  }

  int key_head;
  int first_head;
  std::int64_t first_record;  ///< That head's index in the workspace's arrays.
  Span chunk;
};

}  // namespace fulmen::kernels::cuda::chunked
