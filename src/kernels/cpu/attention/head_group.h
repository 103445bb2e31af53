// One sequence's view of one key/value head and of the query heads that share it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/simd/isa.h"
#include "kernels/params/attention.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cpu {

/// Room for one vector of any head dim in fp32.
struct alignas(kCacheLine) HeadVector : std::array<float, kMaxWideKeyDim> {};

inline Elements vector_at(const HeadTensor& tensor, int batch, int row, int head, int head_dim) {
  const std::int64_t element =
      batch * tensor.batch_stride + row * tensor.row_stride + head * tensor.head_stride;
  void* data = static_cast<std::byte*>(tensor.data) + element * size_of(tensor.dtype);
  return {data, tensor.dim_stride, head_dim, tensor.dtype};
}

inline Range overlap(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

/// Fills `to` as [head_dim rounded up to 4, keys]. `load(part, tile)` fills a tile as
/// [part, head_dim].
template <typename Load>
void load_transposed(const Isa& isa, Range keys, int head_dim, Tile to, const Load& load) {
  alignas(kCacheLine) std::array<float, kMaxLanes * kMaxWideKeyDim> buffer;
  const Tile staged{buffer.data(), round_up(head_dim, kMaxLanes)};
  for (int key = keys.begin; key < keys.end; key += isa.lanes) {
    const Range part = overlap({key, key + isa.lanes}, keys);
    load(part, staged);
    std::fill(staged.row(part.size()), staged.row(isa.lanes), 0.0F);
    isa.transpose(staged, head_dim, to.from(0, key - keys.begin));
  }
}

/// The query heads of a group are stacked as rows, token by token, so that they share each load of
/// a key, and so that a few queries still fill a tile.
class HeadGroup {
 public:
  /// A row's place in the tensors.
  struct Row {
    int token;
    int head;
  };

  HeadGroup(const AttentionProblem& problem, const Sequence& sequence, int kv_head)
      : sequence_(sequence),
        kv_head_(kv_head),
        size_(problem.heads / problem.kv_heads),
        head_dim_(problem.head_dim) {}

  /// The same group, for tensors whose vectors have another size.
  [[nodiscard]] HeadGroup with_dim(int head_dim) const {
    HeadGroup group = *this;
    group.head_dim_ = head_dim;
    return group;
  }

  [[nodiscard]] int batch() const { return sequence_.batch; }
  [[nodiscard]] int kv_head() const { return kv_head_; }
  [[nodiscard]] int key_count() const { return sequence_.k_len; }
  [[nodiscard]] std::int64_t first_row_of(int query) const { return std::int64_t{query} * size_; }
  [[nodiscard]] std::int64_t row_count() const { return first_row_of(sequence_.q_len); }
  [[nodiscard]] Range queries_seeing(Range keys) const {
    return sequence_.queries_seeing_any(keys);
  }

  /// Writes where `count` rows from `first` on lie, and which keys each sees.
  void list_rows(std::int64_t first, int count, Row* rows, Range* visible) const {
    auto query = static_cast<int>(first / size_);
    auto member = static_cast<int>(first % size_);
    for (int i = 0; i < count; ++i) {
      rows[i] = {sequence_.q_start + query, kv_head_ * size_ + member};
      visible[i] = sequence_.keys_seen_by_any({query, query + 1});
      if (++member == size_) {
        member = 0;
        ++query;
      }
    }
  }

  [[nodiscard]] Elements at(const HeadTensor& tensor, Row row) const {
    return vector_at(tensor, sequence_.batch, row.token, row.head, head_dim_);
  }
  [[nodiscard]] float& at(const RowTensor& tensor, Row row) const {
    return tensor.at(sequence_.batch, row.token, row.head);
  }
  [[nodiscard]] Elements at_key(const HeadTensor& tensor, int key) const {
    return vector_at(tensor, sequence_.batch, sequence_.k_start + key, kv_head_, head_dim_);
  }

  /// Fills `to` as [count, head_dim].
  void load_queries(const Isa& isa, const HeadTensor& from, const Row* rows, int count,
                    Tile to) const;
  /// Fills `to` as [keys, head_dim].
  void load_keys(const Isa& isa, const HeadTensor& from, Range keys, Tile to) const;
  /// Fills `to` as [head_dim rounded up to 4, keys].
  void load_keys_transposed(const Isa& isa, const HeadTensor& from, Range keys, Tile to) const;

 private:
  Sequence sequence_;
  int kv_head_;
  int size_;
  int head_dim_;
};

}  // namespace fulmen::kernels::cpu
