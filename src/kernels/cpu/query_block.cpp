#include "kernels/cpu/query_block.h"

#include <algorithm>
#include <cmath>

namespace fulmen::kernels::cpu {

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

QueryBlock QueryBlock::in(Scratch& scratch, int count, int head_dim) {
  return {count, scratch.array<HeadGroup::Row>(count), scratch.array<Range>(count),
          scratch.tile(count, head_dim), running_softmax(scratch, count, head_dim)};
}

void QueryBlock::load(const Isa& isa, const HeadGroup& group, const HeadTensor& from,
                      std::int64_t first_row) const {
  group.list_rows(first_row, count, rows, visible);
  group.load_queries(isa, from, rows, count, q);
}

void QueryBlock::store(const Isa& isa, const HeadGroup& group, const HeadTensor& out,
                       const RowTensor& lse, float factor) const {
  for (int i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) prefetch(group.at(out, rows[i + kPrefetchDistance]));
    // A row with no key may have gathered 0 * NaN from the keys of its strip's other rows.
    const bool empty = running.sum[i] == 0;
    if (empty) std::fill_n(running.out.row(i), running.head_dim, 0.0F);
    isa.store(running.out.row(i), empty ? 1 : factor / running.sum[i], group.at(out, rows[i]));
    if (lse.data != nullptr) group.at(lse, rows[i]) = running.max[i] + std::log(running.sum[i]);
  }
}

}  // namespace fulmen::kernels::cpu
