// Linear layers, whole or sharded over the ranks.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/stored_linear.h"
#include "fulmen/gemm.h"
#include "layers/builder.h"
#include "layers/pass.h"

namespace fulmen::layers {

using checkpoint::StoredLinear;

/// Adds the rows of a projection that `wanted` counts through its runs.
void take_rows(const std::vector<StoredLinear>& runs, Range wanted,
               std::vector<StoredLinear>& parts);

struct Linear {
  Weight weight;
  std::optional<TensorView> bias = std::nullopt;
  /// Neither its weights nor its inputs are rounded by an option.
  bool is_exact = false;
  /// Its place in a LoraBatch, if adapters may change it. Its inputs are then the step's tokens.
  std::optional<int> lora = std::nullopt;

  /// One layer that gives the outputs of all the parts, in order: column parallel.
  static Linear joined(Builder& builder, const std::vector<StoredLinear>& parts);
  /// The same for some of the inputs: row parallel. The first rank alone has the bias.
  static Linear sharded(Builder& builder, const std::vector<StoredLinear>& parts, Range inputs);
  /// For the head, which takes no adapter.
  static Linear exact(Builder& builder, const std::vector<StoredLinear>& parts);
  /// For a router or another gate: exact, but for adapters.
  static Linear gate(Builder& builder, const std::vector<StoredLinear>& parts);

  [[nodiscard]] std::int64_t outputs() const { return weight.values.shape[0]; }

  /// Whether its inputs are rounded to FP8. `gemm` would copy a weight whose rows aren't whole
  /// chunks of 16 bytes.
  [[nodiscard]] bool takes_fp8(const Pass& pass) const {
    return pass.options().fp8_activations && !is_exact && weight.format == WeightFormat::kFp8 &&
           weight.values.shape[1] % 16 == 0;
  }

  TensorView operator()(Pass& pass, const Input& x,
                        Activation activation = Activation::kNone) const;
  /// For a sharded layer. It adds to `sum` in place, if that is given.
  Partial partial(Pass& pass, const Input& x, const std::optional<Partial>& sum = {}) const;
  void write(Pass& pass, const Input& x, const TensorView& out, LinearOptions options = {}) const;

 private:
  /// Without adapters.
  void write_base(Pass& pass, const Input& x, const TensorView& out, LinearOptions options) const;
};

}  // namespace fulmen::layers
