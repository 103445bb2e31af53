#include "core/text.h"

namespace fulmen {

std::string text_of(Extents extents) {
  std::string list;
  for (const std::int64_t extent : extents) list += concat(list.empty() ? "" : ", ", extent);
  return concat("[", list, "]");
}

std::string text_of(Device device) {
  return device.type == Device::Type::kCpu ? "cpu" : concat("cuda:", device.index);
}

}  // namespace fulmen
