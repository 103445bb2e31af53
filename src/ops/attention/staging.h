// Copies of the inputs that a GPU kernel can't read where they lie, and of the results that it
// can't write there.
//
// Staging takes two steps, because the workspace is asked for once: `add` each tensor, and when the
// kernel's own need is known too, `copy` them all. Results need a third, `finish`.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "ops/checks.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {

struct PaddedCopy {
  kernels::HeadTensor layout;  ///< With no data.
  kernels::HeadShape shape;    ///< What is copied: a broadcast axis has size 1.
  std::size_t bytes = 0;
};

/// Dense with a padded head dim, except that the source's broadcast axes stay broadcast.
PaddedCopy plan_padded_copy(const kernels::HeadTensor& source, kernels::HeadShape shape,
                            DType dtype);

class Staging {
 public:
  /// Gives `tensor` the layout and dtype of its copy. It must outlive `copy`, which sets its data.
  void add(kernels::HeadTensor& tensor, const kernels::HeadShape& shape, DType dtype);

  /// The same for a result of an fp32 kernel. One that is fp32 stays where it is.
  void add_result(kernels::HeadTensor& tensor, const kernels::HeadShape& shape);

  /// Takes the call's workspace and queues the copies. Returns the kernel's `kernel_bytes` of it.
  void* copy(GpuCall& call, std::size_t kernel_bytes);
  /// After the kernel: rounds the results into their own tensors.
  void finish(const GpuCall& call) const;

 private:
  struct Entry {
    kernels::HeadTensor given;
    kernels::HeadTensor* staged = nullptr;
    kernels::HeadShape shape;
    std::size_t offset = 0;
    bool is_result = false;
  };

  /// q, k, v, out, the bias, and the gradients of the first four.
  static constexpr int kMaxTensors = 9;
  std::array<Entry, kMaxTensors> entries_;
  int count_ = 0;
  std::size_t bytes_ = 0;
};

/// The tiled kernels read a bias far faster from aligned rows, which lengths such as 197 don't
/// give. One that a batch shares is worth a copy. This stages it, with the keys as the head dim.
class BiasCopy {
 public:
  BiasCopy(const kernels::ScoreTensor& bias, const kernels::AttentionProblem& problem);

  /// With the bias laid out as it would be, to plan by. Nothing may read it.
  [[nodiscard]] kernels::ScoreModParams planned(kernels::ScoreModParams mod_params) const;
  void add(Staging& staging);
  /// After Staging::copy.
  void replace(kernels::ScoreTensor& bias) const;

 private:
  kernels::HeadShape shape_;
  std::optional<kernels::HeadTensor> rows_;  ///< If a copy pays.
  bool added_ = false;
};

/// Says that the input `name` is copied, unless this process has said so of any input before.
void warn_of_copy_once(const Checks& check, const char* name);

}  // namespace fulmen::ops
