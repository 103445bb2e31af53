#include "kernels/cpu/attention/head_group.h"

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
  load_transposed(isa, keys, head_dim_, to,
                  [&](Range part, Tile staged) { load_keys(isa, from, part, staged); });
}

}  // namespace fulmen::kernels::cpu
