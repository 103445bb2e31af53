// The residual stream, and the norms that read it.
#pragma once

#include <optional>
#include <string>

#include "layers/builder.h"
#include "layers/pass.h"
#include "ops/layers/layers.h"

namespace fulmen::layers {

/// An update that goes through an RMSNorm on its way into the stream.
struct NormedUpdate {
  TensorView values;
  ops::Norm norm;
};

/// [T, hidden], in fp32 whatever the model's dtype. What is added to it waits for the next norm,
/// which does both in one launch.
///
/// A sublayer's activations live until the stream is next read, which frees all that the pass has
/// allocated since the stream was made.
class Residual {
 public:
  Residual(Pass& pass, std::int64_t hidden);

  /// As of the last read. The embedding fills it.
  [[nodiscard]] const TensorView& values() const { return values_; }

  /// One of these at most may come between two reads.
  void operator+=(const TensorView& update) { pending_ = update; }
  void operator+=(const Partial& update) { pending_ = pass_.all_reduce(update); }
  void operator+=(const NormedUpdate& update) {
    pending_ = update.values;
    options_.addend_norm = update.norm;
  }
  /// It follows one of those.
  void operator*=(float scale) { options_.sum_scale = scale; }
  /// Multiplies every update.
  void set_update_scale(float scale) { options_.addend_scale = scale; }

  /// Comes before each layer and after the last. The next read then serves the batch's taps.
  void mark_layer();

  /// In the model's dtype, and by default not normalised.
  Input read(const ops::Norm& norm = {});
  /// What the pass has allocated so far then lives as long as the stream.
  void keep_activations() { mark_ = pass_.mark(); }

 private:
  Pass& pass_;
  TensorView values_, normed_;
  ops::NormOptions options_;
  std::int64_t mark_;
  std::optional<TensorView> pending_;
  int layers_marked_ = 0;
  std::optional<TensorView> tap_;
};

struct Norm {
  ops::Norm norm;

  static Norm rms(Builder& builder, const checkpoint::Slice& weight, float epsilon);
  /// With a weight for each of the first heads, and 1 for the rest.
  static Norm rms_of_heads(Builder& builder, const std::vector<checkpoint::Slice>& weights,
                           int heads, float epsilon);
  static Norm layer_norm(Builder& builder, const std::string& name, int size, float epsilon);

  Input operator()(Residual& stream) const { return stream.read(norm); }
  /// After a sublayer. The stream's next read computes it.
  NormedUpdate operator()(Pass& pass, const Partial& update) const {
    return (*this)(pass.all_reduce(update));
  }
  NormedUpdate operator()(const TensorView& update) const { return {update, norm}; }
  TensorView operator()(Pass& pass, const TensorView& x, DType dtype) const;
  /// Of each row of [T, C] or [T, H, C]. An empty Norm only converts `x` to the dtype of `out`.
  void write(const Pass& pass, const TensorView& x, const TensorView& out) const;
  void in_place(const Pass& pass, const TensorView& x) const { write(pass, x, x); }
};

/// The weight of the norm `name`. A `zero_centered` one is stored less 1.
checkpoint::Slice declare_norm_weight(Builder& builder, const std::string& name, int size,
                                      bool zero_centered = false);

}  // namespace fulmen::layers
