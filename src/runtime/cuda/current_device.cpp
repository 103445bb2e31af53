// This uses the driver's context stack. The runtime's calls won't do: cudaGetDevice answers 0 on a
// thread with no context, where driver calls then fail, and going back with cudaSetDevice(0) would
// create a context on a GPU that the process may never have used.
#include "runtime/cuda/current_device.h"

#include <cuda.h>
#include <cudaTypedefs.h>

#include <atomic>
#include <vector>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/machine.h"

namespace fulmen::kernels::cuda {
namespace {

struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 current = driver_function<decltype(current)>("cuCtxGetCurrent");
  PFN_cuCtxGetDevice_v2000 device = driver_function<decltype(device)>("cuCtxGetDevice");
  PFN_cuCtxPushCurrent_v4000 push = driver_function<decltype(push)>("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop = driver_function<decltype(pop)>("cuCtxPopCurrent");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain =
      driver_function<decltype(retain)>("cuDevicePrimaryCtxRetain");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

bool is_current(int device) {
  CUcontext context = nullptr;
  check_driver(context_calls().current(&context), "reading the current context");
  if (context == nullptr) return false;
  CUdevice current = 0;
  check_driver(context_calls().device(&current), "reading the current device");
  return current == device;
}

/// The context that every CUDA runtime in the process shares. It is kept until the process ends, so
/// two threads that both retain it do no harm.
CUcontext primary_context(int device) {
  static std::vector<std::atomic<CUcontext>> contexts(machine().gpus.size());
  CUcontext context = contexts[device].load();
  if (context == nullptr) {
    check_driver(context_calls().retain(&context, device), "opening the GPU");
    contexts[device].store(context);
  }
  return context;
}

}  // namespace

CurrentDevice::CurrentDevice(int device) : switched_(!is_current(device)) {
  if (switched_) check_driver(context_calls().push(primary_context(device)), "switching GPU");
}

CurrentDevice::~CurrentDevice() {
  CUcontext ours = nullptr;
  if (switched_) context_calls().pop(&ours);
}

}  // namespace fulmen::kernels::cuda
