// What the ranks of one model do together with their tensors.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "fulmen/ranks.h"
#include "fulmen/tensor.h"

namespace fulmen::distributed {

/// Tensors are contiguous floats, and fp32 on the CPU. A GPU only queues the work, which a graph
/// can capture.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// In place. Every rank gets the same bits.
  virtual void sum(const TensorView& values, const Context& context) = 0;
  /// `all` has the ranks as its first axis.
  virtual void gather(const TensorView& own, const TensorView& all, const Context& context) = 0;
  /// Gives every rank the first one's bytes, which lie on the model's device.
  virtual void broadcast(std::span<std::byte> bytes, const Context& context) = 0;
};

/// All ranks call this together. `ranks` must outlive the result.
std::unique_ptr<Collectives> open_collectives(Ranks& ranks, Device device);
std::unique_ptr<Collectives> open_nccl(Ranks& ranks, Device device);

inline std::size_t elements_in(const TensorView& contiguous) {
  return static_cast<std::size_t>(contiguous.shape[0] * contiguous.strides[0]);
}

/// Each rank's value. T must be trivially copyable.
template <typename T>
std::vector<T> gather_values(Ranks& ranks, const T& own) {
  std::vector<T> all(ranks.size());
  ranks.gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

}  // namespace fulmen::distributed
