// Hands a model its tensors, on its device and in its dtype, and keeps them alive.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "fulmen/tensor.h"
#include "ops/memory.h"

namespace fulmen::models {

/// A stored vector or matrix, and the shape that config.json gives it.
struct WeightPart {
  std::string name;
  std::vector<std::int64_t> shape;
  /// The rows that are wanted; all by default.
  std::int64_t first = 0;
  std::int64_t count = shape[0];
};

/// A tensor is used where it lies in its mapped file if it can be. Otherwise it is copied, and its
/// part of the file leaves memory.
class Weights {
 public:
  struct Options {
    DType dtype = DType::kFloat32;
    Device device;
    Context context;
    std::function<void(std::int64_t done, std::int64_t total)> progress;
  };

  /// With no files, every tensor exists and is random.
  Weights(std::optional<checkpoint::Safetensors> files, Options options);

  [[nodiscard]] bool is_stored(const std::string& name) const;
  /// `prefix` if a stored name starts with it, or else "". A model saved without its head lacks it.
  [[nodiscard]] std::string prefix_if_used(const std::string& prefix) const;

  TensorView get(const WeightPart& part) { return join({part}); }
  /// The parts' rows, one after another.
  TensorView join(const std::vector<WeightPart>& parts);

  /// Ends the progress, and warns of stored weights that the model has no place for.
  void finish() const;

  [[nodiscard]] DType dtype() const { return options_.dtype; }
  [[nodiscard]] Device device() const { return options_.device; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t mapped_bytes() const { return mapped_bytes_; }

 private:
  struct Source {
    std::string_view bytes;
    DType dtype;
  };

  Source source_of(const checkpoint::Safetensors& files, const WeightPart& part);
  [[nodiscard]] bool lie_ready(const std::vector<Source>& sources) const;
  TensorView allocate(const std::string& name, std::int64_t rows, std::int64_t columns);
  void copy_in(Source source, const TensorView& to) const;
  void randomize(const TensorView& to, float mean);

  std::optional<checkpoint::Safetensors> files_;
  Options options_;
  std::vector<ops::Tensor> copies_;
  std::vector<ops::Tensor> noise_;  ///< What random weights are copied from, perhaps still.
  std::set<std::string> used_;
  std::int64_t bytes_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t stored_bytes_ = 0;
  std::int64_t read_bytes_ = 0;
};

}  // namespace fulmen::models
