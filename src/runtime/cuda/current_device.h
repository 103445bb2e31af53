// Which GPU the calling thread talks to. Free of CUDA's headers.
#pragma once

namespace fulmen::kernels::cuda {

/// While it lives, the thread has a context of `device`, an index into machine().gpus. Afterwards
/// it has what it had before, even if that was no context at all.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  ~CurrentDevice();
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  bool switched_ = false;
};

/// For destructors. If the device can't even be made current, what it held is gone anyway.
template <typename Work>
void clean_up_on(int device, const Work& work) noexcept {
  try {
    const CurrentDevice current(device);
    work();
  } catch (...) {
    return;
  }
}

}  // namespace fulmen::kernels::cuda
