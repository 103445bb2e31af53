#include "engine/kv_cache/prefix_tree.h"

namespace fulmen::engine {

PrefixTree::Node* PrefixTree::find(const Node* parent, std::string edge) {
  const auto entry = nodes_.find({id_of(parent), std::move(edge)});
  return entry != nodes_.end() ? &entry->second : nullptr;
}

PrefixTree::Node& PrefixTree::hold(Node* parent, std::string edge) {
  const auto [entry, is_new] = nodes_.try_emplace({id_of(parent), std::move(edge)});
  Node& node = entry->second;
  if (is_new) {
    node.pages.fill(kNoPage);
    node.id_ = ++last_id_;
    node.parent_ = parent;
    node.key_ = &entry->first;
    if (parent != nullptr) hold(*parent);
  }
  hold(node);
  return node;
}

void PrefixTree::release(Node& node) {
  for (Node* next = &node; next != nullptr && --next->holders_ == 0;) {
    const auto entry = nodes_.find(*next->key_);
    next = next->parent_;
    nodes_.erase(entry);
  }
}

}  // namespace fulmen::engine
