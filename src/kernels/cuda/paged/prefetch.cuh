// Asks L2 for a block's first keys and values, which keeps memory busy while the kernel before ends
// and this one plans. The lengths and pages may still be changing, so they are read past L1, and
// serve for nothing but this guess.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/warp.cuh"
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

/// Where a share starts, and its size in blocks.
struct ShareGuess {
  int sequence, block, size;
};

inline constexpr int kMostGuessedSequences = 32 * 32;

/// Where the schedule starts a share if every sequence is a decode step. The whole warp calls it.
/// It finds the run of 32 sequences, and then the sequence. Every block reads the same few lines,
/// so each load takes a whole one.
FULMEN_DEVICE ShareGuess guess_share(const PagedPlan& plan, int share) {
  const int batch = plan.problem.batch;
  const int lane = lane_index();
  const auto size_in = [&](int run) -> unsigned {
    const int sequence = 32 * run + lane;
    const int size = plan.blocks_of(guess_keys(plan, min(sequence, batch - 1))).size();
    return sequence < batch ? plan.item_cost + size : 0;
  };
  const unsigned first = size_in(0);
  unsigned size = warp_fold(first, plus<unsigned>) * (lane == 0 ? 1 : 0);
#pragma unroll 4
  for (int run = 1; 32 * run < batch; ++run) {
    const unsigned sum = warp_fold(size_in(run), plus<unsigned>);
    if (lane == run) size = sum;
  }
  unsigned end = warp_scan(size, plus<unsigned>);
  const int share_size =
      plan.share_size(min<unsigned>(__shfl_sync(kWholeWarp, end, 31), kMostPagedWork));
  unsigned position = share * share_size;
  // Gives the lane that holds the position, and counts that from the lane's start.
  const auto descend = [&] {
    const int holder = __popc(__ballot_sync(kWholeWarp, end <= position));
    position -= __shfl_sync(kWholeWarp, end - size, holder);
    return holder;
  };
  const int run = descend();
  size = run == 0 ? first : size_in(run);
  end = warp_scan(size, plus<unsigned>);
  const int sequence = 32 * run + descend();
  const unsigned block = position - min<unsigned>(position, plan.item_cost);
  return {sequence, static_cast<int>(min<unsigned>(block, plan.table.capacity >> plan.key_shift)),
          share_size};
}

/// Whole warps call it.
FULMEN_DEVICE void prefetch_first_keys(const PagedCall& call, int thread, int threads) {
  const PagedPlan& plan = call.plan;
  const int share = static_cast<int>(blockIdx.x) / plan.kv_heads;
  if (thread / 32 * 32 >= call.early_keys || share >= plan.shares) return;
  if (plan.problem.batch == 0 || plan.problem.batch > kMostGuessedSequences) return;
  const auto [sequence, block, size] = guess_share(plan, share);
  if (sequence >= plan.problem.batch) return;
  const Range keys = guess_keys(plan, sequence);
  const int first = (plan.blocks_of(keys).begin + block) << plan.key_shift;
  const int count = min(call.early_keys, min(size, call.early_keys) << plan.key_shift);
  prefetch_keys(call, sequence, static_cast<int>(blockIdx.x) % plan.kv_heads, keys,
                {first + thread, first + count}, threads);
}

}  // namespace fulmen::kernels::cuda
