// Gives adapters their slots. A sequence that has one waits here until its adapter has a slot, and
// then keeps it there until it is removed.
//
// Sequences are taken in the order of service. When one must wait, later ones with an adapter wait
// behind it, so that some slot drains. Only an adapter that has just got a slot takes all its
// sequences along, which makes batches of them.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "engine/kv_cache/sequence.h"

namespace fulmen::engine {

class SlotQueue {
 public:
  explicit SlotQueue(int slots) : slots_(slots) {}

  void add(Sequence& sequence);
  /// Does nothing if it was not added.
  void remove(Sequence& sequence);
  /// Sets the `adapter_slot` of those that need wait no longer, and gives them.
  std::vector<Sequence*> admit();

 private:
  struct Slot {
    std::uint64_t adapter = 0;
    int users = 0;
    std::int64_t last_use = 0;
  };

  std::vector<Slot> slots_;
  std::set<Sequence*, IsServedBefore> waiting_;
  bool has_changed_ = false;
  std::int64_t clock_ = 0;
};

}  // namespace fulmen::engine
