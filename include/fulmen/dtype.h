// Element types.
#pragma once

#include <cstdint>

namespace fulmen {

enum class DType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kInt32 };

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
}

/// The name PyTorch uses, such as "bfloat16".
const char* name_of(DType dtype);

}  // namespace fulmen
