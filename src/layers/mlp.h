// An MLP, of whose width each rank holds a shard.
#pragma once

#include <optional>
#include <vector>

#include "layers/linear.h"

namespace fulmen::layers {

class Mlp {
 public:
  /// With a gated activation, `up` has the gate and then the up projection.
  Mlp(Builder& builder, std::vector<StoredLinear> up, Activation activation,
      const StoredLinear& down)
      : activation_(activation) {
    const Range own = builder.shard.of(down.inputs(), checkpoint::column_unit(builder.parameters),
                                       "an MLP's width");
    for (StoredLinear& part : up) part = part.rows(own);
    up_ = Linear::joined(builder, up);
    down_ = Linear::sharded(builder, {down}, own);
  }

  /// It adds to `sum` in place, if that is given.
  Partial operator()(Pass& pass, const Input& x, const std::optional<Partial>& sum = {}) const {
    return down_.partial(pass, {up_(pass, x, activation_)}, sum);
  }

 private:
  Linear up_, down_;
  Activation activation_;
};

}  // namespace fulmen::layers
