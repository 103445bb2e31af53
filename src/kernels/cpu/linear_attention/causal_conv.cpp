// A task takes one sequence through some of the channels, with its last rows in a ring.
#include <algorithm>
#include <array>

#include "kernels/cpu/linear_attention/linear_attention.h"
#include "kernels/cpu/linear_attention/vectors.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kTaskChannels = 512;

void convolve(const CausalConvParams& params, int sequence, Range channels) {
  const Isa& isa = current_isa();
  const Span span = params.sequences.at(sequence);
  const int size = round_up(channels.size(), isa.lanes);
  const int past = params.width - 1;
  const auto at = [&](const HeadTensor& tensor, int batch, int row) {
    return vector_at(tensor, batch, row, 0, channels);
  };
  Scratch scratch;
  const Tile taps = scratch.tile(params.width, size);
  const Tile ring = scratch.tile(params.width, size);
  float* sum = scratch.array<float>(size);

  if (sequence >= params.sequences.count) {
    std::fill_n(sum, size, 0.0F);
    for (int row = span.rows.begin; row < span.rows.end; ++row) {
      isa.store(sum, 1, at(params.out, span.batch, row));
    }
    return;
  }

  std::array<float*, kMaxConvWidth> window{};  // Oldest first.
  for (int j = 0; j <= past; ++j) {
    isa.load(at(params.weight, 0, j), taps.row(j));
    window[j] = ring.row(j);
    std::fill_n(window[j], size, 0.0F);
  }
  if (const int slot = params.initial.slot_of(sequence); slot >= 0) {
    for (int j = 0; j < past; ++j) isa.load(at(params.initial.tensor, slot, j), window[j]);
  }
  for (int row = span.rows.begin; row < span.rows.end; ++row) {
    isa.load(at(params.x, span.batch, row), window[past]);
    for (int j = 0; j <= past; ++j) {
      isa.multiply_add(1, window[j], taps.row(j), j > 0 ? sum : nullptr, size, sum);
    }
    isa.activate(Activation::kSilu, sum, nullptr, size);
    isa.store(sum, 1, at(params.out, span.batch, row));
    std::rotate(window.begin(), window.begin() + 1, window.begin() + params.width);
  }
  if (const int slot = params.final.slot_of(sequence); slot >= 0) {
    for (int j = 0; j < past; ++j) isa.store(window[j], 1, at(params.final.tensor, slot, j));
  }
}

}  // namespace

void causal_conv_silu(const CausalConvParams& params, int threads) {
  const Sequences& sequences = params.sequences;
  const std::int64_t parts = ceil_div(params.channels, kTaskChannels);
  const double cost = kCostPerElement * sequences.batch() * sequences.rows * params.channels;
  parallel_for(sequences.spans() * parts, useful_threads(cost, threads), [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const int first = static_cast<int>(task % parts) * kTaskChannels;
    convolve(params, static_cast<int>(task / parts),
             {first, min(first + kTaskChannels, params.channels)});
  });
}

}  // namespace fulmen::kernels::cpu
