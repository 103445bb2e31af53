// Brings integers from the int32 words of published checkpoints into the rows of
// kernels/integers.h.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/params/gemm.h"

namespace fulmen::kernels::cpu {

/// Which elements of a matrix share a word, from its lowest bits up.
enum class WordPacking : std::uint8_t {
  kAlongRow,    ///< Neighbours in a row.
  kAcrossRows,  ///< Those of one column in neighbouring rows.
  kAwq,         ///< The same, in the order 0, 2, 4, 6, 1, 3, 5, 7.
};

/// Stored integers have no sign. Those of 8 bits become int8, less 128.
struct RepackParams {
  Matrix words;  ///< int32 [word_rows, word_columns], with any strides.
  int word_rows = 0;
  int word_columns = 0;
  int bits = 4;
  WordPacking packing = WordPacking::kAlongRow;
  std::uint32_t addend = 0;  ///< For each word.

  /// The result has the rows `first_row`, `first_row + row_step` and so on of the integers.
  int first_row = 0;
  int row_step = 1;
  int rows = 0;
  /// It has `columns` of each: those that `sources` lists, or else all from `first_column` on.
  int first_column = 0;
  int columns = 0;
  std::span<const int> sources = {};

  int in_byte = 1;             ///< How many share a byte of the result.
  std::uint8_t* to = nullptr;  ///< Dense.
};

void repack(const RepackParams& params, int threads);

}  // namespace fulmen::kernels::cpu
