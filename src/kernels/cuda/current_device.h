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

}  // namespace fulmen::kernels::cuda
