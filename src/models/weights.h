// Hands a model its tensors, on its device and in its dtype, and keeps them alive.
//
// A model asks for views of what is stored, cuts them as it likes, and has the parts joined. Only
// those parts are ever read.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "fulmen/tensor.h"
#include "fulmen/weight.h"
#include "models/share.h"
#include "runtime/memory.h"

namespace fulmen::models {

using Shape = std::vector<std::int64_t>;

/// Makes one matrix of each run of parts whose rows follow each other. Vectors become columns.
std::vector<TensorView> merge_neighbours(const std::vector<TensorView>& parts);

/// A tensor is used where it lies in its mapped file if it can be. Otherwise it is copied, and its
/// part of the file leaves memory.
class Weights {
 public:
  struct Options {
    DType dtype = DType::kFloat32;
    Device device;
    Context context;
    std::function<void(std::int64_t done, std::int64_t total)> progress;
    Share share;
    /// That of the files, or else the format that the layers' weights are to be rounded to.
    std::optional<checkpoint::Quantization> stored;
    std::optional<WeightFormat> round_to;
  };

  /// With no files, every tensor exists and is random.
  Weights(std::optional<checkpoint::Safetensors> files, Options options);

  /// Null if it is not stored.
  [[nodiscard]] const checkpoint::StoredTensor* find(const std::string& name) const;
  /// `prefix` if a stored name starts with it, or else "". A model saved without its head lacks it.
  [[nodiscard]] std::string prefix_if_used(const std::string& prefix) const;

  /// A stored tensor of this dtype, or else of any float one. Its memory may have any alignment, so
  /// only the functions below may read it.
  TensorView stored(const std::string& name, const Shape& shape,
                    std::optional<DType> dtype = std::nullopt);

  /// The rows of stored vectors or matrices, one after another. Floats get the model's dtype unless
  /// `dtype` is given.
  TensorView join(const std::vector<TensorView>& parts, std::optional<DType> dtype = std::nullopt);
  TensorView get(const std::string& name, const Shape& shape) {
    return join({stored(name, shape)});
  }
  /// Calls `use` with a stored matrix's rows, some at a time, on the model's device.
  void read(const TensorView& part,
            const std::function<void(const TensorView& rows, std::int64_t first)>& use);
  /// All the elements of a stored tensor, on the host. A byte s stands for 2^(s - 127).
  std::vector<float> numbers(const std::string& name);

  /// A matrix that lives as long as this.
  TensorView allocate(DType dtype, std::int64_t rows, std::int64_t columns);

  /// Ends the progress, and warns of stored weights that the model has no place for.
  void finish();

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t mapped_bytes() const { return mapped_bytes_; }

 private:
  using Use = std::function<void(const TensorView& rows, std::int64_t first)>;

  const checkpoint::StoredTensor& take(const std::string& name);
  [[nodiscard]] bool lies_ready(const TensorView& matrix, DType dtype) const;
  void read_in_place(const TensorView& part, const Use& use) const;
  TensorView random(const std::string& name, const Shape& shape);

  std::optional<checkpoint::Safetensors> files_;
  Options options_;
  std::vector<runtime::Tensor> copies_;
  /// What random weights are copied from, with a mean of 0 and of 1. The last is the longest.
  std::array<std::vector<runtime::Tensor>, 3> noise_;
  runtime::Tensor staging_;  ///< For `read` on a GPU.
  std::set<std::string> used_;
  std::string last_name_;
  std::int64_t bytes_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::int64_t stored_bytes_ = 0;
  std::int64_t read_bytes_ = 0;
};

}  // namespace fulmen::models
