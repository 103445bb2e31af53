#include "runtime/queue.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>
#include <set>

#include "runtime/cuda/current_device.h"
#include "runtime/cuda/handles.h"
#include "runtime/memory.h"

namespace fulmen::runtime {

#ifdef FULMEN_HAS_CUDA
namespace {

namespace cuda = kernels::cuda;

/// A stream, the scratch memory that its operations share, and graphs of the work that recurs.
class GpuQueue : public Queue {
 public:
  GpuQueue(Device device, int threads) : Queue(threads), device_(device) {
    const cuda::CurrentDevice current(device.index);
    held_ = std::make_unique<Held>();
    context_.stream = held_->stream.get();
    context_.workspace = [this](std::size_t bytes) { return workspace(bytes); };
  }

  ~GpuQueue() override {
    cuda::clean_up_on(device_.index, [this] {
      held_->stream.drain();
      held_.reset();
    });
  }

  /// Work that comes once is not worth a graph, so it is captured when it comes again.
  void repeat(const WorkKey& key, const Work& work) override {
    const cuda::CurrentDevice current(device_.index);
    if (const auto prepared = held_->prepared.find(key); prepared != held_->prepared.end())
      return prepared->second.launch(held_->stream);
    auto known = held_->graphs.find(key);
    if (known == held_->graphs.end()) {
      if (seen_.size() == kMostGraphs) seen_.clear();
      if (!seen_.insert(key).second) known = capture(key, work);
    }
    if (known == held_->graphs.end()) return work();
    known->second.last_use = ++replays_;
    known->second.graph.launch(held_->stream);
  }

  void prepare(const WorkKey& key, const Work& work) override {
    const cuda::CurrentDevice current(device_.index);
    if (std::optional<cuda::Graph> graph = cuda::Graph::capture(held_->stream, work))
      held_->prepared.emplace(key, *std::move(graph));
  }

  void reset() override {
    const cuda::CurrentDevice current(device_.index);
    held_->graphs.clear();
    held_->prepared.clear();
    seen_.clear();
    workspaces_.clear();
  }

  void set_mark(int mark) override {
    const cuda::CurrentDevice current(device_.index);
    held_->marks[mark].record(held_->stream);
  }

  void wait_for(int mark) override {
    const cuda::CurrentDevice current(device_.index);
    held_->marks[mark].wait();
  }

  void drain() noexcept override {
    cuda::clean_up_on(device_.index, [this] { held_->stream.drain(); });
  }

 private:
  /// A graph of a few hundred kernels takes a megabyte or two.
  static constexpr std::size_t kMostGraphs = 256;

  struct Recording {
    cuda::Graph graph;
    std::int64_t last_use;
  };
  using Graphs = std::map<WorkKey, Recording>;

  struct Held {
    cuda::Stream stream;
    std::array<cuda::Event, kMarks> marks;
    Graphs graphs;
    std::map<WorkKey, cuda::Graph> prepared;
  };

  Graphs::iterator capture(const WorkKey& key, const Work& work) {
    Graphs& graphs = held_->graphs;
    std::optional<cuda::Graph> graph = cuda::Graph::capture(held_->stream, work);
    if (!graph) return graphs.end();
    if (graphs.size() == kMostGraphs) {
      graphs.erase(std::ranges::min_element(
          graphs, {}, [](const Graphs::value_type& entry) { return entry.second.last_use; }));
    }
    return graphs.emplace(key, Recording{*std::move(graph), 0}).first;
  }

  /// Graphs may still use the smaller ones, which together take less than the largest.
  void* workspace(std::size_t bytes) {
    constexpr std::size_t kLeastBytes = 16 << 20;
    const auto size = static_cast<std::int64_t>(std::bit_ceil(std::max(bytes, kLeastBytes)));
    if (workspaces_.empty() || workspaces_.back().view().shape[0] < size) {
      workspaces_.push_back({DType::kInt8, {size}, device_});
    }
    return workspaces_.back().view().data;
  }

  Device device_;
  std::vector<Tensor> workspaces_;
  std::unique_ptr<Held> held_;
  std::set<WorkKey> seen_;  ///< Lately.
  std::int64_t replays_ = 0;
};

}  // namespace
#endif

std::unique_ptr<Queue> open_queue([[maybe_unused]] Device device, int threads) {
#ifdef FULMEN_HAS_CUDA
  if (device != Device::cpu()) return std::make_unique<GpuQueue>(device, threads);
#endif
  return std::make_unique<Queue>(threads);
}

}  // namespace fulmen::runtime
