// Loads tensors into a model that is loaded already, and knows which of its weights are missing.
//
// A trainer may spell a name otherwise than the files that the model came from: with another root,
// with the experts stacked or apart, or as the other name of a tied head.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/parameters.h"

namespace fulmen::checkpoint {

/// An update is any number of `write`s, and then `apply` and `end`.
class Updater {
 public:
  /// `parameters` must be loaded, and outlive it.
  explicit Updater(Parameters& parameters);

  /// Throws unless the model has a place for such a tensor, or is known not to need it. It reads
  /// no element.
  void check(const std::string& name, const TensorView& tensor) const;
  /// The same for a checkpoint's tensors, which must also be all that the model needs. Gives those
  /// to write.
  [[nodiscard]] StoredTensors check(const Safetensors& files) const;

  /// Queues the work. Tensors are contiguous.
  void write(const std::string& name, const TensorView& tensor);
  /// Queues what is derived from the written tensors. If a constant has changed, it first calls
  /// `rebuild`, which must build the model again.
  void apply(const std::function<void()>& rebuild);
  /// No work may be queued. What a failed update has written counts as missing.
  void end(bool has_succeeded);

  /// Counts all that `Parameters::release` loses as missing.
  void discard();
  /// Such as "3 weights, such as lm_head.weight". Empty if none is missing.
  [[nodiscard]] std::string missing() const;

 private:
  using Parameter = Parameters::Parameter;
  /// For each declared tensor, the numbers of some parts. A constant has the part 0.
  using PartSets = std::map<std::string, std::set<int>>;

  /// A tensor of a declared one's shape, of which only these parts may be read.
  struct Piece {
    std::string name;
    TensorView tensor;
    std::vector<int> parts;
  };

  [[nodiscard]] PartSets all_parts(bool with_buffers) const;
  [[nodiscard]] bool passes_over(const std::string& name) const;
  [[nodiscard]] bool is_tied(const std::string& declared) const;
  [[nodiscard]] const std::string* find(const std::string& canonical) const;
  [[nodiscard]] std::vector<Piece> pieces_of(const std::string& name,
                                             const TensorView& tensor) const;
  [[nodiscard]] Piece whole(const std::string& name, const std::string& declared,
                            const TensorView& tensor) const;
  [[nodiscard]] std::vector<Piece> unstacked(const std::string& name,
                                             const TensorView& tensor) const;
  [[nodiscard]] std::vector<Piece> in_stack(const std::string& name,
                                            const TensorView& tensor) const;
  bool takes_tied(const std::string& name, const Piece& piece);

  Parameters& parameters_;
  std::map<std::string, std::string> declared_;  ///< By their canonical names.
  /// Stored names that the load left unread, and the first words of those outside the model.
  std::set<std::string> unread_;
  PartSets missing_;

  /// Of the present update.
  PartSets written_;
  std::map<std::string, std::vector<float>> old_constants_;
  /// By a tied tensor's declared name: the name that it last came under, and some of its rows.
  std::map<std::string, std::pair<std::string, std::vector<float>>> samples_;
};

}  // namespace fulmen::checkpoint
