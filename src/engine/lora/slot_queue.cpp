#include "engine/lora/slot_queue.h"

#include <algorithm>
#include <utility>

#include "engine/lora/adapter.h"

namespace fulmen::engine {

void SlotQueue::add(Sequence& sequence) {
  waiting_.insert(&sequence);
  has_changed_ = true;
}

void SlotQueue::remove(Sequence& sequence) {
  if (sequence.adapter == nullptr) return;
  if (waiting_.erase(&sequence) > 0) has_changed_ = true;
  if (sequence.adapter_slot < 0) return;
  Slot& slot = slots_[std::exchange(sequence.adapter_slot, -1)];
  slot.last_use = ++clock_;
  if (--slot.users == 0) has_changed_ = true;
}

std::vector<Sequence*> SlotQueue::admit() {
  std::vector<Sequence*> admitted;
  if (!std::exchange(has_changed_, false)) return admitted;
  std::vector<bool> is_open(slots_.size());
  bool is_blocked = false;
  for (Sequence* sequence : waiting_) {
    auto slot = std::ranges::find(slots_, sequence->adapter->id, &Slot::adapter);
    if (slot == slots_.end() && !is_blocked) {
      slot = std::ranges::min_element(
          slots_, {}, [](const Slot& each) { return std::pair(each.users, each.last_use); });
      is_blocked = slot->users > 0;
      if (is_blocked) continue;
      slot->adapter = sequence->adapter->id;
    }
    if (slot == slots_.end()) continue;
    const auto index = static_cast<int>(slot - slots_.begin());
    if (slot->users == 0 && !is_blocked) is_open[index] = true;
    if (is_blocked && !is_open[index]) continue;
    ++slot->users;
    sequence->adapter_slot = index;
    admitted.push_back(sequence);
  }
  for (Sequence* sequence : admitted) waiting_.erase(sequence);
  return admitted;
}

}  // namespace fulmen::engine
