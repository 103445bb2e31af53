#include "checkpoint/json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "checkpoint/mapped_file.h"

namespace fulmen::checkpoint {
namespace {

using Node = nlohmann::json;

const Node& node_of(const std::shared_ptr<const void>& node) {
  return *static_cast<const Node*>(node.get());
}

/// Short and in ASCII, whatever the file holds.
std::string excerpt(std::string text) {
  constexpr std::size_t kLongest = 200;
  if (text.size() > kLongest) text = text.substr(0, kLongest) + "...";
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

/// Python writes these three words for numbers that JSON lacks. As strings they parse, and a
/// setting that needs a number refuses them by name.
std::string quote_nonfinite(std::string_view text) {
  std::string quoted;
  std::size_t copied = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\') ++i;
    if (in_string || i < copied || i >= text.size()) continue;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (text[i] != word[0] || !text.substr(i).starts_with(word)) continue;
      quoted += concat(text.substr(copied, i - copied), "\"", word, "\"");
      copied = i + word.size();
    }
  }
  return quoted.append(text.substr(copied));
}

std::optional<std::int64_t> whole_number(const Node& node) {
  if (node.is_number_float()) {
    const auto value = node.get<double>();
    if (value != std::floor(value) || std::abs(value) > 0x1p53) return std::nullopt;
  } else if (node.is_number_unsigned()) {
    if (!std::in_range<std::int64_t>(node.get<std::uint64_t>())) return std::nullopt;
  } else if (!node.is_number_integer()) {
    return std::nullopt;
  }
  return node.get<std::int64_t>();
}

}  // namespace

Json Json::parse(std::string_view text, std::string file) {
  std::shared_ptr<const Node> root;
  try {
    root = std::make_shared<const Node>(Node::parse(quote_nonfinite(text)));
  } catch (const Node::exception& error) {
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
      refuse(file, " is in UTF-16; expected UTF-8");
    }
    const std::string_view reason = error.what();  // Starts with the library's code in brackets.
    refuse(file, " is not valid JSON: ", excerpt(std::string(reason.substr(reason.find(' ') + 1))));
  }
  Json json(std::move(root), std::move(file), "");
  json.require_object();
  return json;
}

Json Json::read(const std::filesystem::path& path) {
  return parse(MappedFile(path).bytes(), path.string());
}

Json Json::with_overrides(const Json& above) const {
  Json layered = *this;
  layered.layers_ = {above, *this};
  return layered;
}

Json Json::with_defaults(const Json& below) const {
  Json layered = *this;
  layered.layers_ = {*this, below};
  return layered;
}

std::optional<Json> Json::look_up(std::string_view key) const {
  for (const Json& layer : layers_) {
    if (std::optional<Json> member = layer.look_up(key)) return member;
  }
  require_object();
  const auto member = node_of(node_).find(key);
  if (member == node_of(node_).end()) return std::nullopt;
  return child(&*member, path_to(key));
}

std::optional<Json> Json::find(std::string_view key) const {
  const std::optional<Json> member = look_up(key);
  return member && !node_of(member->node_).is_null() ? member : std::nullopt;
}

Json Json::at(std::string_view key) const {
  std::optional<Json> member = find(key);
  if (!member) refuse(file_, ": ", path_to(key), " is missing");
  return *std::move(member);
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  require_object();
  std::vector<std::pair<std::string, Json>> members;
  for (const auto& [key, value] : node_of(node_).get_ref<const Node::object_t&>()) {
    members.emplace_back(key, child(&value, path_to(key)));
  }
  return members;
}

bool Json::is_off() const { return node_of(node_).empty() || node_of(node_) == false; }

bool Json::is_list() const { return node_of(node_).is_array(); }

std::vector<Json> Json::items() const {
  if (!is_list()) reject("a list");
  std::vector<Json> items;
  for (const Node& item : node_of(node_)) {
    items.push_back(child(&item, concat(path_, "[", items.size(), "]")));
  }
  return items;
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const std::optional<std::int64_t> value = whole_number(node_of(node_));
  if (!value || *value < least || *value > most) reject("an integer from ", least, " to ", most);
  return *value;
}

double Json::number() const {
  const Node& node = node_of(node_);
  if (!node.is_number() || std::abs(node.get<double>()) > std::numeric_limits<float>::max()) {
    reject("a number that float32 holds");
  }
  return node.get<double>();
}

double Json::positive() const {
  const double value = number();
  if (value < std::numeric_limits<float>::min()) reject("a positive number");
  return value;
}

bool Json::boolean() const {
  if (!node_of(node_).is_boolean()) reject("true or false");
  return node_of(node_).get<bool>();
}

bool Json::is_text() const { return node_of(node_).is_string(); }

std::string Json::text() const {
  if (!is_text()) reject("a string");
  return node_of(node_).get<std::string>();
}

std::string Json::one_of(std::initializer_list<std::string_view> allowed) const {
  if (std::ranges::find(allowed, text()) != allowed.end()) return text();
  std::string list;
  for (const std::string_view name : allowed) {
    list += concat(list.empty() ? "\"" : ", \"", name, "\"");
  }
  reject(allowed.size() > 1 ? "one of " : "", list);
}

int Json::size_at(std::string_view key) const {
  return static_cast<int>(at(key).integer(1, kLargestSize));
}

int Json::size_or(std::string_view key, int fallback) const {
  return find(key) ? size_at(key) : fallback;
}

int Json::count_or(std::string_view key, int fallback) const {
  return find(key) ? static_cast<int>(at(key).integer(0, kLargestSize)) : fallback;
}

double Json::positive_or(std::string_view key, double fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->positive() : fallback;
}

bool Json::boolean_or(std::string_view key, bool fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->boolean() : fallback;
}

Json Json::child(const void* node, std::string path) const {
  return {std::shared_ptr<const void>(node_, node), file_, std::move(path)};
}

std::string Json::path_to(std::string_view key) const {
  return concat(path_, path_.empty() ? "" : ".", excerpt(std::string(key)));
}

std::string Json::description() const {
  const Node& node = node_of(node_);
  // Printing a container recurses, and a file may nest deeper than the stack allows.
  const std::string value = node.is_object()  ? "an object"
                            : node.is_array() ? concat("a list of ", node.size())
                                              : excerpt(node.dump());
  return concat(file_, ": ", path_.empty() ? "the content" : path_, " is ", value);
}

void Json::require_object() const {
  if (!node_of(node_).is_object()) reject("an object");
}

}  // namespace fulmen::checkpoint
