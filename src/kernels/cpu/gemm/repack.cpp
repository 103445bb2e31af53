#include "kernels/cpu/gemm/repack.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// Transposed words of so many rows fill a cache line.
constexpr int kRowsPerTask = 16;

std::vector<std::uint32_t> dense_words(const RepackParams& params, int threads) {
  const std::int64_t width = params.word_columns;
  std::vector<std::uint32_t> dense(params.word_rows * width);
  parallel_for(ceil_div(params.word_rows, kRowsPerTask), threads, [&](std::int64_t task) {
    const Matrix words = params.words;
    const std::uint32_t addend = params.addend;
    const int first = static_cast<int>(task) * kRowsPerTask;
    const int end = min(first + kRowsPerTask, params.word_rows);
    for (int column = 0; column < width; ++column) {
      for (int row = first; row < end; ++row) {
        dense[row * width + column] =
            static_cast<const std::uint32_t*>(words.data)[words.offset(0, row, column)] + addend;
      }
    }
  });
  return dense;
}

/// A whole row, with a byte for each integer.
void unpack(const RepackParams& params, const std::uint32_t* words, int row, std::uint8_t* to) {
  const int fields = 32 / params.bits;
  const std::int64_t width = params.word_columns;
  if (params.packing != WordPacking::kAlongRow) {
    const int field =
        params.packing == WordPacking::kAwq ? row % 2 * 4 + row % 8 / 2 : row % fields;
    const int shift = field * params.bits;
    const unsigned mask = (1U << params.bits) - 1;
    const std::uint32_t* from = words + row / fields * width;
    for (std::int64_t i = 0; i < width; ++i) to[i] = from[i] >> shift & mask;
    return;
  }
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(words + row * width);
  if (params.bits == 8) {
    std::memcpy(to, bytes, 4 * width);
    return;
  }
  for (std::int64_t i = 0; i < 4 * width; ++i) {
    to[2 * i] = bytes[i] & 15;
    to[2 * i + 1] = bytes[i] >> 4;
  }
}

void pack(const RepackParams& params, const std::uint8_t* from, std::uint8_t* to) {
  const std::int64_t bytes = params.columns / params.in_byte;
  const std::uint8_t sign = params.bits == 8 ? 0x80 : 0;
  if (params.in_byte == 1) {
    for (std::int64_t i = 0; i < bytes; ++i) to[i] = from[i] ^ sign;
  } else {
    for (std::int64_t i = 0; i < bytes; ++i) to[i] = from[2 * i] | from[2 * i + 1] << 4;
  }
}

}  // namespace

void repack(const RepackParams& params, int threads) {
  threads = useful_threads(kCostPerElement * params.word_rows * params.word_columns, threads);
  const std::vector<std::uint32_t> words = dense_words(params, threads);
  parallel_for(ceil_div(params.rows, kRowsPerTask), threads, [&](std::int64_t task) {
    std::vector<std::uint8_t> whole(std::size_t{8} * params.word_columns);
    std::vector<std::uint8_t> chosen(params.sources.size());
    const int first = static_cast<int>(task) * kRowsPerTask;
    for (int row = first; row < min(first + kRowsPerTask, params.rows); ++row) {
      unpack(params, words.data(), params.first_row + row * params.row_step, whole.data());
      std::ranges::transform(params.sources, chosen.begin(),
                             [from = whole.data()](int source) { return from[source]; });
      pack(params, chosen.empty() ? &whole[params.first_column] : chosen.data(),
           params.to + std::int64_t{row} * (params.columns / params.in_byte));
    }
  });
}

}  // namespace fulmen::kernels::cpu
