// How the sm80 backend refuses what it, or the GPU at hand, can't do. docs/gpus.md has the table.
#pragma once

#include <string_view>

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

/// The least shared memory of a block on an A100, and on any card since.
inline constexpr int kRoomyShared = 163 << 10;
inline constexpr int kTightShared = 99 << 10;
/// What the driver keeps of a multiprocessor's shared memory, for each block.
inline constexpr int kReservedBytes = 1024;

[[noreturn]] void refuse_without_hopper(const char* operation, std::string_view what);
void require_architecture(const cuda::Launch& launch, int least, const char* operation,
                          std::string_view what);
void require_shared(const cuda::Launch& launch, int bytes, const char* operation,
                    std::string_view what);

}  // namespace fulmen::kernels::sm80
