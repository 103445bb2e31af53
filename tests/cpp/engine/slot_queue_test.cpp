#include "engine/lora/slot_queue.h"

#include <gmock/gmock.h>

#include <deque>

#include "engine/lora/adapter.h"

namespace fulmen::engine {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct Rig {
  explicit Rig(int slots) : queue(slots) {}

  Sequence* add(std::uint64_t adapter, int priority = 0) {
    Sequence& sequence = sequences.emplace_back();
    sequence.adapter = &adapters.emplace_back(LoraAdapter{adapter, nullptr, {}});
    sequence.priority = priority;
    sequence.arrival = sequences.size();
    queue.add(sequence);
    return &sequence;
  }

  SlotQueue queue;
  std::deque<LoraAdapter> adapters;
  std::deque<Sequence> sequences;
};

TEST(SlotQueue, AnAdapterTakesItsSequencesAlongButLaterOnesWaitTheirTurn) {
  Rig rig(1);
  Sequence* a = rig.add(1);
  Sequence* b = rig.add(2);
  Sequence* second_a = rig.add(1);
  EXPECT_THAT(rig.queue.admit(), ElementsAre(a, second_a));
  Sequence* late_a = rig.add(1);
  rig.queue.remove(*a);
  EXPECT_THAT(rig.queue.admit(), IsEmpty());
  rig.queue.remove(*second_a);
  EXPECT_THAT(rig.queue.admit(), ElementsAre(b));
  rig.queue.remove(*b);
  EXPECT_THAT(rig.queue.admit(), ElementsAre(late_a));
}

TEST(SlotQueue, AnUrgentSequenceGoesFirstButReplacesNoSlotInUse) {
  Rig rig(1);
  Sequence* a = rig.add(1);
  rig.queue.admit();
  rig.add(2);
  Sequence* urgent = rig.add(3, -1);
  EXPECT_THAT(rig.queue.admit(), IsEmpty());
  rig.queue.remove(*a);
  EXPECT_THAT(rig.queue.admit(), ElementsAre(urgent));
}

TEST(SlotQueue, CancellingTheOneThatWaitsLetsThoseBehindItIn) {
  Rig rig(1);
  rig.add(1);
  Sequence* b = rig.add(2);
  rig.queue.admit();
  Sequence* late_a = rig.add(1);
  EXPECT_THAT(rig.queue.admit(), IsEmpty());
  rig.queue.remove(*b);
  EXPECT_THAT(rig.queue.admit(), ElementsAre(late_a));
}

TEST(SlotQueue, TheSlotThatHasBeenIdleLongestIsReplaced) {
  Rig rig(2);
  Sequence* a = rig.add(1);
  Sequence* b = rig.add(2);
  rig.queue.admit();
  const int older = b->adapter_slot;
  rig.queue.remove(*b);
  rig.queue.remove(*a);
  const Sequence* c = rig.add(3);
  const Sequence* again = rig.add(1);
  rig.queue.admit();
  EXPECT_EQ(c->adapter_slot, older);
  EXPECT_EQ(again->adapter_slot, 1 - older);
}

}  // namespace
}  // namespace fulmen::engine
