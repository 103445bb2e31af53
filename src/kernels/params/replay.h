// The contract of the kernels that take recurrent states through the tokens that a step with drafts
// has accepted. One call serves many layers, and gives the bits that decoding would have.
//
// All tensors are dense. Nothing on the device is checked: it comes from the engine's own kernels.
#pragma once

#include <cstddef>

#include "kernels/params/linear_attention.h"

namespace fulmen::kernels {

/// One sequence's work. Only 32-bit members, so that rows travel in an int32 tensor.
struct ReplayRow {
  std::int32_t initial_slot = -1;
  std::int32_t final_slot = -1;
  /// Gets the state after `snapshot_tokens`, unless there are none. It is neither of the others.
  std::int32_t snapshot_slot = -1;
  std::int32_t snapshot_tokens = 0;
  std::int32_t first_token = 0;
  std::int32_t tokens = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE bool has_snapshot() const {
    return snapshot_slot >= 0 && snapshot_tokens > 0;
  }
};

struct ReplayedLayer {
  std::byte* projected = nullptr;  ///< A row for each token, which starts with the channels.
  std::byte* convolved = nullptr;  ///< [tokens, channels]: q, k and v.
  float* gates = nullptr;          ///< [tokens, 2 * heads]: beta, and then the decay.
  const float* log_rates = nullptr;
  const float* gate_biases = nullptr;
  std::byte* convolution = nullptr;  ///< [slots, past, channels]
  float* memory = nullptr;           ///< [slots, heads, key_dim, value_dim]
};

struct ReplayParams {
  /// They fit the 4 KB of a kernel's parameters.
  static constexpr int kMostLayers = 64;

  int sequences = 0;
  const ReplayRow* rows = nullptr;
  DType dtype = DType::kFloat32;
  int element_bytes = 0;
  int slots = 0;
  int key_heads = 0, key_dim = 0, heads = 0, value_dim = 0;
  int past = 0;
  int projected_columns = 0;
  int layer_count = 0;
  ReplayedLayer layers[kMostLayers];  // NOLINT(modernize-avoid-c-arrays): device code indexes it.

  [[nodiscard]] FULMEN_HOST_DEVICE int channels() const {
    return 2 * key_heads * key_dim + heads * value_dim;
  }

  /// With the row's tokens as its only sequence.
  [[nodiscard]] FULMEN_HOST_DEVICE DeltaProblem problem_of(const ReplayedLayer& layer,
                                                           const ReplayRow& row) const {
    const auto part = [&](int column, int dim) {
      const std::int64_t first = std::int64_t{row.first_token} * channels() + column;
      return HeadTensor{layer.convolved + first * element_bytes, 0, channels(), dim, 1, dtype};
    };
    const auto gate = [&](int column) {
      return HeadTensor{layer.gates + std::int64_t{row.first_token} * 2 * heads + column, 0,
                        std::int64_t{2} * heads, 1};
    };
    const int keys = key_heads * key_dim;
    const std::int64_t state = std::int64_t{key_dim} * value_dim;
    return {.sequences = {1, row.tokens, {}},
            .heads = heads,
            .key_heads = key_heads,
            .key_dim = key_dim,
            .value_dim = value_dim,
            .normalize_qk = true,
            .log_rates = layer.log_rates,
            .gate_biases = layer.gate_biases,
            .inputs = {part(0, key_dim), part(keys, key_dim), part(2 * keys, value_dim),
                       gate(heads), gate(0)},
            .initial = {{layer.memory, heads * state, state, value_dim}, slots, {}}};
  }

  /// Moves one channel of the convolution's window on. T has the size of an element.
  template <typename T>
  FULMEN_HOST_DEVICE void slide(const ReplayedLayer& layer, const ReplayRow& row,
                                int channel) const {
    const auto state = [&](int slot, int index) -> T& {
      return reinterpret_cast<T*>(
          layer.convolution)[(std::int64_t{slot} * past + index) * channels() + channel];
    };
    const T* inputs = reinterpret_cast<const T*>(layer.projected) + channel;
    // From the oldest on, so that a window may replace itself.
    const auto write = [&](int slot, int tokens) {
      for (int index = 0; index < past; ++index) {
        const int token = tokens - past + index;
        state(slot, index) = token >= 0
                                 ? inputs[std::int64_t{row.first_token + token} * projected_columns]
                                 : state(row.initial_slot, tokens + index);
      }
    };
    if (row.has_snapshot()) write(row.snapshot_slot, row.snapshot_tokens);
    write(row.final_slot, row.tokens);
  }
};

}  // namespace fulmen::kernels
