// How the sm80 backend refuses what it, or the GPU at hand, can't do. docs/cards.md has the table.
#pragma once

#include <string_view>

#include "core/text.h"
#include "fulmen/error.h"
#include "kernels/cuda/launch.h"

namespace fulmen::kernels::sm80 {

/// The least shared memory of a block on an A100, on any card since, and on a Turing card.
inline constexpr int kRoomyShared = 163 << 10;
inline constexpr int kTightShared = 99 << 10;
inline constexpr int kTuringShared = 64 << 10;
/// What the driver keeps of a multiprocessor's shared memory, for each block.
inline constexpr int kReservedBytes = 1024;

template <typename... Parts>
[[noreturn]] void refuse(const char* operation, std::string_view what, const Parts&... need) {
  throw Error(Error::Kind::kValue, concat(operation, ": ", what,
                                          " is beyond the sm80 backend here; it needs ", need...));
}

[[noreturn]] inline void refuse_without_hopper(const char* operation, std::string_view what) {
  refuse(operation, what, "a Hopper GPU and the backend \"sm90\"");
}

inline void require_architecture(const cuda::Launch& launch, int least, const char* operation,
                                 std::string_view what) {
  if (launch.architecture >= least) return;
  refuse(operation, what, "sm_", least, " or newer, and the kernels that run are for sm_",
         launch.architecture);
}

inline void require_shared(const cuda::Launch& launch, int bytes, const char* operation,
                           std::string_view what) {
  if (launch.shared_bytes >= bytes) return;
  refuse(operation, what, (bytes + 1023) >> 10, " KB of shared memory, and a block may have ",
         launch.shared_bytes >> 10);
}

}  // namespace fulmen::kernels::sm80
