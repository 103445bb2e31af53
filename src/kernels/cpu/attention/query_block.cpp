#include "kernels/cpu/attention/query_block.h"

#include <algorithm>
#include <cmath>

namespace fulmen::kernels::cpu {
namespace {

/// Adds a sink to the sum of a row. Returns what the row's output must be multiplied by.
float add_sink(float sink, float& max, float& sum) {
  if (sink == -kInfinity) return 1;
  const float raised = kernels::max(max, sink);
  const float kept = std::exp(max - raised);
  sum = kept * sum + std::exp(sink - raised);
  max = raised;
  return kept;
}

}  // namespace

int choose_block_rows(const AttentionProblem& problem, int threads) {
  constexpr int kMaxBlockRows = 32 * kStripRows;
  constexpr std::int64_t kTasksPerThread = 4;
  if (threads == 1) return kMaxBlockRows;
  const std::int64_t rows = std::int64_t{problem.tensor_batch()} * problem.q_rows * problem.heads;
  const std::int64_t strips = rows / (kTasksPerThread * threads * kStripRows);
  return static_cast<int>(std::clamp<std::int64_t>(strips * kStripRows, kStripRows, kMaxBlockRows));
}

RunningSoftmax running_softmax(Scratch& scratch, int rows, int head_dim) {
  return {scratch.array<float>(rows), scratch.array<float>(rows), scratch.tile(rows, head_dim),
          head_dim};
}

void clear(const RunningSoftmax& running, int rows) {
  std::fill(running.out.row(0), running.out.row(rows), 0.0F);
  std::fill_n(running.max, rows, -kInfinity);
  std::fill_n(running.sum, rows, 0.0F);
}

QueryBlock QueryBlock::in(Scratch& scratch, int count, int head_dim, int value_dim) {
  return {count,
          scratch.array<HeadGroup::Row>(count),
          scratch.array<Range>(count),
          scratch.tile(count, head_dim),
          head_dim,
          running_softmax(scratch, count, value_dim)};
}

void QueryBlock::load(const Isa& isa, const HeadGroup& group, const HeadTensor& from,
                      std::int64_t first_row) const {
  group.list_rows(first_row, count, rows, visible);
  group.load_queries(isa, from, rows, count, q);
}

void QueryBlock::store(const Isa& isa, const HeadGroup& group, const ScoreMod& mod,
                       const HeadTensor& out, const RowTensor& lse, float factor) const {
  const HeadGroup values = group.with_dim(running.head_dim);
  for (int i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) prefetch(values.at(out, rows[i + kPrefetchDistance]));
    float max = running.max[i];
    float sum = running.sum[i];
    // A row with no key may have gathered 0 * NaN from the keys of its strip's other rows.
    const bool empty = sum == 0;
    if (empty) std::fill_n(running.out.row(i), running.head_dim, 0.0F);
    const float kept = mod.has_sinks() ? add_sink(mod.sink(rows[i].head), max, sum) : 1;
    isa.store(running.out.row(i), empty ? 1 : factor * kept / sum, values.at(out, rows[i]));
    if (lse.data != nullptr) group.at(lse, rows[i]) = max + std::log(sum);
  }
}

}  // namespace fulmen::kernels::cpu
