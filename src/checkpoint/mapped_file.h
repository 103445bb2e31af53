// A file mapped for reading.
#pragma once

#include <filesystem>
#include <string_view>

namespace fulmen::checkpoint {

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::string_view bytes() const { return bytes_; }

  /// Takes part of some MappedFile's bytes out of the process's memory, once it has been copied.
  /// It stays readable.
  static void evict(std::string_view part);

 private:
  std::string_view bytes_;
};

/// A link to nothing counts, so that reading it fails and its settings are not passed over. False
/// when the folder can't be searched.
bool is_file(const std::filesystem::path& path);

}  // namespace fulmen::checkpoint
