// Runs one step: lays its inputs out in tensors, moves them to the model's device, runs the model
// and the sampler, and brings the results back. Nothing else crosses between host and device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/scheduler.h"
#include "fulmen/engine.h"
#include "kernels/sampling.h"
#include "models/decoder.h"
#include "ops/memory.h"

namespace fulmen::engine {

/// A token of the step whose logits are wanted.
struct Query {
  int token = 0;  ///< Counted through the step's chunks.
  kernels::SamplingRow settings;
  std::span<const kernels::TokenAdjustment> adjustments;
};

/// A matrix on the device, and its twin on the host.
class Staged {
 public:
  Staged(DType dtype, std::int64_t rows, std::int64_t columns, Device device);

  [[nodiscard]] std::int64_t rows() const { return host_.view().shape[0]; }
  [[nodiscard]] std::int64_t columns() const { return host_.view().shape[1]; }
  template <typename T = std::int32_t>
  [[nodiscard]] T* host(std::int64_t row = 0) const {
    return static_cast<T*>(
        static_cast<void*>(static_cast<std::int32_t*>(host_.view().data) + row * columns()));
  }
  /// The first rows, on the device.
  [[nodiscard]] TensorView matrix(std::int64_t rows) const;
  [[nodiscard]] TensorView vector(std::int64_t rows) const;

  void upload(std::int64_t rows, std::int64_t columns, const Context& context) const;
  void download(std::int64_t rows, std::int64_t columns, const Context& context) const;

 private:
  ops::Tensor host_;
  ops::Tensor device_;
};

class Runner {
 public:
  Runner(const models::Model& model, const models::DecoderOptions& options, int max_sequences,
         int max_logprobs, const Context& context);

  /// One result for each query. Its token is kNoToken if there was none to choose.
  std::vector<TokenLogprobs> run(std::span<const Chunk> chunks, std::span<const Query> queries);

 private:
  models::Batch stage_batch(std::span<const Chunk> chunks);
  void stage_queries(std::span<const Query> queries);
  void answer(std::span<const Query> queries, std::vector<TokenLogprobs>& results);

  Device device_;
  Context context_;
  models::Decoder decoder_;
  Staged tokens_, positions_, cu_seqlens_, lengths_, page_table_;
  Staged query_tokens_, settings_, adjustments_;
  Staged sampled_, logprobs_, top_tokens_, top_logprobs_;
};

}  // namespace fulmen::engine
