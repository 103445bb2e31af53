// A mixture of experts. Every rank has all the experts, and a shard of each one's width.
#pragma once

#include <optional>
#include <vector>

#include "fulmen/experts.h"
#include "layers/linear.h"
#include "layers/mlp.h"

namespace fulmen::layers {

struct StoredExpert {
  StoredLinear gate, up, down;
};

struct Moe {
  Linear router;
  Weight up, down;
  ExpertsOptions options;
  /// An MLP that every token goes through. With a gate, the sigmoid of that multiplies it.
  std::optional<Mlp> shared_expert = std::nullopt;
  std::optional<Linear> shared_gate = std::nullopt;

  Partial operator()(Pass& pass, const Input& x) const { return (*this)(pass, x, x); }
  Partial operator()(Pass& pass, const Input& x, const Input& router_input) const;
};

Moe sharded_experts(Builder& builder, const StoredLinear& router,
                    const std::vector<StoredExpert>& experts, int top_k);

}  // namespace fulmen::layers
