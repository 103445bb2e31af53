// The keys and values of one split of a sequence, wherever their pages lie.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/paged/plan.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/pages.h"

namespace fulmen::kernels::cpu {

/// Keys that go through the scattered products together.
inline constexpr int kBlockKeys = 16;
static_assert(kBlockKeys % kMaxLanes == 0);

/// The places of a split's vectors in one pool.
class PagedVectors {
 public:
  PagedVectors(const HeadTensor& pool, int head_dim) : pool_(pool), head_dim_(head_dim) {}

  [[nodiscard]] int dim() const { return head_dim_; }

  /// `keys` lie in one split. The rest of their first and last blocks repeat the nearest of them,
  /// so that whole blocks can be read without touching any other slot or table entry.
  void locate(const PageTable& table, int sequence, Range keys) {
    first_ = keys.begin / kBlockKeys * kBlockKeys;
    end_ = round_up(keys.end, kBlockKeys);
    for (int key = keys.begin; key < keys.end;) {
      const Slot slot = slot_to_read(table, sequence, key);
      for (int row = slot.row; row < table.page_size && key < keys.end; ++row, ++key) {
        offset(key) = slot.page * pool_.batch_stride + row * pool_.row_stride;
      }
    }
    for (int key = first_; key < keys.begin; ++key) offset(key) = offset(keys.begin);
    for (int key = keys.end; key < end_; ++key) offset(key) = offset(keys.end - 1);
  }

  /// Whether the scattered products can read the pool in place.
  [[nodiscard]] bool has_whole_vectors(const Isa& isa) const {
    return pool_.dim_stride == 1 && head_dim_ % isa.lanes == 0;
  }

  /// One head's vectors from `key` on.
  [[nodiscard]] Scattered from(int key, int head) const {
    return {address(head * pool_.head_stride), &offsets_[key - first_]};
  }

  /// The vectors of some heads in the block at `key`, or none past the last block. They are listed
  /// in `offsets` in the order in which a page holds them, which memory serves fastest.
  [[nodiscard]] Scattered list_block(int key, Range heads, std::int64_t* offsets) const {
    if (key >= end_) return {};
    const bool heads_first = pool_.head_stride > pool_.row_stride;
    const int key_step = heads_first ? 1 : heads.size();
    const int head_step = heads_first ? kBlockKeys : 1;
    for (int head = heads.begin; head < heads.end; ++head) {
      const std::int64_t start = head * pool_.head_stride;
      std::int64_t* to = offsets + (head - heads.begin) * head_step;
      for (int i = 0; i < kBlockKeys; ++i) to[i * key_step] = start + offsets_[key - first_ + i];
    }
    return {pool_.data, offsets};
  }

  /// Fills `to` as [keys, head_dim].
  void load(const Isa& isa, Range keys, int head, Tile to) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      if (key + kPrefetchDistance < end_) prefetch(at(key + kPrefetchDistance, head));
      isa.load(at(key, head), to.row(key - keys.begin));
    }
  }

 private:
  std::int64_t& offset(int key) { return offsets_[key - first_]; }

  [[nodiscard]] void* address(std::int64_t element) const {
    return static_cast<std::byte*>(pool_.data) + element * size_of(pool_.dtype);
  }

  [[nodiscard]] Elements at(int key, int head) const {
    return {address(offsets_[key - first_] + head * pool_.head_stride), pool_.dim_stride, head_dim_,
            pool_.dtype};
  }

  const HeadTensor& pool_;
  int head_dim_;
  int first_ = 0;
  int end_ = 0;
  std::array<std::int64_t, kSplitKeys> offsets_;
};

}  // namespace fulmen::kernels::cpu
