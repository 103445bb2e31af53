// Asks L2 for a block's first keys and values, which keeps memory busy while the kernel before ends
// and this one plans. The lengths and pages may still be changing, so they are read past L1, and
// serve for nothing but this guess.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/paged/call.cuh"

namespace fulmen::kernels::cuda {

/// The source must be `chunked`.
FULMEN_DEVICE void prefetch_row(const RowSource& source, int batch, int row, int head) {
  prefetch_bytes(source.at(batch, row, head), source.row_bytes);
}

FULMEN_DEVICE Range guess_keys(const PagedPlan& plan, int sequence) {
  const PageTable& table = plan.table;
  const int length =
      clamped(__ldcg(table.lengths.data + sequence * table.lengths.stride), 0, table.capacity);
  return {static_cast<int>(max<std::int64_t>(length - 1 - plan.problem.window_left, 0)), length};
}

/// Takes every `step`-th of the `wanted` keys, if it is among `keys`.
FULMEN_DEVICE void prefetch_keys(const PagedCall& call, int sequence, int kv_head, Range keys,
                                 Range wanted, int step) {
  const PagedPlan& plan = call.plan;
  for (int key = wanted.begin; key < min(wanted.end, plan.table.capacity); key += step) {
    const int entry = __ldcg(plan.entry_of(sequence, key));
    if (key < keys.begin || key >= keys.end) continue;
    const int page = clamped(entry, 0, plan.table.pages - 1);
    prefetch_row(call.k, page, key % plan.page_size, kv_head);
    if (call.v.tensor.data != call.k.tensor.data)
      prefetch_row(call.v, page, key % plan.page_size, kv_head);
  }
}

/// For the share that the schedule gives the block if all sequences are about as long.
FULMEN_DEVICE void prefetch_first_keys(const PagedCall& call, int thread, int threads) {
  const PagedPlan& plan = call.plan;
  const int batch = plan.problem.batch;
  const int share = static_cast<int>(blockIdx.x) / plan.kv_heads;
  if (thread >= call.early_keys || share >= plan.shares || batch == 0) return;
  const Range blocks = plan.blocks_of(guess_keys(plan, 0));
  const int share_size = (batch * blocks.size() + plan.shares - 1) / plan.shares;
  const int sequence = share * share_size / blocks.size();
  if (sequence >= batch) return;
  const int first = (blocks.begin + share * share_size - sequence * blocks.size())
                    << plan.key_shift;
  const int count = min(call.early_keys, min(share_size, blocks.size()) << plan.key_shift);
  prefetch_keys(call, sequence, static_cast<int>(blockIdx.x) % plan.kv_heads,
                guess_keys(plan, sequence), {first + thread, first + count}, threads);
}

}  // namespace fulmen::kernels::cuda
