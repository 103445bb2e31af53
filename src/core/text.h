// Builds the text of errors and warnings.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen {

/// A shape, or its strides.
using Extents = std::span<const std::int64_t>;

std::string text_of(Extents extents);  ///< Such as "[2, 128, 64]".
std::string text_of(Device device);    ///< "cpu", or such as "cuda:1".
inline std::string_view text_of(DType dtype) { return name_of(dtype); }
inline std::string_view text_of(std::string_view text) { return text; }
std::string text_of(double number);  ///< Such as "0.5" or "1e-09".
std::string text_of(std::integral auto number) { return std::to_string(number); }

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  ((text += text_of(parts)), ...);
  return text;
}

/// Throws an Error of kind kValue.
template <typename... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  throw Error(Error::Kind::kValue, concat(parts...));
}

}  // namespace fulmen
