// Split-KV: cuts paged attention into work items, from lengths that only the GPU knows.
//
// A row is one head of one token, and a tile is some rows that read the same key/value head.
// Tiles are of two kinds:
//
// Shared: decode steps, which only stream their keys. Their blocks of keys are laid end to end,
// with a gap before each tile for what starting it costs, and cut into equal shares. A worker takes
// one share of one head, so all take the same time, and the heads of a page are read together. A
// tile that a cut goes through leaves partial results, which a second kernel merges.
//
// Whole: prefill. Workers take these from a counter when their share is done, dearest first.
//
// In the invariant mode a row's keys are always summed split by split, with splits at fixed
// positions, and cuts move to the next split. Who merges the splits together then makes no
// difference.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/tile_scheduler.h"
#include "kernels/divisor.h"
#include "kernels/pages.h"

namespace fulmen::kernels::cuda {

inline constexpr int kPagedTileRows = 128;
/// Counts of blocks and tiles stop here, so that they fit an int whatever the offsets hold.
inline constexpr int kMostPagedWork = (1 << 30) - 1;

/// The rows of a kernel's tile, and the sequences that it takes, by their rows for each key/value
/// head. It leaves the others to another kernel.
struct PagedRows {
  int tile = kPagedTileRows;
  int least = 0;
  int most = kMostPagedWork;
  /// What starting and finishing a work item costs the kernel, in blocks of keys.
  int item_cost = 0;
};

/// The invariant mode's split around a key. Splits have 512 keys up to position 16,384, and then
/// double with the position, so that a long sequence has few of them.
class Split {
 public:
  FULMEN_HOST_DEVICE explicit Split(int key) : scaled_(key >> kLeastShift) {
    for (; scaled_ >= 2 * kPerOctave; scaled_ /= 2) ++octave_;
  }

  static FULMEN_HOST_DEVICE int start_of(int index) {
    const int octave = max(index / kPerOctave - 1, 0);
    return (index - octave * kPerOctave) << (octave + kLeastShift);
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int index() const { return octave_ * kPerOctave + scaled_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int end() const {
    return (scaled_ + 1) << (octave_ + kLeastShift);
  }

 private:
  static constexpr int kLeastShift = 9;
  static constexpr int kPerOctave = 16;
  int scaled_;
  int octave_ = 0;
};

/// Where a tile's rows lie in q's shape.
struct TileRows {
  int batch = 0;
  int q_start = 0;
  int first = 0;  ///< Among the sequence's tokens x heads of a group.
  int count = 0;
  bool spare = false;  ///< Outside all packed sequences.
};

/// Some blocks of keys, for one tile.
struct WorkItem {
  Sequence sequence;
  TileRows rows;
  int index = 0;  ///< The sequence's.
  int kv_head = 0;
  Range keys;     ///< Those that may be read. The rest of a block counts as zeros.
  Range blocks;   ///< None ends the work.
  int slot = -1;  ///< Where its first partial result goes, if the tile is cut.
  bool read_once = false;
};

/// A tile that is cut. Each head of it has `count` partial results; 0 means no task.
struct MergeTask {
  TileRows rows;
  int slot = 0;
  int count = 0;
};

/// So much work of each kind, for one key/value head.
struct PagedWork {
  int shared_blocks;
  int whole_tiles;

  [[nodiscard]] FULMEN_HOST_DEVICE PagedWork plus(PagedWork other) const {
    return {min(shared_blocks + other.shared_blocks, int{kMostPagedWork}),
            min(whole_tiles + other.whole_tiles, int{kMostPagedWork})};
  }
};

struct PagedSequence {
  Sequence sequence;
  Range keys, blocks;
  PagedWork work;
};

/// What the host settles, from shapes alone.
struct PagedPlan {
  AttentionProblem problem;
  PageTable table;
  int key_shift;  ///< log2 of the keys in a block.
  bool invariant;
  Divisor page_size, kv_heads, group, tile_rows;
  Range taken_rows;
  int item_cost;
  int workers;
  Divisor shares;
  int slot_rows;    ///< The most rows of a shared tile.
  int share_slots;  ///< Slots for partial results, for each share.
  /// With too few tiles to fill the GPU, chunks over a long prefix are shared too.
  bool shares_chunks;
  /// Whether there is a MergeTask for each sequence, as they are fewer, or one for each share.
  bool tasks_by_sequence;

  PagedPlan(const PagedAttentionParams& params, int block_shift, int worker_count,
            PagedRows rows = {})
      : problem(params.problem),
        table(params.cache.table),
        key_shift(block_shift),
        invariant(params.batch_invariant),
        page_size(table.page_size),
        kv_heads(problem.kv_heads),
        group(problem.heads / problem.kv_heads),
        tile_rows(rows.tile),
        taken_rows{rows.least, rows.most + 1},
        item_cost(rows.item_cost),
        workers(worker_count),
        shares(max(workers / problem.kv_heads, 1)),
        slot_rows(min(most_rows(), invariant ? clamped<int>(group, 16, rows.tile) : rows.tile)),
        share_slots(invariant ? Split(max(table.capacity - 1, 0)).index() + 1 : 2),
        shares_chunks(!invariant && all_rows() < std::int64_t{2} * workers * rows.tile),
        tasks_by_sequence(!problem.packed() && !may_have_whole_tiles() && problem.batch < shares) {}

  [[nodiscard]] int most_rows() const { return min(problem.q_rows * group, taken_rows.end - 1); }
  [[nodiscard]] std::int64_t all_rows() const {
    return std::int64_t{problem.tensor_batch()} * problem.q_rows * problem.heads;
  }
  [[nodiscard]] bool may_have_whole_tiles() const { return most_rows() > slot_rows; }
  [[nodiscard]] bool may_cut_tiles() const {
    return shares > 1 && (problem.packed() || shares_chunks || !may_have_whole_tiles());
  }

  [[nodiscard]] int task_count() const { return tasks_by_sequence ? problem.batch : shares; }
  [[nodiscard]] int slot_count() const {
    return share_slots * (invariant ? min<int>(shares, sequence_count(problem)) : shares);
  }

  /// Of so many shared blocks. Sequences that are all alike stay whole where that costs little.
  [[nodiscard]] FULMEN_HOST_DEVICE int share_size(int total) const {
    const int even = max((total + shares - 1) / shares, 1);
    if (problem.batch == 0 || total % problem.batch != 0) return even;
    const int whole = total / problem.batch * ((problem.batch + shares - 1) / shares);
    return whole >= even && whole - even <= min(2 * item_cost, even / 16) ? whole : even;
  }

  /// The table's entry for a key below the capacity.
  [[nodiscard]] FULMEN_HOST_DEVICE const std::int32_t* entry_of(int sequence, int key) const {
    return table.entries + sequence * table.sequence_stride + key / page_size * table.entry_stride;
  }

  /// Queries that see nothing still get a block, so that their zeros are written.
  [[nodiscard]] FULMEN_HOST_DEVICE Range blocks_of(Range keys) const {
    if (keys.empty()) return {0, 1};
    return {keys.begin >> key_shift, ((keys.end - 1) >> key_shift) + 1};
  }

  [[nodiscard]] FULMEN_HOST_DEVICE Split split_of(int block) const {
    return Split(block << key_shift);
  }

  /// Where the sum that has reached `key` is next put away, in a work item whose keys stop at
  /// `end`.
  [[nodiscard]] FULMEN_HOST_DEVICE int end_of_split(int key, int end) const {
    return invariant ? min(Split(key).end(), end) : end;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE PagedSequence at(int index) const {
    const Sequence sequence = paged_sequence_at(problem, table, index);
    const Range keys = sequence.keys_seen_by_any({0, sequence.q_len});
    const Range blocks = blocks_of(keys);
    const int rows = sequence.q_len * group;
    if (rows < taken_rows.begin || rows >= taken_rows.end) return {sequence, keys, blocks, {}};
    const int tiles = (rows + tile_rows - 1) / tile_rows;
    if (rows > slot_rows && !(shares_chunks && sequence.q_len <= keys.size() / 4)) {
      return {sequence, keys, blocks, {0, tiles}};
    }
    const auto all =
        min<std::int64_t>(std::int64_t{tiles} * (item_cost + blocks.size()), kMostPagedWork);
    return {sequence, keys, blocks, {static_cast<int>(all), 0}};
  }

  /// With no schedule: one of so many equal parts of the keys of a sequence that has a single tile.
  [[nodiscard]] FULMEN_HOST_DEVICE WorkItem part_of(int index, int kv_head, int part,
                                                    Divisor parts) const {
    WorkItem item = tile_of(index, kv_head);
    item.blocks = share_of(item.blocks, part, parts);
    return item;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE WorkItem tile_of(int index, int kv_head) const {
    WorkItem item;
    const Sequence& sequence = item.sequence = paged_sequence_at(problem, table, index);
    item.rows = {sequence.batch, sequence.q_start, 0, sequence.q_len * group,
                 index >= problem.batch};
    item.index = index;
    item.kv_head = kv_head;
    item.keys = sequence.keys_seen_by_any({0, sequence.q_len});
    item.blocks = blocks_of(item.keys);
    item.read_once = true;
    return item;
  }

  /// For the invariant mode with tasks by sequence: such a tile's keys in one of the table's
  /// splits. That may be no block at all.
  [[nodiscard]] FULMEN_HOST_DEVICE WorkItem split_item(WorkItem whole, int split,
                                                       MergeTask* tasks) const {
    const Range all = whole.blocks;
    const int first = split_of(all.begin).index();
    const int count = split_of(all.end - 1).index() - first + 1;
    const MergeTask task{whole.rows, whole.index * share_slots, count > 1 ? count : 0};
    if (split == 0 && whole.kv_head == 0) tasks[whole.index] = task;
    whole.blocks = {max(all.begin, Split::start_of(split) >> key_shift),
                    min(all.end, Split::start_of(split + 1) >> key_shift)};
    if (count > 1) whole.slot = task.slot + split - first;
    return whole;
  }

  static FULMEN_HOST_DEVICE Range share_of(Range all, int part, Divisor parts) {
    return {all.begin + all.size() * part / parts, all.begin + all.size() * (part + 1) / parts};
  }
};

/// One worker's way through its work items. Every worker first adds up all the sequences for
/// itself, which takes less time than a kernel that did it once.
class SplitKvScheduler {
 public:
  /// The sequences are added up in this many runs, one for each lane of a warp.
  static constexpr int kRuns = 32;

  static FULMEN_HOST_DEVICE PagedWork work_of_run(const PagedPlan& plan, int run) {
    const int end = min((run + 1) * run_length(plan), sequence_count(plan.problem));
    PagedWork work{};
    for (int index = run * run_length(plan); index < end; ++index) {
      work = work.plus(plan.at(index).work);
    }
    return work;
  }

  /// Sets the work of all runs up to and with this one.
  FULMEN_HOST_DEVICE void set_total(int run, PagedWork total) { totals_[run] = total; }

  FULMEN_HOST_DEVICE void start(const PagedPlan& plan, int worker) {
    share_size_ = plan.share_size(totals_[kRuns - 1].shared_blocks);
    item_ = worker - plan.workers;
    position_ = end_ = 0;
    sharing_ = true;
  }

  /// Gives the worker's next work item of a shared tile, while there is one.
  FULMEN_HOST_DEVICE WorkItem next_in_share(const PagedPlan& plan, MergeTask* tasks) {
    while (sharing_) {
      if (position_ == end_) {
        open_share(plan, tasks);
      } else if (const WorkItem item = next_shared(plan, tasks); !item.blocks.empty()) {
        return item;
      }
    }
    return {};
  }

  /// The same, and then whole tiles. take() gives 0, 1, 2, ... over all workers.
  template <typename Take>
  FULMEN_HOST_DEVICE WorkItem next(const PagedPlan& plan, MergeTask* tasks, const Take& take) {
    if (const WorkItem item = next_in_share(plan, tasks); !item.blocks.empty()) return item;
    const int tiles = min(totals_[kRuns - 1].whole_tiles, kMostPagedWork / plan.kv_heads);
    if (tiles == 0) return {};
    const int taken = take();
    return taken < tiles * plan.kv_heads ? whole_tile(plan, taken) : WorkItem{};
  }

 private:
  static FULMEN_HOST_DEVICE int run_length(const PagedPlan& plan) {
    return ceil_div(sequence_count(plan.problem), int{kRuns});
  }

  FULMEN_HOST_DEVICE int count_of(PagedWork work) const {
    return sharing_ ? work.shared_blocks : work.whole_tiles;
  }

  FULMEN_HOST_DEVICE void open_share(const PagedPlan& plan, MergeTask* tasks) {
    item_ += plan.workers;
    index_ = start_ = 0;
    found_.work = {};
    const int share = item_ / plan.kv_heads;
    sharing_ = share < plan.shares;
    if (!sharing_) return;
    const int total = totals_[kRuns - 1].shared_blocks;
    position_ = min(share * share_size_, total);
    end_ = min(position_ + share_size_, total);
    if (!plan.tasks_by_sequence && item_ % plan.kv_heads == 0) tasks[share].count = 0;
  }

  /// Moves on to the sequence that holds a shared block, or a whole tile.
  FULMEN_HOST_DEVICE const PagedSequence& seek(const PagedPlan& plan, int position) {
    if (position < start_ + count_of(found_.work)) return found_;
    int run = 0;
    for (int step = kRuns / 2; step > 0; step /= 2) {
      if (count_of(totals_[run + step - 1]) <= position) run += step;
    }
    if (run * run_length(plan) > index_) {
      index_ = run * run_length(plan);
      start_ = count_of(totals_[run - 1]);
    }
    for (;; ++index_) {
      found_ = plan.at(index_);
      if (position < start_ + count_of(found_.work)) return found_;
      start_ += count_of(found_.work);
    }
  }

  FULMEN_HOST_DEVICE WorkItem item_of(const PagedPlan& plan, int tile, int kv_head) const {
    const Sequence& sequence = found_.sequence;
    const int first = tile * plan.tile_rows;
    const int count = min<int>(sequence.q_len * plan.group - first, plan.tile_rows);
    WorkItem item;
    item.sequence = sequence;
    item.rows = {sequence.batch, sequence.q_start, first, count, index_ >= plan.problem.batch};
    item.index = index_;
    item.keys = found_.keys;
    item.kv_head = kv_head;
    item.read_once = count == sequence.q_len * plan.group;
    return item;
  }

  FULMEN_HOST_DEVICE WorkItem next_shared(const PagedPlan& plan, MergeTask* tasks) {
    const PagedSequence& found = seek(plan, position_);
    const Range all = found.blocks;
    const int stride = plan.item_cost + all.size();
    const int tile = position_ - start_ < stride ? 0 : (position_ - start_) / stride;
    const int tile_start = start_ + tile * stride + plan.item_cost;
    position_ = clamped(tile_start, position_, end_);
    if (position_ == end_) return {};
    const int tile_end = min(tile_start + all.size(), int{kMostPagedWork});
    const int stop = min(tile_end, end_);
    WorkItem item = item_of(plan, tile, item_ % plan.kv_heads);
    item.blocks = {all.begin + position_ - tile_start, all.begin + stop - tile_start};
    const bool first = position_ == tile_start;
    position_ = stop;
    if (first && stop == tile_end) {
      if (plan.tasks_by_sequence && item.kv_head == 0) tasks[index_].count = 0;
      return item;
    }

    const int first_share = tile_start / share_size_;
    // In the invariant mode a shared sequence has one tile, so both numbers rise from tile to tile.
    const int place = plan.invariant ? min(first_share, index_) : first_share;
    MergeTask task{item.rows, place * plan.share_slots,
                   (tile_end - 1) / share_size_ - first_share + 1};
    item.slot = task.slot + item_ / plan.kv_heads - first_share;
    if (plan.invariant) {
      const auto aligned = [&](int block) {
        return min(plan.split_of(block - 1).end() >> plan.key_shift, all.end);
      };
      item.blocks = {first ? all.begin : aligned(item.blocks.begin), aligned(item.blocks.end)};
      const int first_split = plan.split_of(all.begin).index();
      task.count = plan.split_of(all.end - 1).index() - first_split + 1;
      item.slot = task.slot + plan.split_of(item.blocks.begin).index() - first_split;
    }
    if (first && item.kv_head == 0) tasks[plan.tasks_by_sequence ? index_ : first_share] = task;
    return item;
  }

  FULMEN_HOST_DEVICE WorkItem whole_tile(const PagedPlan& plan, int taken) {
    const Divisor kv_heads = plan.kv_heads;
    const PagedSequence& found = seek(plan, taken / kv_heads);
    const Work work = planned_work(taken - start_ * kv_heads, found.work.whole_tiles, kv_heads,
                                   section_kv_heads(plan.problem, found.keys.size()));
    WorkItem item = item_of(plan, work.tile, work.head);
    const int last_row = item.rows.first + item.rows.count - 1;
    item.blocks = plan.blocks_of(
        found.sequence.keys_seen_by_any({item.rows.first / plan.group, last_row / plan.group + 1}));
    return item;
  }

  // This lives in shared memory, and is never constructed.
  PagedSequence found_;  ///< Sequence index_.
  PagedWork totals_[kRuns];
  int share_size_;
  int item_;            ///< share x kv_heads + head.
  int position_, end_;  ///< What is left of the share.
  int index_, start_;   ///< The sequence reached, and the work before it.
  bool sharing_;
};

}  // namespace fulmen::kernels::cuda
