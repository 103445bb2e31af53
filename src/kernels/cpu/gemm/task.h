// One task of a GEMM. It owns a block of the result: it walks K a block at a time, adds
// each block's product to fp32 sums, and then runs the epilogue on them. Blocks are always added in
// rising order, so the bits don't depend on the threads.
//
// int8 products are fp32 too. Each block of K is short enough to be exact, and is added as int32.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kernels/cpu/gemm/bf16_pairs.h"
#include "kernels/cpu/gemm/plan.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cpu {

inline void fill_with_zeros(Tile tile, int rows) {
  std::fill_n(tile.data, rows * tile.stride, 0.0F);
}

inline int halves_of(const GemmParams& params) { return params.is_gated() ? 2 : 1; }

/// The GEMMs of all blocks of K, for a plan that splits the depth.
class BlockProducts {
 public:
  BlockProducts(const GemmParams& params, int blocks)
      : rows_(params.m),
        halves_(halves_of(params)),
        stride_(round_up(params.out_columns(), kMaxLanes)) {
    std::size_t size = sizeof(float) * blocks * halves_ * rows_ * stride_ + kCacheLine;
    memory_ = std::make_unique_for_overwrite<std::byte[]>(size);
    void* start = memory_.get();
    data_ = static_cast<float*>(std::align(kCacheLine, 0, start, size));
  }

  /// [m, out_columns]
  [[nodiscard]] Tile at(std::int64_t block, int half) const {
    return {data_ + (block * halves_ + half) * rows_ * stride_, stride_};
  }

 private:
  int rows_;
  int halves_;
  std::int64_t stride_;
  std::unique_ptr<std::byte[]> memory_;
  float* data_;
};

class GemmTask {
 public:
  GemmTask(const Isa& isa, const GemmParams& params, const GemmPlan& plan, int batch, Range rows,
           Range columns)
      : isa_(isa),
        params_(params),
        plan_(plan),
        batch_(batch),
        rows_(rows),
        columns_(columns),
        halves_(halves_of(params)),
        exact_(params.out.dtype == DType::kInt32),
        scales_blocks_(params.has_k_scales()) {
    const int depth = words_of(min(plan.depth, params.k));
    const int room = round_up(rows.size(), in_pairs() ? kMaxLanes : 4);
    a_ = scratch_.tile(room, depth);
    strip_ = scratch_.tile(isa.lanes, max(rows.size(), min(depth, kPackedDepth)));
    for (int half = 0; half < halves_; ++half) {
      sums_[half] = scratch_.tile(room, columns.size());
      fill_with_zeros(sums_[half], rows.size());
    }
    vectors_ = scratch_.tile(kVectorCount, columns.size());
    fill_with_zeros(vectors_, kVectorCount);
    if (plan.way == GemmWay::kPacked || in_pairs())
      panel_ = scratch_.tile(round_up(depth, 4), kPanelColumns);
    if (params.is_packed() || in_pairs())
      unpacked_ = scratch_.tile(isa.lanes + kUnpackedRows, kDotTerms);
    if (streams_integers()) arranged_ = scratch_.tile(rows.size(), arranged_size(depth));
    if (keeps_blocks_apart()) block_ = scratch_.tile(rows.size(), columns.size());
    if (exact_) {
      const std::int64_t count = std::int64_t{rows.size()} * columns.size();
      totals_ = scratch_.array<std::uint32_t>(count);
      std::fill_n(totals_, count, 0);
    }
  }

  /// Writes the product of one block of K, for a later task to add.
  void multiply_block(int block, const BlockProducts& products) {
    load_a(k_range_of(block));
    for (int half = 0; half < halves_; ++half) {
      set_to_product(half, block, products.at(block, half).from(rows_.begin, columns_.begin));
    }
  }

  /// Multiplies the blocks of K itself, unless `products` has them.
  void run(const BlockProducts* products) {
    for (int block = 0; block < ceil_div(params_.k, plan_.depth); ++block) {
      if (products == nullptr) load_a(k_range_of(block));
      for (int half = 0; half < halves_; ++half) {
        if (products != nullptr) {
          add_block(half, block, products->at(block, half).from(rows_.begin, columns_.begin));
        } else if (keeps_blocks_apart()) {
          set_to_product(half, block, block_);
          add_block(half, block, block_);
        } else {
          add_product(b_rows(half), k_range_of(block), sums_[half]);
        }
      }
    }
    if (exact_) {
      write_integers();
    } else {
      for (int half = 0; half < halves_; ++half) scale_and_add_bias(half);
      for (int i = 0; i < rows_.size(); ++i) finish_row(i);
    }
  }

 private:
  /// The rows of `vectors_`.
  enum Vector : std::uint8_t { kColumnScales, kBias, kAddend, kVectorCount };
  /// Of a 4-bit weight, kStreamedDots converts so many at a time, which stay in the L1 cache.
  static constexpr int kUnpackedRows = 4;

  [[nodiscard]] bool in_pairs() const { return plan_.way == GemmWay::kPackedPairs; }
  [[nodiscard]] bool streams_integers() const {
    return plan_.way == GemmWay::kStreamedDots && params_.has_integer_groups();
  }
  /// What so much of K takes in `a_` and `panel_`.
  [[nodiscard]] int words_of(int k) const { return in_pairs() ? pair_words(k) : k; }

  /// kStreamedSums goes on from what its tile holds, and must start from 0 as kPacked does.
  [[nodiscard]] bool keeps_blocks_apart() const {
    return exact_ || scales_blocks_ || plan_.way == GemmWay::kStreamedSums;
  }

  [[nodiscard]] Range k_range_of(int block) const {
    return {block * plan_.depth, min((block + 1) * plan_.depth, params_.k)};
  }

  /// The rows of b behind this task's columns. A gated GEMM has two halves.
  [[nodiscard]] Range b_rows(int half) const {
    const int offset = half * params_.out_columns();
    return {columns_.begin + offset, columns_.end + offset};
  }

  /// Converts a block of an operand, whose rows get zeros up to a whole vector.
  void load(const Matrix& matrix, Range rows, Range columns, Tile to) {
    if (!lies_in_columns(matrix)) {
      isa_.load_rows(rows_at(matrix, batch_, rows, columns), to);
      return;
    }
    for (int first = columns.begin; first < columns.end; first += isa_.lanes) {
      ElementRows strip = rows_at(transposed(matrix), batch_, {first, columns.end}, rows);
      strip.count = min(strip.count, isa_.lanes);
      fill_with_zeros(strip_.from(strip.count), isa_.lanes - strip.count);
      isa_.load_rows(strip, strip_);
      isa_.transpose(strip_, rows.size(), to.from(0, first - columns.begin));
    }
  }

  void load_a(Range ks) {
    if (params_.sources.data == nullptr && !in_pairs() && !streams_integers()) {
      return load(params_.a, rows_, ks, a_);
    }
    for (int i = 0; i < rows_.size(); ++i) {
      const Elements row = elements_at(params_.a, batch_, params_.source_of(rows_.begin + i), ks);
      in_pairs() ? pack_pairs(row, a_.row(i)) : isa_.load(row, a_.row(i));
      if (!streams_integers()) continue;
      isa_.arrange_for_integers(a_.row(i), ks.size(), params_.format.packing, arranged_.row(i));
    }
  }

  [[nodiscard]] Fp4Rows fp4_rows(Range b_rows, Range ks) const {
    const int block = params_.format.group;
    return {static_cast<const std::uint8_t*>(params_.b.data) +
                params_.b.offset(0, b_rows.begin, ks.begin / 2),
            params_.b.row_stride,
            rows_at(params_.block_scales, 0, b_rows, {ks.begin / block, ks.end / block})};
  }

  [[nodiscard]] IntegerRows integer_rows(Range b_rows, Range ks) const {
    const Matrix& groups = params_.block_scales;
    const int packing = params_.format.packing;
    return {
        .values = static_cast<const std::uint8_t*>(params_.b.data) +
                  params_.b.offset(0, b_rows.begin, ks.begin / packing),
        .step = params_.b.row_stride,
        .count = b_rows.size(),
        .size = ks.size(),
        .packing = packing,
        .groups = static_cast<const std::int32_t*>(groups.data) + groups.offset(0, b_rows.begin, 0),
        .group_step = groups.row_stride,
        .group_stride = groups.column_stride,
        .shift = integers::group_shift(params_.format.group),
        .first = ks.begin};
  }

  void load_panel(Range b_rows, Range ks) {
    if (!params_.has_blocks() && !in_pairs())
      return load(transposed(params_.b), ks, b_rows, panel_);
    if (in_pairs() && lies_in_columns(params_.b)) {
      return interleave_pairs(rows_at(transposed(params_.b), batch_, ks, b_rows), panel_);
    }
    for (int first = b_rows.begin; first < b_rows.end; first += isa_.lanes) {
      const Range strip{first, min(first + isa_.lanes, b_rows.end)};
      if (params_.has_integer_groups()) {
        isa_.load_integers(integer_rows(strip, ks), panel_.from(0, first - b_rows.begin));
        continue;
      }
      if (in_pairs()) {
        for (int i = 0; i < strip.size(); ++i) {
          pack_pairs(elements_at(params_.b, batch_, first + i, ks), unpacked_.row(i));
        }
      } else {
        isa_.load_fp4(fp4_rows(strip, ks), unpacked_);
      }
      fill_with_zeros(unpacked_.from(strip.size()), isa_.lanes - strip.size());
      isa_.transpose(unpacked_, words_of(ks.size()), panel_.from(0, first - b_rows.begin));
    }
  }

  void add_fp4_dots(Range b_rows, Range ks, Tile to) {
    if (rows_.size() <= kMostFp4DotRows) {
      return isa_.dot_fp4(a_, rows_.size(), fp4_rows(b_rows, ks), to);
    }
    for (int row = b_rows.begin; row < b_rows.end; row += kUnpackedRows) {
      const int count = min(kUnpackedRows, b_rows.end - row);
      for (int first = ks.begin; first < ks.end; first += kDotTerms) {
        const Range piece{first, min(first + kDotTerms, ks.end)};
        isa_.load_fp4(fp4_rows({row, row + count}, piece), unpacked_);
        isa_.dot_streamed({a_.from(0, first - ks.begin),
                           {{unpacked_.data, 1, piece.size()}, unpacked_.stride, count, count},
                           {to.data + (row - b_rows.begin), to.stride},
                           rows_.size()});
      }
    }
  }

  void set_to_product(int half, int block, Tile to) {
    const int padded = round_up(columns_.size(), kMaxLanes);
    for (int i = 0; i < rows_.size(); ++i) std::fill_n(to.row(i), padded, 0.0F);
    add_product(b_rows(half), k_range_of(block), to);
  }

  /// With `scales_blocks_`, the blocks of K are those of the scales.
  void add_block(int half, int block, Tile product) {
    const float* scales = scales_blocks_ ? column_scales(half, block) : nullptr;
    for (int i = 0; i < rows_.size(); ++i) {
      if (exact_) {
        add_integers(i, product.row(i));
      } else {
        float* sums = sums_[half].row(i);
        const float factor = scales_blocks_ ? row_scale(i, block) : 1;
        isa_.multiply_add(factor, product.row(i), scales, sums, columns_.size(), sums);
      }
    }
  }

  void add_product(Range b_rows, Range ks, Tile to) {
    const int rows = rows_.size();
    if (streams_integers()) {
      isa_.dot_integers(arranged_, rows, integer_rows(b_rows, ks), to);
    } else if (plan_.way == GemmWay::kStreamedDots && params_.is_packed()) {
      add_fp4_dots(b_rows, ks, to);
    } else if (plan_.way == GemmWay::kStreamedDots) {
      isa_.dot_streamed({a_, rows_at(params_.b, batch_, b_rows, ks), to, rows});
    } else if (plan_.way == GemmWay::kStreamedSums) {
      const ElementRows b = rows_at(transposed(params_.b), batch_, ks, b_rows);
      isa_.add_streamed({a_, b, to, rows, params_.batch_invariant});
    } else {
      for (int first = b_rows.begin; first < b_rows.end; first += kPanelColumns) {
        const Range panel{first, min(first + kPanelColumns, b_rows.end)};
        load_panel(panel, ks);
        const auto multiply = in_pairs() ? isa_.multiply_bf16_pairs : isa_.multiply;
        multiply({.a = a_,
                  .b = panel_,
                  .c = to.from(0, first - b_rows.begin),
                  .rows = rows,
                  .columns = panel.size(),
                  .depth = words_of(ks.size()),
                  .accumulate = true});
      }
    }
  }

  [[nodiscard]] float row_scale(int i, int scale_block) const {
    return params_.a_scale.at(batch_, rows_.begin + i, scale_block);
  }

  /// Null when all are 1.
  const float* column_scales(int half, int scale_block) {
    const OperandScale& scale = params_.b_scale;
    if (!scale.is_set()) return nullptr;
    float* scales = vectors_.row(kColumnScales);
    const int first = b_rows(half).begin;
    for (int j = 0; j < columns_.size(); ++j) scales[j] = scale.at(batch_, first + j, scale_block);
    return scales;
  }

  void scale_and_add_bias(int half) {
    const bool unscaled = !scales_blocks_;
    const float* scales = unscaled ? column_scales(half, 0) : nullptr;
    float* bias = params_.bias.data == nullptr ? nullptr : vectors_.row(kBias);
    if (bias != nullptr) isa_.load(elements_at(params_.bias, 0, 0, b_rows(half)), bias);
    for (int i = 0; i < rows_.size(); ++i) {
      const float factor = params_.alpha * (unscaled ? row_scale(i, 0) : 1);
      if (factor == 1 && scales == nullptr && bias == nullptr) continue;
      float* sums = sums_[half].row(i);
      isa_.multiply_add(factor, sums, scales, bias, columns_.size(), sums);
    }
  }

  void finish_row(int i) {
    const int size = columns_.size();
    float* values = sums_[0].row(i);
    if (!params_.gate.is_plain()) {
      for (int j = 0; j < size; ++j) {
        values[j] = params_.gate.gate_of(values[j]);
        sums_[1].row(i)[j] = params_.gate.up_of(sums_[1].row(i)[j]);
      }
    }
    if (params_.activation != Activation::kNone) {
      isa_.activate(params_.activation, values, sums_[halves_ - 1].row(i), size);
    }
    if (params_.c.data != nullptr) {
      float* addend = vectors_.row(kAddend);
      isa_.load(elements_at(params_.c, batch_, rows_.begin + i, columns_), addend);
      isa_.multiply_add(params_.beta, addend, nullptr, values, size, values);
    }
    isa_.store(values, 1, elements_at(params_.out, batch_, rows_.begin + i, columns_));
  }

  /// Unsigned, so that a sum that leaves int32 wraps.
  void add_integers(int i, const float* block) {
    const int size = columns_.size();
    std::uint32_t* totals = totals_ + i * size;
    for (int j = 0; j < size; ++j) {
      totals[j] += static_cast<std::uint32_t>(static_cast<std::int32_t>(block[j]));
    }
  }

  void write_integers() const {
    for (int i = 0; i < rows_.size(); ++i) {
      const Elements out = elements_at(params_.out, batch_, rows_.begin + i, columns_);
      auto* data = static_cast<std::uint32_t*>(out.data);
      for (int j = 0; j < out.size; ++j) data[j * out.stride] = totals_[i * out.size + j];
    }
  }

  const Isa& isa_;
  const GemmParams& params_;
  const GemmPlan& plan_;
  int batch_;
  Range rows_;
  Range columns_;
  int halves_;
  bool exact_;
  bool scales_blocks_;
  FlushDenormals mode_;
  Scratch scratch_;
  Tile a_;                           ///< [rows, depth]
  std::array<Tile, 2> sums_;         ///< [rows, columns] for each half.
  Tile vectors_;                     ///< [kVectorCount, columns]
  Tile panel_;                       ///< [depth, kPanelColumns]
  Tile strip_;                       ///< Columns on their way to be transposed.
  Tile unpacked_;                    ///< Rows of a 4-bit weight, or of pairs.
  Tile arranged_;                    ///< `a_`, for integer weights.
  Tile block_;                       ///< [rows, columns]: the product of one block of K.
  std::uint32_t* totals_ = nullptr;  ///< [rows, columns]
};

}  // namespace fulmen::kernels::cpu
