// The processes that share one model, and how their hosts talk to each other.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace fulmen {

/// Fulmen has no transport of its own. Its Python package implements this with Gloo, and a C++
/// program can with MPI_Bcast and MPI_Allgather. GPUs exchange their tensors through NCCL.
///
/// All ranks make the same calls in the same order. A call may have to wait for any length of time,
/// and throws if a rank is lost.
class Ranks {
 public:
  virtual ~Ranks() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Gives every rank the first one's bytes.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
  /// Gives every rank the `own` bytes of each, in the order of the ranks.
  virtual void gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;

  /// Hands over a function that throws once the network between the GPUs has failed, after which a
  /// step would never end. Call it now and then from another thread, and end the job if it throws.
  /// It may be called until an empty one replaces it.
  virtual void watch(const std::function<void()>& /*check*/) {}
};

}  // namespace fulmen
