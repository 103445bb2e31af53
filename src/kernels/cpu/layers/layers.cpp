// Embeddings, norms, scalings and copies. Each takes a row at a time through fp32.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// Calls `visit(batch, row, vectors)` for each row, where `vectors` has two rows to work in.
template <typename Visit>
void for_each_row(int batch, int rows, int columns, int threads, const Visit& visit) {
  const HeadShape shape{.batch = batch, .rows = rows, .heads = 1, .head_dim = columns};
  for_each_vector(shape, threads,
                  [&](int b, int row, int /*head*/) { visit(b, row, Scratch().tile(2, columns)); });
}

/// x += from. `spare` is overwritten.
void add_to(const Isa& isa, float* x, const Elements& from, float* spare) {
  isa.load(from, spare);
  isa.multiply_add(1, spare, nullptr, x, from.size, x);
}

/// Leaves the padding at 0.
void subtract_mean(float* x, int size) {
  const auto mean = static_cast<float>(std::accumulate(x, x + size, 0.0) / size);
  for (int i = 0; i < size; ++i) x[i] -= mean;
}

void copy_bits(const Elements& from, const Elements& to) {
  const int bytes = size_of(from.dtype);
  const int run = from.stride == 1 && to.stride == 1 ? from.size : 1;
  for (int i = 0; i < from.size; i += run) {
    std::memcpy(static_cast<std::byte*>(to.data) + i * to.stride * bytes,
                static_cast<const std::byte*>(from.data) + i * from.stride * bytes,
                static_cast<std::size_t>(run) * bytes);
  }
}

}  // namespace

void embedding(const EmbeddingParams& params, int threads) {
  const Isa& isa = current_isa();
  const Range all{0, params.columns};
  for_each_row(1, params.rows, params.columns, threads, [&](int, int row, Tile vectors) {
    const auto look_up = [&](const Lookup& in) {
      return elements_at(in.table, 0, in.held_row(row), all);
    };
    float* x = vectors.row(0);
    if (params.tokens.held_row(row) >= 0) {
      isa.load(look_up(params.tokens), x);
      isa.multiply_add(params.scale, x, nullptr, nullptr, params.columns, x);
    } else {
      std::fill_n(x, round_up(params.columns, kMaxLanes), 0.0F);
    }
    if (params.positions.table.data != nullptr) {
      add_to(isa, x, look_up(params.positions), vectors.row(1));
    }
    isa.store(x, 1, elements_at(params.out, 0, row, all));
  });
}

void norm(const NormParams& params, int threads) {
  const Isa& isa = current_isa();
  const int size = params.columns;
  for_each_row(params.batch, params.rows, size, threads, [&](int batch, int row, Tile vectors) {
    const auto row_of = [&](const Matrix& m) { return elements_at(m, batch, row, {0, size}); };
    float* x = vectors.row(0);
    float* spare = vectors.row(1);
    const auto normalize = [&](float* values, const Matrix& weight, float epsilon, float* room) {
      const float mean_square = isa.dot(values, values, size) / static_cast<float>(size);
      isa.load(row_of(weight), room);
      isa.multiply_add(1 / std::sqrt(mean_square + epsilon), values, room, nullptr, size, values);
    };
    if (params.addend.data != nullptr) isa.load(row_of(params.addend), spare);
    if (params.addend_weight.data != nullptr)
      normalize(spare, params.addend_weight, params.addend_epsilon, x);
    isa.load(row_of(params.x), x);
    if (params.addend.data != nullptr) {
      isa.multiply_add(params.addend_scale, spare, nullptr, x, size, x);
      if (params.sum_scale != 1) isa.multiply_add(params.sum_scale, x, nullptr, nullptr, size, x);
      isa.store(x, 1, row_of(params.x));
    }
    if (params.weight.data == nullptr) return isa.store(x, 1, row_of(params.out));
    if (params.centered) subtract_mean(x, size);
    normalize(x, params.weight, params.epsilon, spare);
    if (params.bias.data != nullptr) add_to(isa, x, row_of(params.bias), spare);
    isa.store(x, 1, row_of(params.out));
  });
}

void scale_rows(const ScaleRowsParams& params, int threads) {
  const Isa& isa = current_isa();
  for_each_row(1, params.rows, params.columns, threads, [&](int, int row, Tile vectors) {
    const auto row_of = [&](const Matrix& m) {
      return elements_at(m, 0, row, {0, params.columns});
    };
    float* x = vectors.row(0);
    isa.load(row_of(params.x), x);
    float* gates = vectors.row(1);
    isa.load(row_of(params.gates.data != nullptr ? params.gates : params.x), gates);
    const float factor = params.factor_of(row);
    for (int i = 0; i < params.columns; ++i) x[i] = params.apply(factor * x[i], gates[i]);
    if (params.addend.data != nullptr) add_to(isa, x, row_of(params.addend), vectors.row(1));
    isa.store(x, 1, row_of(params.out));
  });
}

void rotate(const RotateParams& params, int threads) {
  const Isa& isa = current_isa();
  const int pairs = params.pairs;
  for_each_vector(
      {params.tokens, params.heads, 1, 2 * pairs}, threads, [&](int token, int head, int) {
        const Tile vectors = Scratch().tile(3, 2 * pairs);
        float* x = vectors.row(0);
        float* cos = vectors.row(1);
        float* sin = vectors.row(2);
        const Elements own = elements_at(params.x, token, head, {0, 2 * pairs});
        isa.load(own, x);
        isa.load(elements_at(params.cos, 0, params.position_of(token), {0, pairs}), cos);
        isa.load(elements_at(params.sin, 0, params.position_of(token), {0, pairs}), sin);
        for (int i = 0; i < pairs; ++i) {
          const float first = x[i];
          x[i] = first * cos[i] - x[i + pairs] * sin[i];
          x[i + pairs] = x[i + pairs] * cos[i] + first * sin[i];
        }
        isa.store(x, 1, own);
      });
}

void copy(const CopyParams& params, int threads) {
  const Isa& isa = current_isa();
  for_each_row(1, params.rows, params.columns, threads, [&](int, int row, Tile vectors) {
    const Elements from = elements_at(params.from, 0, row, {0, params.columns});
    const Elements to = elements_at(params.to, 0, row, {0, params.columns});
    if (from.dtype == to.dtype) return copy_bits(from, to);
    isa.load(from, vectors.data);
    isa.store(vectors.data, 1, to);
  });
}

}  // namespace fulmen::kernels::cpu
