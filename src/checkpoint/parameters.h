// A model's parameters: their names in the checkpoint, the memory that they go to, and the way
// there.
//
// Layers first declare the tensors that they need, cut slices out of them, and say where each slice
// goes. That reads no weight. Loading then takes one named tensor at a time, in any order, and
// fills those places. To load a tensor again updates the model at the same addresses.
//
// A model may be built again after its files are closed: see `declare_again`. So a layer that is
// being built reads a tensor's bytes only through `constants`, `indices` and `are_equal`, and
// writes to its memory only through `place`, the `convert`s and `derive`.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/names.h"
#include "checkpoint/quantization.h"
#include "checkpoint/random_tensors.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/slice.h"
#include "fulmen/tensor.h"
#include "fulmen/weight.h"
#include "runtime/memory.h"

namespace fulmen::checkpoint {

/// Works on a small tensor's elements on the host. Slices are then cut from its result, which
/// stays in fp32.
struct Transform {
  Shape shape;  ///< Of the result.
  std::function<std::vector<float>(std::vector<float>)> apply;
};

struct Declaration {
  /// By default, any float.
  std::optional<DType> dtype = std::nullopt;
  /// The first axis counts experts, and a slice takes one of them.
  bool stacked = false;
  std::optional<Transform> transform = std::nullopt;
  Normal random = {};
  /// Not among a trainer's parameters, so it is never discarded.
  bool is_buffer = false;
};

/// Calls `use` with the tensor, in aligned memory, and then lets its part of the file leave memory.
void read(const StoredTensor& tensor, DType dtype, const Shape& shape,
          const std::function<void(const TensorView&)>& use);

/// The elements of a tensor whose rows are dense, on the host. A byte s stands for 2^(s - 127).
std::vector<float> floats_of(const TensorView& tensor, const Context& context);

class Parameters {
 public:
  struct Options {
    DType dtype = DType::kFloat32;
    Device device;
    Context context;
    /// That of the files, or else the format that the layers' weights are to be rounded to.
    std::optional<Quantization> stored;
    std::optional<WeightFormat> round_to;
    /// Takes no memory, for a model that is only declared, and never loaded or run.
    bool is_dry = false;
  };
  using Progress = std::function<void(std::int64_t done, std::int64_t total)>;
  /// Takes some rows of a slice, and the number of the first.
  using Write = std::function<void(const TensorView& rows, std::int64_t first)>;

  /// With no files, every tensor that is declared exists and is random.
  Parameters(std::optional<Safetensors> files, Options options);

  [[nodiscard]] bool has_files() const { return files_.has_value(); }
  /// Null if it is not stored.
  [[nodiscard]] const StoredTensor* find(const std::string& name) const;
  [[nodiscard]] bool has_prefix(const std::string& prefix) const;

  /// All of a tensor. Throws unless the files have it so.
  Slice declare(const std::string& name, const Shape& shape, Declaration declaration = {});
  /// A stored tensor's elements, read now. It is for numbers that launches take by value.
  /// Empty if it is not stored, until an update brings it.
  std::vector<float> constants(const std::string& name);
  /// What `digest` makes of a stored int32 vector, which is read now. Layers are laid out by it, so
  /// an update must bring one with the same digest.
  using Digest = std::function<std::vector<int>(std::vector<int>)>;
  const std::vector<int>& indices(const std::string& name, int count, const Digest& digest);
  /// Whether two stored tensors have the same dtype, shape and bytes.
  bool are_equal(const std::string& one, const std::string& other);
  /// `name` is another name of the declared tensor `target`.
  void alias(const std::string& name, const std::string& target);

  /// Memory that lives until `release`.
  TensorView allocate(DType dtype, std::int64_t rows, std::int64_t columns);
  /// A vector of them, which `place` may then overwrite in part.
  TensorView ones(DType dtype, std::int64_t count);
  /// The rows of the parts go to `to`, one after another.
  void place(const std::vector<Slice>& parts, const TensorView& to);
  /// What it is kept in, by default: stored floats get the model's dtype.
  [[nodiscard]] DType dtype_of(const Slice& part) const;
  /// The parts' rows in new memory.
  TensorView matrix(const std::vector<Slice>& parts, std::optional<DType> dtype = std::nullopt);
  TensorView vector(const std::vector<Slice>& parts, std::optional<DType> dtype = std::nullopt);
  /// For a part that isn't simply copied. `write` gets rows on the model's device.
  void convert(const Slice& part, Write write);
  /// The same with rows on the host, and a way for `write` to copy some from there to any strides.
  void convert_on_host(const Slice& part, Write write);
  void upload(const TensorView& rows, const TensorView& to);
  /// `work` computes something from the tensors whose names start with `prefix`, after every load
  /// of any of them.
  void derive(std::function<void()> work, std::string prefix = "") {
    derivations_.emplace_back(std::move(prefix), std::move(work));
  }

  /// The model doesn't need the tensors whose names start so, unless it declares them. Loads,
  /// updates and adapters pass over them.
  void skip(std::string_view prefix) { skipped_.add(prefix); }
  [[nodiscard]] const NamePrefixes& skipped() const { return skipped_; }
  /// Of the declared tensors, by name.
  [[nodiscard]] std::map<std::string, Shape> shapes() const;
  /// The stored tensors that are neither declared, skipped nor needless.
  [[nodiscard]] std::vector<std::string> leftovers() const;

  /// Loads every declared tensor, and closes the files: the model owns all its memory.
  void load_all(const Progress& progress);

  /// Frees the memory, which no queued work may use. What it held is lost, or else kept on the
  /// host.
  void release(bool keeps_copy);
  /// Takes the memory again, at other addresses. It may be called again if it throws.
  void restore();
  /// Forgets what the layers have declared, so that the same model can be built again. That one
  /// gets the same memory in the same order, with all that it holds, and the present constants.
  void declare_again();

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  friend class Updater;

  struct Parameter {
    Shape shape;
    Declaration declaration;
    std::vector<std::pair<Slice, Write>> parts;
  };

  struct Block {
    TensorView view;
    runtime::Tensor memory;
    runtime::Tensor copy = {};  ///< On the host, while it is released.
    bool stays = false;         ///< It is small, and no update would fill it all.
  };

  [[nodiscard]] const StoredTensor& stored(const std::string& name) const;
  /// The rows on the model's device, until the next call.
  TensorView staged(const TensorView& rows);
  void load(const Parameter& parameter, TensorView tensor, std::span<const int> parts = {}) const;

  std::optional<Safetensors> files_;
  Options options_;
  std::map<std::string, Parameter> parameters_;
  std::map<std::string, std::vector<float>> constants_;
  std::map<std::string, std::vector<int>> indices_;
  std::map<std::pair<std::string, std::string>, bool> equalities_;
  std::map<std::string, std::string> aliases_;
  NamePrefixes skipped_;
  std::vector<std::pair<std::string, std::function<void()>>> derivations_;
  std::vector<Block> blocks_;
  std::size_t blocks_given_ = 0;
  bool is_loaded_ = false;
  runtime::Tensor staging_;  ///< For `convert` on a GPU.
  std::string last_name_;
  std::int64_t room_;
  std::int64_t bytes_ = 0;
};

}  // namespace fulmen::checkpoint
