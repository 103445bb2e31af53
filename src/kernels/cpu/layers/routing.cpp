// Chooses each token's experts, sorts the choices by counting them, and adds the results up.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// Leaves the experts in `rows`.
void choose(const Isa& isa, const Routing& routing, int token) {
  Scratch scratch;
  float* logits = scratch.tile(1, routing.experts).data;
  auto* keys = scratch.array<std::uint64_t>(routing.experts);
  isa.load(elements_at(routing.logits, 0, token, {0, routing.experts}), logits);
  for (int expert = 0; expert < routing.experts; ++expert) {
    keys[expert] = choice_key(logits[expert], expert);
  }
  std::partial_sort(keys, keys + routing.top_k, keys + routing.experts, std::greater());

  const auto weight = [&](int j) {
    return std::exp(logits[expert_of(keys[j])] - logits[expert_of(keys[0])]);
  };
  float sum = 0;
  for (int j = 0; j < (routing.renormalize ? routing.top_k : routing.experts); ++j)
    sum += weight(j);
  for (int j = 0; j < routing.top_k; ++j) {
    routing.rows[token * routing.top_k + j] = expert_of(keys[j]);
    routing.weights[token * routing.top_k + j] = weight(j) / sum;
  }
}

}  // namespace

void route(const Routing& routing, int threads) {
  const Isa& isa = current_isa();
  for_each_vector({1, routing.tokens, 1, routing.experts}, threads,
                  [&](int, int token, int) { choose(isa, routing, token); });

  const int choices = routing.tokens * routing.top_k;
  std::int32_t* next = routing.ends;
  std::fill_n(next, routing.experts, 0);
  for (int i = 0; i < choices; ++i) ++next[routing.rows[i]];
  std::exclusive_scan(next, next + routing.experts, next, 0);
  for (int i = 0; i < choices; ++i) {
    routing.rows[i] = next[routing.rows[i]]++;
    routing.sources[routing.rows[i]] = i / routing.top_k;
  }
}

void combine(const CombineParams& params, int threads) {
  const Isa& isa = current_isa();
  const Routing& routing = params.routing;
  const Range all{0, params.columns};
  for_each_vector({1, routing.tokens, 1, params.columns}, threads, [&](int, int token, int) {
    const Tile vectors = Scratch().tile(2, params.columns);
    float* sum = vectors.row(0);
    for (int j = 0; j < routing.top_k; ++j) {
      const int choice = token * routing.top_k + j;
      isa.load(elements_at(params.results, 0, routing.rows[choice], all), vectors.row(1));
      isa.multiply_add(routing.weights[choice], vectors.row(1), nullptr, j > 0 ? sum : nullptr,
                       params.columns, sum);
    }
    isa.store(sum, 1, elements_at(params.out, 0, token, all));
  });
}

}  // namespace fulmen::kernels::cpu
