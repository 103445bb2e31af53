#include "distributed/collectives.h"

#include <algorithm>
#include <functional>

#include "runtime/build.h"

namespace fulmen::distributed {
namespace {

std::span<float> floats_of(const TensorView& view) {
  return {static_cast<float*>(view.data), elements_in(view)};
}

/// A sum is a gather, added up in the order of the ranks. That takes one exchange, and unlike a
/// ring it gives an element the same bits wherever in the tensor it lies.
class HostCollectives : public Collectives {
 public:
  explicit HostCollectives(Ranks& ranks) : ranks_(ranks) {}

  void sum(const TensorView& values, const Context& /*context*/) override {
    const std::span<float> own = floats_of(values);
    parts_.resize(own.size() * ranks_.size());
    ranks_.gather(std::as_bytes(own), std::as_writable_bytes(std::span(parts_)));
    std::copy_n(parts_.data(), own.size(), own.data());
    for (int rank = 1; rank < ranks_.size(); ++rank) {
      std::transform(own.begin(), own.end(), &parts_[rank * own.size()], own.begin(), std::plus());
    }
  }

  void gather(const TensorView& own, const TensorView& all, const Context& /*context*/) override {
    ranks_.gather(std::as_bytes(floats_of(own)), std::as_writable_bytes(floats_of(all)));
  }

  void broadcast(std::span<std::byte> bytes, const Context& /*context*/) override {
    ranks_.broadcast(bytes);
  }

 private:
  Ranks& ranks_;
  std::vector<float> parts_;
};

}  // namespace

std::unique_ptr<Collectives> open_collectives(Ranks& ranks, [[maybe_unused]] Device device) {
  if constexpr (runtime::kBuild.cuda) {
    if (device != Device::cpu()) return open_nccl(ranks, device);
  }
  return std::make_unique<HostCollectives>(ranks);
}

}  // namespace fulmen::distributed
