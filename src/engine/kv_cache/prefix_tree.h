// Finds the pages that hold a prefix. A root is a salt, and each edge below it a page's tokens.
// Edges are compared, not hashed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "engine/kv_cache/layout.h"

namespace fulmen::engine {

inline constexpr std::int32_t kNoPage = -1;
/// The tree takes a slot of recurrent state for a page of this table.
inline constexpr int kStateTable = kMaxTables;

class PrefixTree {
 public:
  /// Stands for a salt and the tokens from a sequence's start to the end of a page. It outlives its
  /// pages while anything holds it, since a hit needs no pages behind a window.
  class Node {
   public:
    /// For each table, the page with the last of those tokens, or kNoPage.
    std::array<std::int32_t, kStateTable + 1> pages{};

   private:
    friend PrefixTree;
    std::uint64_t id_ = 0;
    int holders_ = 0;  ///< With its children.
    Node* parent_ = nullptr;
    const std::pair<std::uint64_t, std::string>* key_ = nullptr;
  };

  /// A null parent leads to the roots. Null if there is no such child.
  [[nodiscard]] Node* find(const Node* parent, std::string edge);
  /// Finds or makes a child, and holds it.
  Node& hold(Node* parent, std::string edge);
  static void hold(Node& node) { ++node.holders_; }
  /// A node without holders is deleted.
  void release(Node& node);

  /// No present node is found from a root again.
  void cut_roots() { roots_id_ = ++last_id_; }
  [[nodiscard]] std::size_t size() const { return nodes_.size(); }

 private:
  [[nodiscard]] std::uint64_t id_of(const Node* parent) const {
    return parent != nullptr ? parent->id_ : roots_id_;
  }

  /// By the parent's id and the edge.
  std::map<std::pair<std::uint64_t, std::string>, Node> nodes_;
  std::uint64_t roots_id_ = 0;
  std::uint64_t last_id_ = 0;
};

}  // namespace fulmen::engine
