// LoRA's shrink and expand, in the same tasks as on a GPU.
#include "kernels/cpu/layers/lora.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kTokens = LoraTile::kTokens;
static_assert(kTokens % kMaxLanes == 0, "a tile's tokens fill whole vectors");

int tokens_in(const LoraTile& tile) {
  return static_cast<int>(std::ranges::count_if(tile.tokens, [](int token) { return token >= 0; }));
}

Elements weights_at(const LoraParams& params, std::int64_t index, int size) {
  const DType dtype = params.weights.dtype;
  return {static_cast<std::byte*>(params.weights.data) + index * size_of(dtype), 1, size, dtype};
}

void shrink(const Isa& isa, const LoraParams& params, const LoraParams::ShrinkTask& task) {
  const LoraTile& tile = params.tiles[task.tile];
  const int ranks =
      min(params.term(tile.slot, task.segment).rank - task.first_rank, LoraParams::kTaskRanks);
  if (ranks <= 0) return;
  const int first = task.split * LoraParams::kSplitInputs;
  const Range inputs{first, min(first + LoraParams::kSplitInputs, params.shape.inputs)};
  const int count = tokens_in(tile);
  Scratch scratch;
  const Tile x = scratch.tile(kTokens, inputs.size());
  const Tile sums = scratch.tile(kTokens, LoraParams::kTaskRanks);
  std::fill_n(sums.data, kTokens * sums.stride, 0.0F);
  for (int i = 0; i < count; ++i) {
    isa.load(elements_at(params.x, 0, tile.tokens[i], inputs), x.row(i));
  }
  const Elements a = weights_at(
      params, params.a_row(tile.slot, task.segment, task.first_rank) + first, inputs.size());
  isa.dot_streamed({x, {a, params.shape.inputs, ranks, ranks}, sums, count});
  for (int i = 0; i < count; ++i) {
    std::copy_n(sums.row(i), ranks,
                params.shrunk_at(task.split, tile.tokens[i], task.segment) + task.first_rank);
  }
}

/// Adds to a row of `values` for each of the tile's tokens. The product has those as its columns.
void add_term(const Isa& isa, const LoraParams& params, const LoraParams::ExpandTask& task,
              Scratch& scratch, Tile values) {
  const LoraTile& tile = params.tiles[task.tile];
  const LoraTerm term = params.term(tile.slot, task.segment);
  if (term.rank == 0) return;
  const int count = tokens_in(tile);
  const int width = task.columns.size();
  const Tile shrunk = scratch.tile(term.rank, kTokens);
  std::fill_n(shrunk.data, term.rank * shrunk.stride, 0.0F);
  for (int split = 0; split < params.splits(); ++split) {
    for (int i = 0; i < count; ++i) {
      const float* part = params.shrunk_at(split, tile.tokens[i], task.segment);
      for (int rank = 0; rank < term.rank; ++rank) shrunk.row(rank)[i] += part[rank];
    }
  }
  const Tile b{scratch.tile(1, width * term.rank).data, term.rank};
  isa.load(weights_at(params, params.b_row(tile.slot, task.segment, term.rank, task.columns.begin),
                      width * term.rank),
           b.data);
  const Tile sums = scratch.tile(width, kTokens);
  isa.multiply({b, shrunk, sums, width, count, term.rank});
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < width; ++j) values.row(i)[j] += term.scale * sums.row(j)[i];
  }
}

void expand(const Isa& isa, const LoraParams& params, const LoraParams::ExpandTask& task) {
  const LoraTile& tile = params.tiles[task.tile];
  const bool activates = params.activation != Activation::kNone;
  if (!activates && params.term(tile.slot, task.segment).rank == 0) return;
  const int count = tokens_in(tile);
  Scratch scratch;
  std::array<Tile, 2> values;
  for (int half = 0; half < params.halves(); ++half) {
    const LoraParams::ExpandTask own = params.in_half(task, half);
    values[half] = scratch.tile(kTokens, own.columns.size());
    for (int i = 0; i < count; ++i) {
      isa.load(elements_at(params.sums, 0, tile.tokens[i], own.columns), values[half].row(i));
    }
    add_term(isa, params, own, scratch, values[half]);
  }
  for (int i = 0; i < count; ++i) {
    float* row = values[0].row(i);
    if (activates) {
      isa.activate(params.activation, row, values[params.halves() - 1].row(i), task.columns.size());
    }
    isa.store(row, 1, elements_at(params.out, 0, tile.tokens[i], task.columns));
  }
}

}  // namespace

void lora(const LoraParams& params, int threads) {
  const Isa& isa = current_isa();
  const double cost = static_cast<double>(params.tile_count) * kCostPerElement * params.rank;
  parallel_for(params.shrink_tasks(),
               useful_threads(cost * params.shape.inputs * params.shape.segments, threads),
               [&](std::int64_t index) {
                 [[maybe_unused]] const FlushDenormals mode;
                 shrink(isa, params, params.shrink_task(static_cast<int>(index)));
               });
  parallel_for(params.expand_tasks(), useful_threads(cost * params.shape.outputs(), threads),
               [&](std::int64_t index) {
                 [[maybe_unused]] const FlushDenormals mode;
                 expand(isa, params, params.expand_task(static_cast<int>(index)));
               });
}

}  // namespace fulmen::kernels::cpu
