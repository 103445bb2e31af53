// A linear layer as a checkpoint has it, plain or quantised, and the way to a Weight.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/parameters.h"
#include "fulmen/weight.h"
#include "kernels/weight_format.h"

namespace fulmen::checkpoint {

struct StoredIntegers;

/// Every slice has a row for each output.
struct StoredLinear {
  std::string name;
  Slice values;
  std::optional<Slice> bias = std::nullopt;
  std::optional<WeightFormat> format = std::nullopt;
  /// One column, or one for each 128 inputs. MXFP4 has none.
  std::optional<Slice> scales = std::nullopt;
  std::optional<Slice> block_scales = std::nullopt;
  /// Stored as [inputs, outputs], and to lie so in memory too.
  bool keeps_layout = false;
  int all_outputs = values.row_count;  ///< Before any cut.
  /// For integers in groups, whose `values` only say which outputs these are.
  std::shared_ptr<const StoredIntegers> integers = nullptr;
  /// Of joined parts, those of one expert are neighbours, and share their inputs.
  int expert = 0;

  [[nodiscard]] int packing() const { return format ? kernels::traits_of(*format).packing : 1; }
  [[nodiscard]] int inputs() const { return values.column_range.size() * packing(); }
  /// As in Slice.
  [[nodiscard]] StoredLinear rows(Range range, int first = 0, int step = 1) const;
  /// These rows of every `period`.
  [[nodiscard]] std::vector<StoredLinear> runs(Range range, int period) const;
};

/// Biases of random weights are 0: a router's would favour some experts.
inline const Declaration kBias{.random = {0, 0}};

/// The layer `name`, in whichever known form its tensors have.
StoredLinear declare_linear(Parameters& parameters, const std::string& name, int outputs,
                            int inputs, bool has_bias = false);

/// In a row of the layer `name`, which has this 4-bit format. They must be whole.
int count_blocks(const std::string& name, int inputs, WeightFormat format);

/// The parts' rows, one after another, cut to `columns`. A plain weight is rounded to `round_to`.
Weight join_weights(Parameters& parameters, const std::vector<StoredLinear>& parts, Range columns,
                    std::optional<WeightFormat> round_to);

/// A copy of one of the plain weights of `parameters`, which follows every load of them.
Weight rounded_copy(Parameters& parameters, const TensorView& weight, WeightFormat format);

/// What the ranks' shards of a layer's inputs must be multiples of.
int column_unit(const Parameters& parameters);

}  // namespace fulmen::checkpoint
