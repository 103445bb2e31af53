// Chooses each token's experts, sorts the choices by counting them, and adds the results up.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

/// The experts of closed groups get the key 0.
void set_sigmoid_keys(const Routing& routing, const float* logits, std::uint64_t* keys) {
  const SigmoidScores& sigmoid = routing.sigmoid;
  for (int expert = 0; expert < routing.experts; ++expert) {
    keys[expert] = choice_key(sigmoid.score(logits[expert], expert), expert);
  }
  if (sigmoid.top_groups == 0) return;
  const int count = routing.experts / sigmoid.group_size;
  std::array<std::uint64_t, kMostGroups> groups{};
  for (int group = 0; group < count; ++group) {
    groups[group] = sigmoid.group_key(group, [logits](int expert) { return logits[expert]; });
  }
  std::ranges::sort(groups, std::greater());
  for (int i = sigmoid.top_groups; i < count; ++i) {
    const int first = expert_of(groups[i]) * sigmoid.group_size;
    std::fill_n(keys + first, sigmoid.group_size, 0);
  }
}

/// Leaves the experts in `rows`.
void choose(const Isa& isa, const Routing& routing, int token) {
  Scratch scratch;
  float* logits = scratch.tile(1, routing.experts).data;
  auto* keys = scratch.array<std::uint64_t>(routing.experts);
  isa.load(elements_at(routing.logits, 0, token, {0, routing.experts}), logits);
  const SigmoidScores& sigmoid = routing.sigmoid;
  if (sigmoid.is_used) {
    set_sigmoid_keys(routing, logits, keys);
  } else {
    for (int expert = 0; expert < routing.experts; ++expert)
      keys[expert] = choice_key(logits[expert], expert);
  }
  std::partial_sort(keys, keys + routing.top_k, keys + routing.experts, std::greater());

  const auto weight = [&](int j) {
    const float logit = logits[expert_of(keys[j])];
    return sigmoid.is_used ? SigmoidScores::weight(logit)
                           : std::exp(logit - logits[expert_of(keys[0])]);
  };
  float sum = 0;
  const int terms = routing.renormalize || sigmoid.is_used ? routing.top_k : routing.experts;
  for (int j = 0; j < terms; ++j) sum += weight(j);
  for (int j = 0; j < routing.top_k; ++j) {
    routing.set_choice(
        token, j, expert_of(keys[j]),
        sigmoid.is_used ? weight(j) * sigmoid.factor(routing.renormalize, sum) : weight(j) / sum);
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
