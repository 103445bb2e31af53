// What a tensor's name tells, however a checkpoint, a trainer or an adapter spells it.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

namespace fulmen::checkpoint {

/// One spelling for all: without what stands before the language model, and with transformers'
/// present words for Mixtral's layers.
std::string canonical_name(std::string_view name);

/// Whether it belongs to a multimodal model's vision or audio part.
bool is_in_tower(std::string_view name);

/// Whether it is of no use in inference: a tensor that follows from config.json, or a scale of
/// activations, which are measured as they come. No layer declares such a name.
bool is_needless(std::string_view name);

/// The beginnings of names, in any spelling.
class NamePrefixes {
 public:
  void add(std::string_view prefix) { prefixes_.insert(canonical_name(prefix)); }
  [[nodiscard]] bool matches(std::string_view name) const;

 private:
  std::set<std::string, std::less<>> prefixes_;
};

}  // namespace fulmen::checkpoint
