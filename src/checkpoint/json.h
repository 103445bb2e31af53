// JSON values that know where they came from, so that every error names the file and the setting.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/text.h"

namespace fulmen::checkpoint {

/// An accessor that meets another type, or a value out of range, throws an Error that reads
/// "<file>: <setting> is <value>; expected <what is allowed>". A null member counts as absent.
class Json {
 public:
  /// `text` must hold an object. `file` names it in errors.
  static Json parse(std::string_view text, std::string file);
  static Json read(const std::filesystem::path& path);

  [[nodiscard]] std::optional<Json> find(std::string_view key) const;
  [[nodiscard]] Json at(std::string_view key) const;
  /// Whether the member is there and is null.
  [[nodiscard]] bool has_null(std::string_view key) const;
  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;

  [[nodiscard]] bool is_list() const;
  [[nodiscard]] std::vector<Json> items() const;

  /// Takes 12.0 for 12.
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] double positive() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::string text() const;

  /// Members that may be absent.
  [[nodiscard]] double positive_or(std::string_view key, double fallback) const;
  [[nodiscard]] bool boolean_or(std::string_view key, bool fallback) const;

  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... expected) const {
    refuse(description(), "; expected ", expected...);
  }

 private:
  Json(std::shared_ptr<const void> node, std::string file, std::string path)
      : node_(std::move(node)), file_(std::move(file)), path_(std::move(path)) {}

  [[nodiscard]] Json child(const void* node, std::string path) const;
  [[nodiscard]] std::string path_to(std::string_view key) const;
  [[nodiscard]] std::string description() const;
  void require_object() const;

  /// Shares the whole document. Its type is known to json.cpp alone, as that header is slow to
  /// compile.
  std::shared_ptr<const void> node_;
  std::string file_;
  std::string path_;
};

}  // namespace fulmen::checkpoint
