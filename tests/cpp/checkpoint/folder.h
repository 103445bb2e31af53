// Temporary folders of checkpoint files, and damage to do to them.
#pragma once

#include <gmock/gmock.h>
#include <stdlib.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>

#include "cpp/ops/host_tensor.h"

namespace fulmen::checkpoint_test {

class Folder {
 public:
  Folder() {
    std::string pattern = std::filesystem::temp_directory_path() / "fulmen-XXXXXX";
    path_ = mkdtemp(pattern.data());
  }
  ~Folder() { std::filesystem::remove_all(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void write(const char* name, std::string_view content) const {
    std::ofstream(path_ / name, std::ios::binary) << content;
  }

 private:
  std::filesystem::path path_;
};

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

inline auto is_refused(const std::string& text) {
  return ops_test::fails_with(Error::Kind::kValue, text);
}

/// Changes a byte, cuts some out, or puts an awkward value in the place of a number.
inline std::string mutated(std::string text, std::mt19937& random) {
  constexpr std::array kValues{"0",
                               "-1",
                               "1",
                               "3",
                               "7",
                               "2.5",
                               "1e38",
                               "1e-38",
                               "1e999",
                               "null",
                               "\"x\"",
                               "[]",
                               "{}",
                               "true",
                               "[1, 2]",
                               "257",
                               "-0.0",
                               "2147483648",
                               "4294967297",
                               "9223372036854775807",
                               "18446744073709551615"};
  const std::size_t place = random() % text.size();
  const std::size_t digit = text.find_first_of("0123456789", place);
  const auto way = random() % 6;
  if (way == 0) return text.erase(place, 1 + random() % 4);
  if (way == 1 || digit == std::string::npos) {
    return text.replace(place, 1, 1, static_cast<char>(random()));
  }
  const std::size_t begin = text.find_last_not_of("0123456789.", digit) + 1;
  const std::size_t end = text.find_first_not_of("0123456789.", digit);
  return text.replace(begin, end - begin, kValues[random() % kValues.size()]);
}

}  // namespace fulmen::checkpoint_test
