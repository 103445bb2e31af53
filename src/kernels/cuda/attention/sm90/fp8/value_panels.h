// V, transposed in workspace: an 8-bit wgmma sums only along contiguous bytes.
//
// A panel is 32 keys of one head: a row of 32 bytes for each dim, already swizzled, so that a block
// of keys is one plain copy. A row's keys are in lane_order, which lets P go from one product's
// accumulators to the next one's operand without leaving its lanes. Each sequence starts a panel.
// Only panels with a key that some query sees are written, and their other keys are zeros.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/sequence.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90::fp8 {

inline constexpr int kPanelKeys = 32;

class ValuePanels {
 public:
  /// The workspace opens with this many panels of zeros, for the blocks that outrun a sequence.
  static constexpr int kZeroPanels = 8;

  /// A panel's keys, in a sequence that may end before them.
  struct Place {
    Sequence sequence;
    int key = 0;
  };

  ValuePanels(const AttentionProblem& problem, int head_dim)
      : head_dim_(head_dim),
        kv_heads_(problem.kv_heads),
        sequence_panels_(ceil_div(problem.k_rows, kPanelKeys)),
        panels_(problem.packed() ? sequence_panels_ + std::int64_t{problem.batch}
                                 : sequence_panels_ * std::int64_t{problem.batch}) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int head_dim() const { return head_dim_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int panel_bytes() const { return head_dim_ * kPanelKeys; }
  /// For each head.
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t panels() const { return panels_; }
  [[nodiscard]] std::size_t bytes() const { return offset(kv_heads_, 0); }

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t offset(int kv_head, std::int64_t panel) const {
    return (kZeroPanels + kv_head * panels_ + panel) * panel_bytes();
  }

  /// Each packed sequence starts one panel later than it would unpadded, for every one before it.
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t first_panel(const AttentionProblem& problem,
                                                            int k_start, int index) const {
    return problem.packed() ? k_start / kPanelKeys + index : std::int64_t{index} * sequence_panels_;
  }

  /// The inverse of first_panel. Offsets out of order give some place inside the tensors.
  [[nodiscard]] FULMEN_HOST_DEVICE Place find(const AttentionProblem& problem,
                                              std::int64_t panel) const {
    const int index =
        problem.packed() ? search(problem, panel) : static_cast<int>(panel / sequence_panels_);
    const Sequence sequence = sequence_at(problem, index);
    const std::int64_t place = panel - first_panel(problem, sequence.k_start, index);
    const bool inside = place >= 0 && place < sequence_panels_;
    return {sequence, inside ? static_cast<int>(place) * kPanelKeys : sequence.k_len};
  }

  /// The keys that are written.
  static FULMEN_HOST_DEVICE Range seen_keys(const Sequence& sequence) {
    return sequence.q_len > 0 ? sequence.keys_seen_by_any({0, sequence.q_len}) : Range{};
  }

 private:
  [[nodiscard]] FULMEN_HOST_DEVICE int search(const AttentionProblem& problem,
                                              std::int64_t panel) const {
    int low = 0;
    for (int high = problem.batch - 1; low < high;) {
      const int index = (low + high + 1) / 2;
      const int k_start = clamped(problem.cu_seqlens_k[index], 0, problem.k_rows);
      if (first_panel(problem, k_start, index) <= panel) {
        low = index;
      } else {
        high = index - 1;
      }
    }
    return low;
  }

  int head_dim_;
  int kv_heads_;
  int sequence_panels_;
  std::int64_t panels_;
};

/// Queues the writing of `panels.bytes()` at `target`. `v` is addressable.
void transpose_values(const AttentionProblem& problem, const HeadTensor& v, int value_dim,
                      const ValuePanels& panels, std::byte* target, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90::fp8
