// Joins attention over two sets of keys: each side weighs by its share of the softmax's sum.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

struct Shares {
  float a = 0;
  float b = 0;
  float lse = -kInfinity;
};

Shares shares_of(float lse_a, float lse_b) {
  if (lse_a == -kInfinity && lse_b == -kInfinity) return {};
  const float ratio = std::exp(-std::abs(lse_a - lse_b));
  const float larger = 1 / (1 + ratio);
  if (lse_a < lse_b) return {ratio * larger, larger, lse_b + std::log1p(ratio)};
  return {larger, ratio * larger, lse_a + std::log1p(ratio)};
}

/// One (batch, row, head) of the tensors.
struct Place {
  const Isa& isa;
  int batch;
  int row;
  int head;
  int head_dim;

  [[nodiscard]] float& lse(const Partial& partial) const {
    return partial.lse.at(batch, row, head);
  }

  /// The partial's output, or zeros if `ignored`.
  void load(const Partial& partial, bool ignored, HeadVector& to) const {
    if (ignored) {
      std::fill_n(to.data(), round_up(head_dim, kMaxLanes), 0.0F);
    } else {
      isa.load(vector_at(partial.out, batch, row, head, head_dim), to.data());
    }
  }

  void store(const HeadVector& from, float factor, const Partial& partial) const {
    isa.store(from.data(), factor, vector_at(partial.out, batch, row, head, head_dim));
  }
};

void merge_at(const MergeParams& params, const Place& place) {
  HeadVector a;
  HeadVector b;
  place.load(params.a, place.lse(params.a) == -kInfinity, a);
  place.load(params.b, place.lse(params.b) == -kInfinity, b);
  const Shares shares = shares_of(place.lse(params.a), place.lse(params.b));
  for (int d = 0; d < place.head_dim; ++d) a[d] = shares.a * a[d] + shares.b * b[d];
  place.store(a, 1, params.merged);
  place.lse(params.merged) = shares.lse;
}

void merge_backward_at(const MergeBackwardParams& params, const Place& place) {
  const bool ignore_a = place.lse(params.a) == -kInfinity;
  const bool ignore_b = place.lse(params.b) == -kInfinity;
  const Shares shares = shares_of(place.lse(params.a), place.lse(params.b));
  const float dlse = params.dmerged.lse.data == nullptr ? 0 : place.lse(params.dmerged);
  HeadVector a;
  HeadVector b;
  HeadVector dout;
  place.load(params.a, ignore_a, a);
  place.load(params.b, ignore_b, b);
  place.load(params.dmerged, ignore_a && ignore_b, dout);

  // Raising a's LSE moves the output from b towards a.
  for (int d = 0; d < place.head_dim; ++d) a[d] -= b[d];
  const float towards_a =
      shares.a * shares.b * place.isa.dot(dout.data(), a.data(), place.head_dim);

  place.store(dout, shares.a, params.da);
  place.store(dout, shares.b, params.db);
  place.lse(params.da) = ignore_a ? 0 : shares.a * dlse + towards_a;
  place.lse(params.db) = ignore_b ? 0 : shares.b * dlse - towards_a;
}

}  // namespace

void merge(const MergeParams& params, int threads) {
  const Isa& isa = current_isa();
  for_each_vector(params.shape, threads, [&](int batch, int row, int head) {
    merge_at(params, {isa, batch, row, head, params.shape.head_dim});
  });
}

void merge_backward(const MergeBackwardParams& params, int threads) {
  const Isa& isa = current_isa();
  for_each_vector(params.shape, threads, [&](int batch, int row, int head) {
    merge_backward_at(params, {isa, batch, row, head, params.shape.head_dim});
  });
}

}  // namespace fulmen::kernels::cpu
