// The scratch memory of the paged kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/paged/split_kv.h"

namespace fulmen::kernels::cuda {

/// [slot, kv_head, row]: the unnormalised output in fp32, followed by its RowWeights.
struct PartialResults {
  float* data = nullptr;
  int kv_heads = 0;
  int rows = 0;
  int columns = 0;  ///< The kernel's value dim.

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t slot_floats() const {
    return std::int64_t{kv_heads} * rows * (columns + 4);
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float* at(int slot, int kv_head, int row) const {
    return data + slot * slot_floats() + (kv_head * rows + row) * (columns + 4);
  }
};

/// Offsets in bytes. The counter of whole tiles comes first, and a kernel may put more at the end.
struct PagedWorkspace {
  static constexpr std::size_t kTasks = 256;
  PartialResults layout;
  std::size_t partials, bytes;

  PagedWorkspace(const PagedPlan& plan, int columns)
      : layout{nullptr, plan.problem.kv_heads, plan.slot_rows, columns},
        partials(kTasks + round_up<std::size_t>(plan.task_count() * sizeof(MergeTask), 256)),
        bytes(partials + round_up<std::size_t>(partial_bytes(plan), 256)) {}

 private:
  [[nodiscard]] std::size_t partial_bytes(const PagedPlan& plan) const {
    if (!plan.may_cut_tiles()) return 0;
    return sizeof(float) * plan.slot_count() * layout.slot_floats();
  }
};

}  // namespace fulmen::kernels::cuda
