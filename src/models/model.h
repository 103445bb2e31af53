// A language model: an embedding, a body that its family writes over src/layers, and a head.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "checkpoint/json.h"
#include "layers/builder.h"
#include "layers/embedding.h"

namespace fulmen::models {

using checkpoint::Json;
using layers::Builder;
using layers::Input;
using layers::Norm;
using layers::Partial;
using layers::Pass;
using layers::Range;
using layers::Residual;

/// The whole model's, whatever a rank holds of it.
struct ModelShape {
  int layers = 0;
  int hidden = 0;
  int vocabulary = 0;
  /// The most tokens in a sequence: at all, and unless `max_model_len` asks for more.
  int context = 0;
  int usual_context = 0;
  /// What the names of the body's tensors start with.
  std::string root;
};

/// All of a model but its body.
struct Frame {
  ModelShape shape;
  layers::Embedding embedding;
  layers::Head head;
};

/// Declares the token table, whose name follows the root, and the head, which is that table if
/// `tied`.
Frame declare_frame(Builder& builder, const ModelShape& shape, const std::string& table, bool tied);

/// The first of these that stored names start with. A model that was saved without its head has
/// none.
std::string find_root(const Builder& builder, std::initializer_list<const char*> roots);

inline constexpr int kMostLayers = 1 << 12;

/// The number of layers at `key`.
int count_layers(const Json& config, const char* key);
/// The hidden size over the heads, whose number is at `heads_key`.
int even_head_dim(const Json& config, int hidden, const char* heads_key);
void check_head_dim(const Json& config, const char* key, int head_dim);

class Model {
 public:
  explicit Model(Frame frame) : frame_(std::move(frame)) {}
  virtual ~Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  [[nodiscard]] const ModelShape& shape() const { return frame_.shape; }
  [[nodiscard]] const Frame& frame() const { return frame_; }

  [[nodiscard]] Residual embed(Pass& pass) const { return frame_.embedding(pass); }
  /// Adds the batch to the cache, and gives each token's final state. It marks the layers in
  /// `stream`.
  virtual TensorView body(Pass& pass, Residual& stream) const = 0;
  /// As in layers::Head.
  TensorView head(Pass& pass, const TensorView& states, const TensorView& rows) const {
    return frame_.head(pass, states, rows);
  }

 private:
  Frame frame_;
};

using ModelPtr = std::unique_ptr<const Model>;

}  // namespace fulmen::models
