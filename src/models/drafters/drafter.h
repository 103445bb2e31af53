// A small network that guesses a model's next tokens from its hidden states: MTP, EAGLE-3, DFlash.
//
// It declares its caches beside the target's, so they share page tables and cached prefixes. Its
// entry for a position is made from the target's states there, which it calls features.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "models/model.h"

namespace fulmen::models {

struct DrafterShape {
  /// The target's layers whose inputs it reads, in rising order; the number of layers stands for
  /// the last one's output. With none, it reads the final states.
  std::vector<int> taps;
  /// The columns of its features, and of the states that `body` gives.
  int hidden = 0;
  /// If there is one, a single pass makes all the drafts, over the last token and copies of this.
  /// Otherwise each pass makes one, from the last one's token and states.
  std::optional<int> mask_token = std::nullopt;
  /// How many drafts it is meant to make, and the most that it can.
  int usual_drafts = 0;
  std::optional<int> most_drafts = std::nullopt;
};

class Drafter {
 public:
  explicit Drafter(DrafterShape shape) : shape_(std::move(shape)) {}
  virtual ~Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;

  [[nodiscard]] const DrafterShape& shape() const { return shape_; }

  /// Writes the features, [T, hidden], of the target's tapped states, which lie side by side.
  virtual void project(Pass& pass, const TensorView& tapped, const TensorView& features) const = 0;
  /// Adds the batch to its caches, and computes nothing else. Each of the batch's tokens is the one
  /// that follows its position.
  virtual void fill(Pass& pass, const TensorView& features) const = 0;
  /// Adds the batch to its caches, and gives each token's states. Without a mask token, the batch
  /// is as for `fill`. With one, each sequence has equally many tokens, at their own positions, and
  /// there are no features.
  virtual TensorView body(Pass& pass, const std::optional<TensorView>& features) const = 0;
  /// As in layers::Head, over the target's vocabulary. With a mask token, `rows` are all the masks.
  virtual TensorView head(Pass& pass, const TensorView& states, const TensorView& rows) const = 0;
  /// The layer behind that, which may be a copy of the target's.
  virtual layers::Head& head_layer() = 0;

 private:
  DrafterShape shape_;
};

using DrafterPtr = std::unique_ptr<Drafter>;

}  // namespace fulmen::models
