// The vector routines of the CPU backend, compiled once for each instruction set.
//
// Kernels are plain C++ that call these on whole rows and tiles, so only isa.cpp and the -inl.h
// files see Highway. All arithmetic is fp32, on rows padded to whole vectors and aligned to one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "fulmen/dtype.h"
#include "kernels/params/gemm.h"
#include "kernels/params/score_mod.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cpu {

/// Floats in the widest vector, which fills a cache line.
inline constexpr int kMaxLanes = 16;
inline constexpr int kCacheLine = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A vector in the caller's memory: any float or 8-bit dtype, stride and alignment.
struct Elements {
  void* data = nullptr;
  std::int64_t stride = 1;
  int size = 0;
  DType dtype = DType::kFloat32;
};

/// Vectors like `first`, `step` elements apart.
struct ElementRows {
  Elements first;
  std::int64_t step = 0;
  int count = 0;
  int available = 0;  ///< How many rows exist from `first` on, and so may be prefetched.
};

/// Rows of 4-bit values, `step` bytes apart, with a block of them for each of `scales`.
struct Fp4Rows {
  const std::uint8_t* values = nullptr;
  std::int64_t step = 0;
  ElementRows scales;
};

/// `size` integers (kernels/integers.h) of each of `count` rows, which are `step` bytes apart.
struct IntegerRows {
  const std::uint8_t* values = nullptr;
  std::int64_t step = 0;
  int count = 0;
  int size = 0;
  int packing = 1;
  const std::int32_t* groups = nullptr;  ///< The words of the first row, from its start.
  std::int64_t group_step = 0;
  std::int64_t group_stride = 1;
  int shift = 0;
  int first = 0;  ///< Where `values` is in its row: a multiple of 256.

  /// The offset in `groups` of the word for an element, which is counted from `first`.
  [[nodiscard]] std::int64_t group_at(int k) const { return ((first + k) >> shift) * group_stride; }
};

/// The floats that `arrange_for_integers` writes at most.
constexpr int arranged_size(int size) { return round_up(size, 8 * kMaxLanes) / 4 * 5; }

/// One head's vectors lie too far apart for the processor to foresee the next, so loops over them
/// ask for the one this many steps ahead.
inline constexpr int kPrefetchDistance = 4;

[[gnu::always_inline]] inline void prefetch(const Elements& elements) {
  if (elements.stride != 1) return;
  const auto* bytes = static_cast<const std::byte*>(elements.data);
  const int size = elements.size * size_of(elements.dtype);
  for (int i = 0; i < size; i += kCacheLine) __builtin_prefetch(bytes + i);
}

/// Padded, aligned fp32 rows.
struct Tile {
  float* data = nullptr;
  std::int64_t stride = 0;

  [[nodiscard]] float* row(std::int64_t i) const { return data + i * stride; }
  /// The part that starts at row i and column j; j must be a multiple of the lane count.
  [[nodiscard]] Tile from(std::int64_t i, std::int64_t j = 0) const { return {row(i) + j, stride}; }
};

/// c = a b, or c += a b. Each sum runs from 0 through the depth in order, so its bits do not depend
/// on where in the product it lies.
struct Product {
  Tile a;  ///< [rows, depth], or [depth, rows] if `transpose_a`. Needs no padding or alignment.
  Tile b;  ///< [depth, columns]
  Tile c;  ///< [rows, columns]
  int rows = 0;
  int columns = 0;  ///< Rounded up to whole vectors.
  int depth = 0;
  bool transpose_a = false;
  bool accumulate = false;
};

/// Vectors with a stride of 1 that start `offsets` elements after `data`. Absent if that is null.
struct Scattered {
  const void* data = nullptr;
  const std::int64_t* offsets = nullptr;
};

/// A product of `a` with `count` vectors of `size` elements, a multiple of the lane count.
struct ScatteredProduct {
  Tile a;
  Scattered b;
  Tile c;
  Scattered ahead;  ///< As many vectors again, to prefetch. Optional.
  DType dtype = DType::kFloat32;
  int rows = 0;
  int count = 0;
  int size = 0;
};

/// A product of `a` with the vectors `b`, whose elements have a stride of 1.
struct StreamedProduct {
  Tile a;
  ElementRows b;
  Tile c;
  int rows = 0;
  bool in_order = true;  ///< Whether `add_streamed` must add the vectors in order, which is slower.
};

/// `dot_streamed` sums this many terms at a time, and adds each piece to c. Calls that cut the
/// terms at multiples of it give the same bits as one call.
inline constexpr int kDotTerms = 1024;

/// The most rows of a that `dot_fp4` takes. Their sums already fill AVX2's registers.
inline constexpr int kMostFp4DotRows = 4;

/// The products q·k of some query rows with a run of keys.
struct ScoreTile {
  Tile values;  ///< [rows, keys]
  int rows = 0;
  Range keys;                      ///< Counted from the sequence's start.
  const Range* visible = nullptr;  ///< The keys that each row sees.
  float scale = 1.0F;
};

/// A ScoreTile's keys lie within one run of this many, which starts at a multiple of it.
inline constexpr int kMaxScoreKeys = 256;

/// One row of a ScoreTile, and its share of the tensors in ScoreModParams. Each pointer but the
/// first may be null.
struct ScoreRow {
  float* values = nullptr;
  Range keys;
  float scale = 1.0F;
  const float* bias = nullptr;
  float alibi_slope = 0.0F;
  AlibiOrigin origin;
  const float* mask = nullptr;  ///< 0 hides.
  float* slopes = nullptr;      ///< Gets the derivative of each score by its product.
};

struct DropoutRow {
  DropoutStream stream;
  int query = 0;
  Range keys;  ///< Starts at a multiple of DropoutStream::kSquare.
  const DropoutThreshold* threshold = nullptr;
  float factor = 1.0F;
};

/// Attention over the keys so far, for each row of a ScoreTile.
struct RunningSoftmax {
  float* max = nullptr;  ///< The largest score.
  float* sum = nullptr;  ///< The sum of exp(score - max).
  Tile out;              ///< The sum of exp(score - max) v.
  int head_dim = 0;

  [[nodiscard]] RunningSoftmax from(std::int64_t row) const {
    return {max + row, sum + row, out.from(row), head_dim};
  }
};

/// What the softmax's derivative needs, for each row of a ScoreTile.
struct SoftmaxGradient {
  const float* lse = nullptr;
  const float* delta = nullptr;  ///< dout·out - dlse
  Tile values;                   ///< dout·v on entry; the gradient of q·k on return.
};

struct Isa {
  const char* name;
  int lanes;

  /// Converts to fp32, and pads with zeros.
  void (*load)(const Elements& from, float* to);
  void (*load_rows)(const ElementRows& from, Tile to);
  void (*load_fp4)(const Fp4Rows& from, Tile to);
  /// Dequantises up to `lanes` rows into the columns of [size, lanes], and pads with zeros.
  void (*load_integers)(const IntegerRows& from, Tile to);
  /// Brings a row of a into the form that `dot_integers` takes.
  void (*arrange_for_integers)(const float* from, int size, int packing, float* to);
  /// Writes factor * from, rounded to nearest even. 8-bit dtypes saturate.
  void (*store)(const float* from, float factor, const Elements& to);
  /// Adds to fp32 elements.
  void (*add)(const float* from, const Elements& to);
  /// Turns [lanes, columns] into [columns rounded up to 4, lanes].
  void (*transpose)(Tile from, int columns, Tile to);

  float (*dot)(const float* a, const float* b, int size);
  void (*multiply)(const Product& product);
  /// c += a b, where each word of a and b is two bf16 that are neighbours along the depth. The
  /// depth is a multiple of kMaxLanes, and a and c have room for such a number of rows. Null on a
  /// CPU with no instruction for it.
  void (*multiply_bf16_pairs)(const Product& product) = nullptr;
  /// c = a bᵀ, with `count` rounded up to 4.
  void (*dot_scattered)(const ScatteredProduct& product);
  /// c += a b. Each sum goes on from c, so calls on a c of 0 give the bits of one `multiply`.
  void (*add_scattered)(const ScatteredProduct& product);
  /// c += a bᵀ. The rows of `a` are padded with zeros.
  void (*dot_streamed)(const StreamedProduct& product);
  /// c += a bᵀ, with the bits of `load_fp4` and `dot_streamed`.
  void (*dot_fp4)(Tile a, int rows, const Fp4Rows& b, Tile c);
  /// c += a bᵀ, kDotTerms at a time. A row's bits don't depend on the other rows.
  void (*dot_integers)(Tile a, int rows, const IntegerRows& b, Tile c);
  /// c += a b. In order, it has the sums of `add_scattered`.
  void (*add_streamed)(const StreamedProduct& product);

  /// to = factor * x * scales + addend. Either of `scales` and `addend` may be null.
  void (*multiply_add)(float factor, const float* x, const float* scales, const float* addend,
                       int size, float* to);
  /// Applies an activation other than kNone in place. Only a gated one reads `up`.
  void (*activate)(Activation activation, float* x, const float* up, int size);

  /// Turns the tile into exp(score - max), and moves `running` to the new max. The caller then adds
  /// the tile's product with v to `running.out`.
  void (*softmax_step)(ScoreTile tile, RunningSoftmax running);
  /// Turns the tile into probabilities, and `gradient.values` into the gradient of q·k.
  void (*softmax_backward)(ScoreTile tile, SoftmaxGradient gradient);

  /// Turns products into scores, in place.
  void (*modify_scores)(const ScoreModParams& mod_params, ScoreRow row);
  /// Writes `factor` for each key that stays and 0 for the others, up to a whole run of keys.
  void (*dropout_factors)(DropoutRow row, float* to);
};

/// The instruction sets that this build and this CPU can run, best first.
std::span<const Isa* const> supported_isas();

/// The supported one of this name, in any case. Throws Error if there is none.
const Isa& find_isa(std::string_view name);

/// The one that kernels use: the best, unless FULMEN_CPU_ISA or use_isa names another.
const Isa& current_isa();

/// Makes later calls use `isa`, so that one process can test them all.
void use_isa(const Isa& isa);

}  // namespace fulmen::kernels::cpu
