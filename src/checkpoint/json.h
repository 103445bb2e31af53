// JSON values that know where they came from, so that every error names the file and the setting.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/text.h"

namespace fulmen::checkpoint {

/// No size in config.json may be larger, so that the product of two can't overflow.
inline constexpr int kLargestSize = 1 << 24;

/// An accessor that meets another type, or a value out of range, throws an Error that reads
/// "<file>: <setting> is <value>; expected <what is allowed>". A null member counts as absent.
class Json {
 public:
  /// `text` must hold an object. `file` names it in errors.
  static Json parse(std::string_view text, std::string file);
  static Json read(const std::filesystem::path& path);

  /// This object, with the members of another over its own, or under them. A null one counts. Only
  /// lookups by key see them, and an error about one names where it came from.
  [[nodiscard]] Json with_overrides(const Json& above) const;
  [[nodiscard]] Json with_defaults(const Json& below) const;

  [[nodiscard]] std::optional<Json> find(std::string_view key) const;
  [[nodiscard]] Json at(std::string_view key) const;
  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;

  /// Null, false, or an empty list or object.
  [[nodiscard]] bool is_off() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] std::vector<Json> items() const;

  /// Takes 12.0 for 12.
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] double positive() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] std::string text() const;

  /// A member from 1 to kLargestSize.
  [[nodiscard]] int size_at(std::string_view key) const;

  /// Members that may be absent.
  [[nodiscard]] int size_or(std::string_view key, int fallback) const;
  [[nodiscard]] int count_or(std::string_view key, int fallback) const;  ///< It may be 0.
  [[nodiscard]] double positive_or(std::string_view key, double fallback) const;
  [[nodiscard]] bool boolean_or(std::string_view key, bool fallback) const;

  /// The text, which must be among these.
  std::string one_of(std::initializer_list<std::string_view> allowed) const;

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
  /// The member, even if it is null.
  [[nodiscard]] std::optional<Json> look_up(std::string_view key) const;

  /// Shares the whole document. Its type is known to json.cpp alone, as that header is slow to
  /// compile.
  std::shared_ptr<const void> node_;
  std::string file_;
  std::string path_;
  std::vector<Json> layers_;  ///< If there are any, lookups try these in order.
};

}  // namespace fulmen::checkpoint
