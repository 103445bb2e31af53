// NCCL is loaded when it is first needed, so nothing else depends on it. The few types and numbers
// of its interface that are used here have been the same since release 2.10.
#ifdef FULMEN_HAS_CUDA

#include <dlfcn.h>

#include <array>

#include "core/text.h"
#include "distributed/collectives.h"
#include "runtime/cuda/current_device.h"

namespace fulmen::distributed {
namespace {

namespace cuda = kernels::cuda;

using UniqueId = std::array<std::byte, 128>;
constexpr int kSum = 0;
constexpr int kBytes = 1;

int type_of(DType dtype) {
  if (dtype == DType::kFloat32) return 7;
  return dtype == DType::kFloat16 ? 6 : 9;
}

struct Library {
  int (*unique_id)(UniqueId*);
  int (*init)(void** communicator, int size, UniqueId, int rank);
  int (*abort)(void* communicator);
  int (*async_error)(void* communicator, int* status);
  int (*all_reduce)(const void*, void*, std::size_t, int type, int operation, void* communicator,
                    void* stream);
  int (*all_gather)(const void*, void*, std::size_t, int type, void* communicator, void* stream);
  int (*broadcast)(const void*, void*, std::size_t, int type, int root, void* communicator,
                   void* stream);
  const char* (*error_string)(int);
};

Library load_library() {
  const auto fail = [] {
    const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe): it is kept for each thread.
    throw Error(Error::Kind::kDevice, concat("tensor parallelism on GPUs needs NCCL: ", reason));
  };
  void* handle = dlopen("libnccl.so.2", RTLD_NOW);
  if (handle == nullptr) fail();
  const auto find = [&]<typename Function>(const char* name, Function*& to) {
    to = reinterpret_cast<Function*>(dlsym(handle, name));
    if (to == nullptr) fail();
  };
  Library library{};
  find("ncclGetUniqueId", library.unique_id);
  find("ncclCommInitRank", library.init);
  find("ncclCommAbort", library.abort);
  find("ncclCommGetAsyncError", library.async_error);
  find("ncclAllReduce", library.all_reduce);
  find("ncclAllGather", library.all_gather);
  find("ncclBroadcast", library.broadcast);
  find("ncclGetErrorString", library.error_string);
  return library;
}

class Nccl : public Collectives {
 public:
  Nccl(Ranks& ranks, Device device) : ranks_(ranks), device_(device.index) {
    const cuda::CurrentDevice current(device_);
    UniqueId id{};
    if (ranks.rank() == 0) check(nccl_.unique_id(&id), "starting");
    ranks.broadcast(id);
    check(nccl_.init(&communicator_, ranks.size(), id, ranks.rank()), "connecting the GPUs");
    ranks.watch([this] {
      int status = 0;
      check(nccl_.async_error(communicator_, &status), "asking for its state");
      check(status, "the background");
    });
  }

  /// Unlike a destruction, an abort doesn't wait for the other ranks. All work has ended by now.
  ~Nccl() override {
    ranks_.watch({});
    cuda::clean_up_on(device_, [this] { nccl_.abort(communicator_); });
  }

  void sum(const TensorView& values, const Context& context) override {
    const cuda::CurrentDevice current(device_);
    check(nccl_.all_reduce(values.data, values.data, elements_in(values), type_of(values.dtype),
                           kSum, communicator_, context.stream),
          "a sum");
  }

  void gather(const TensorView& own, const TensorView& all, const Context& context) override {
    const cuda::CurrentDevice current(device_);
    check(nccl_.all_gather(own.data, all.data, elements_in(own), type_of(own.dtype), communicator_,
                           context.stream),
          "a gather");
  }

  void broadcast(std::span<std::byte> bytes, const Context& context) override {
    const cuda::CurrentDevice current(device_);
    check(nccl_.broadcast(bytes.data(), bytes.data(), bytes.size(), kBytes, 0, communicator_,
                          context.stream),
          "a broadcast");
  }

 private:
  void check(int status, const char* what) const {
    if (status == 0) return;
    throw Error(Error::Kind::kDevice,
                concat("NCCL failed in ", what, ": ", nccl_.error_string(status)));
  }

  const Library nccl_ = load_library();
  Ranks& ranks_;
  int device_;
  void* communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Collectives> open_nccl(Ranks& ranks, Device device) {
  return std::make_unique<Nccl>(ranks, device);
}

}  // namespace fulmen::distributed

#endif
