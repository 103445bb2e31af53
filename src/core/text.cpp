#include "core/text.h"

#include <array>
#include <cstdio>

namespace fulmen {

std::string text_of(Extents extents) {
  std::string list;
  for (const std::int64_t extent : extents) list += concat(list.empty() ? "" : ", ", extent);
  return concat("[", list, "]");
}

std::string text_of(Device device) {
  return device.type == Device::Type::kCpu ? "cpu" : concat("cuda:", device.index);
}

std::string text_of(double number) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", number);
  return digits.data();
}

}  // namespace fulmen
