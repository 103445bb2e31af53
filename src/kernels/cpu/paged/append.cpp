// Appends tokens to a paged cache: rotate in fp32, divide by the scale, round once.
#include <algorithm>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"
#include "kernels/pages.h"

namespace fulmen::kernels::cpu {
namespace {

/// The rotary embedding at one position.
class Rotation {
 public:
  Rotation(const Isa& isa, const Rotary& rotary, int position)
      : pairs_(rotary.pairs), interleaved_(rotary.interleaved) {
    if (pairs_ == 0) return;
    const int row = rotary_row(rotary, position);
    isa.load(vector_at(rotary.cos, 0, row, 0, pairs_), cos_.data());
    isa.load(vector_at(rotary.sin, 0, row, 0, pairs_), sin_.data());
  }

  void apply(HeadVector& x) const {
    if (interleaved_) {
      for (int i = 0; i < pairs_; ++i) turn(i, x[2 * i], x[2 * i + 1]);
    } else {
      for (int i = 0; i < pairs_; ++i) turn(i, x[i], x[i + pairs_]);
    }
  }

 private:
  void turn(int pair, float& first, float& second) const {
    const float a = first;
    const float b = second;
    first = a * cos_[pair] - b * sin_[pair];
    second = b * cos_[pair] + a * sin_[pair];
  }

  int pairs_;
  bool interleaved_;
  HeadVector cos_;
  HeadVector sin_;
};

/// A product with the scale's reciprocal would round some ties the other way.
void store_divided(const Isa& isa, HeadVector& x, float scale, const Elements& to) {
  if (scale != 1) {
    for (int d = 0; d < to.size; ++d) x[d] /= scale;
  }
  isa.store(x.data(), 1, to);
}

void append_token(const Isa& isa, const AppendParams& params, int value_dim, int batch, int row) {
  const int head_dim = params.shape.head_dim;
  const auto token_at = [&](const HeadTensor& tensor, int head) {
    return vector_at(tensor, batch, row, head, head_dim);
  };
  const NewToken token = new_token_at(params, batch, row);
  HeadVector x;
  if (token.position < 0) {
    x.fill(0);
    for (int head = 0; head < params.q_heads; ++head) {
      isa.store(x.data(), 1, token_at(params.q_out, head));
    }
    return;
  }

  const Rotation rotation(isa, params.rotary, token.position);
  for (int head = 0; head < params.q_heads; ++head) {
    isa.load(token_at(params.q, head), x.data());
    rotation.apply(x);
    isa.store(x.data(), 1, token_at(params.q_out, head));
  }

  const PagePools& cache = params.cache;
  const Slot slot = slot_to_write(cache.table, token.sequence, token.position);
  if (!slot.exists()) return;
  for (int head = 0; head < params.shape.heads; ++head) {
    isa.load(token_at(params.k, head), x.data());
    rotation.apply(x);
    store_divided(isa, x, cache.k_scale[head],
                  vector_at(cache.k, slot.page, slot.row, head, head_dim));
    isa.load(vector_at(params.v, batch, row, head, value_dim), x.data());
    store_divided(isa, x, cache.v_scale[head],
                  vector_at(cache.v, slot.page, slot.row, head, value_dim));
  }
}

}  // namespace

void append_kv(const AppendParams& params, int threads, int value_dim) {
  constexpr std::int64_t kTokensPerTask = 16;
  const Isa& isa = current_isa();
  const HeadShape& shape = params.shape;
  if (value_dim == 0) value_dim = shape.head_dim;
  const std::int64_t tokens = std::int64_t{shape.batch} * shape.rows;
  const double cost = kCostPerElement * static_cast<double>(tokens) *
                      (2.0 * shape.heads + params.q_heads) * shape.head_dim;
  const auto run = [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const std::int64_t end = min(tokens, (task + 1) * kTokensPerTask);
    for (std::int64_t i = task * kTokensPerTask; i < end; ++i) {
      append_token(isa, params, value_dim, static_cast<int>(i / shape.rows),
                   static_cast<int>(i % shape.rows));
    }
  };
  parallel_for(ceil_div(tokens, kTokensPerTask), useful_threads(cost, threads), run);
}

}  // namespace fulmen::kernels::cpu
