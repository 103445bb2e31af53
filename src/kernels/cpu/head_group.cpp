#include "kernels/cpu/head_group.h"

#include <algorithm>
#include <array>

namespace fulmen::kernels::cpu {

void HeadGroup::load_queries(const Isa& isa, const HeadTensor& from, const Row* rows, int count,
                             Tile to) const {
  for (int i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) prefetch(at(from, rows[i + kPrefetchDistance]));
    isa.load(at(from, rows[i]), to.row(i));
  }
}

void HeadGroup::load_keys(const Isa& isa, const HeadTensor& from, Range keys, Tile to) const {
  isa.load_rows({at_key(from, keys.begin), from.row_stride, keys.size(), key_count() - keys.begin},
                to);
}

void HeadGroup::load_keys_transposed(const Isa& isa, const HeadTensor& from, Range keys,
                                     Tile to) const {
  alignas(kCacheLine) std::array<float, kMaxLanes * kMaxHeadDim> buffer;
  const Tile staged{buffer.data(), round_up(head_dim_, kMaxLanes)};
  for (int key = keys.begin; key < keys.end; key += isa.lanes) {
    const Range part = overlap({key, key + isa.lanes}, keys);
    load_keys(isa, from, part, staged);
    std::fill(staged.row(part.size()), staged.row(isa.lanes), 0.0F);
    isa.transpose(staged, head_dim_, to.from(0, key - keys.begin));
  }
}

}  // namespace fulmen::kernels::cpu
