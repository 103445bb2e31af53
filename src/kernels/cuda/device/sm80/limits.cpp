#include "kernels/cuda/device/sm80/limits.h"

#include "core/text.h"

namespace fulmen::kernels::sm80 {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_without(const char* operation, std::string_view what,
                                 const Parts&... need) {
  refuse(operation, ": ", what, " is beyond the sm80 backend here; it needs ", need...);
}

}  // namespace

void refuse_without_hopper(const char* operation, std::string_view what) {
  refuse_without(operation, what, "a Hopper GPU and the backend \"sm90\"");
}

void require_architecture(const cuda::Launch& launch, int least, const char* operation,
                          std::string_view what) {
  if (launch.architecture >= least) return;
  refuse_without(operation, what, "sm_", least, " or newer, and the kernels that run are for sm_",
                 launch.architecture);
}

void require_shared(const cuda::Launch& launch, int bytes, const char* operation,
                    std::string_view what) {
  if (launch.shared_bytes >= bytes) return;
  refuse_without(operation, what, (bytes + 1023) >> 10,
                 " KB of shared memory, and a block may have ", launch.shared_bytes >> 10);
}

}  // namespace fulmen::kernels::sm80
