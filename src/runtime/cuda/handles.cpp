#include "runtime/cuda/handles.h"

#include <cuda_runtime_api.h>

#include <exception>

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {
namespace {

cudaStream_t stream_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.get()); }

template <auto kDestroy, typename Object>
Handle own(Object* object) {
  return {object, [](void* owned) { ignore(kDestroy(static_cast<Object*>(owned))); }};
}

Handle new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return own<cudaStreamDestroy>(stream);
}

Handle new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return own<cudaEventDestroy>(event);
}

bool completes(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

Stream::Stream() : handle_(new_stream()) {}

void Stream::drain() const noexcept { ignore(cudaStreamSynchronize(stream_of(*this))); }

Event::Event() : handle_(new_event()) {}

void Event::record(const Stream& stream) const {
  check(cudaEventRecord(static_cast<cudaEvent_t>(handle_.get()), stream_of(stream)),
        "recording an event");
}

void Event::wait() const {
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(handle_.get())), "waiting for the GPU");
}

std::optional<Graph> Graph::capture(const Stream& stream, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(stream_of(stream), cudaStreamCaptureModeRelaxed),
        "capturing a graph");
  const bool is_whole = completes(work);
  cudaGraph_t graph = nullptr;
  ignore(cudaStreamEndCapture(stream_of(stream), &graph));
  const Handle recorded = own<cudaGraphDestroy>(graph);
  if (!is_whole || graph == nullptr) return std::nullopt;

  cudaGraphExec_t executable = nullptr;
  ignore(cudaGraphInstantiate(&executable, graph, 0));
  if (executable == nullptr) return std::nullopt;
  return Graph(own<cudaGraphExecDestroy>(executable));
}

void Graph::launch(const Stream& stream) const {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(handle_.get()), stream_of(stream)),
        "launching a graph");
}

}  // namespace fulmen::kernels::cuda
