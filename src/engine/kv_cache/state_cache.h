// Decides in which slots the states of recurrent layers lie. A slot holds all such layers.
//
// A state can't be taken back to an earlier token, so a prefix is reused only from a snapshot. A
// chunk that ends with a page leaves its slot in the prefix tree, and the next chunk reads that
// slot and writes another, so nothing is ever copied. A sequence leaves at most three snapshots:
// where its prompt parts from others, at the prompt's last full page, and its latest.
#pragma once

#include <optional>
#include <vector>

#include "engine/kv_cache/page_pool.h"
#include "engine/kv_cache/sequence.h"

namespace fulmen::engine {

class StateCache {
 public:
  StateCache(int slots, int page_size, PrefixTree& tree)
      : page_size_(page_size), pool_(slots, tree), is_due_(slots) {}

  /// Whether the step that is being scheduled writes a snapshot, which it then can't read.
  [[nodiscard]] bool is_due(int slot) const { return is_due_[slot]; }

  /// Starts from the snapshot at the end of the sequence's path, if that has one. Other sequences
  /// have its first `shared` tokens too.
  void start(Sequence& sequence, int shared);
  /// How far the next chunk may go, up to `end`. Nowhere, if there is no slot for it.
  [[nodiscard]] int chunk_end(const Sequence& sequence, int end) const;
  /// Chooses the slots of the chunk that was just counted as computed.
  void reserve(Sequence& sequence);
  void commit(Sequence& sequence);
  void release(Sequence& sequence);

  /// In a round of drafts the state stays in its slot, and a snapshot goes to a spare one.
  void open_round(Sequence& sequence, bool wants_spare);
  /// `snapshot` is the position at which the round has taken one.
  void close_round(Sequence& sequence, std::optional<int> snapshot);

  [[nodiscard]] PagePool& pool() { return pool_; }
  [[nodiscard]] int held() const { return pool_.held(); }

 private:
  int take(Sequence& sequence);
  void leave_snapshot(Sequence& sequence);
  void publish(Sequence& sequence, int slot, int position);
  void end_chunk(Allocation::State& state);

  int page_size_;
  PagePool pool_;
  std::vector<bool> is_due_;
};

}  // namespace fulmen::engine
