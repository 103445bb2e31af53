// Puts the additions that several backward tasks make to the same rows in a fixed order.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

namespace fulmen::kernels::cpu {

/// A task, and those before it, will add nothing more from this row on.
struct Progress {
  std::atomic<std::int64_t> row = std::numeric_limits<std::int64_t>::max();
};

/// A task's place in the order. It works from its last row down.
class Turn {
 public:
  /// `previous_block` adds to the same dq, and `bias_sharer` to the same gradient of the bias.
  /// Either may be null. Each query has `group_size` rows.
  Turn(const Progress* previous_block, const Progress* bias_sharer, int group_size, Progress& own)
      : previous_block_(previous_block),
        bias_sharer_(bias_sharer),
        group_size_(group_size),
        own_(own) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  /// Frees the next tasks, even if this one throws. Rows of dq that this block never touched are
  /// safe to free too: the seeing queries rise with the keys, so no row is seen by an earlier and a
  /// later block alone. That is not so for the sharers of a bias, whose offsets may differ.
  ~Turn() {
    wait(bias_sharer_, 0);
    pass(0);
  }

  void wait_for(std::int64_t row) const {
    wait(previous_block_, row);
    // All the rows of a query may share one row of the bias.
    if (bias_sharer_ != nullptr) wait(bias_sharer_, row / group_size_ * group_size_);
  }

  void pass(std::int64_t row) {
    own_.row = row;
    own_.row.notify_all();
  }

 private:
  static void wait(const Progress* other, std::int64_t row) {
    if (other == nullptr) return;
    for (std::int64_t at = other->row; at > row; at = other->row) other->row.wait(at);
  }

  const Progress* previous_block_;
  const Progress* bias_sharer_;
  int group_size_;
  Progress& own_;
};

}  // namespace fulmen::kernels::cpu
