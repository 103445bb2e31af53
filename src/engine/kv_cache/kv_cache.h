// Decides in which pages each sequence's keys and values lie, and in which slots its recurrent
// state. It touches no tensors.
//
// A page can be found by its tokens from the moment that a step is due to fill it, so equal prompts
// share pages within a step. Steps run in order, so a page may be given away as soon as the last
// step that reads it has been queued.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/kv_cache/layout.h"
#include "engine/kv_cache/page_pool.h"
#include "engine/kv_cache/prefix_tree.h"
#include "engine/kv_cache/sequence.h"
#include "engine/kv_cache/state_cache.h"

namespace fulmen::engine {

struct CacheOptions {
  CacheLayout layout = {};
  int pages = 0;  ///< For each table. All are in one pool.
  int page_size = 0;
  bool prefix_caching = true;
  int state_slots = 0;  ///< 0 for a model without recurrent layers.
  int draft_slots = 0;  ///< For a draft model's.
};

class KvCache {
 public:
  explicit KvCache(CacheOptions options);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  /// Starts a sequence from the longest prefix for which every table has the pages in its window.
  /// Recurrent layers need a snapshot there too. If the step that is being scheduled leaves a
  /// better one, it does nothing and gives false: the sequence should wait for the next step.
  /// `next` waits behind it, and gets a snapshot where the two part, if they share much.
  bool match_prefix(Sequence& sequence, const Sequence* next);
  /// Takes pages for as many of the next `tokens` as there is room for, counts them as computed,
  /// and says how many they are. It takes what the rest of the sequence is sure to need too.
  int reserve(Sequence& sequence, int tokens);
  /// The step with the reserved tokens has been queued: frees what no later token sees.
  void commit(Sequence& sequence);
  /// Gives up all pages. They stay findable until they are needed for something else.
  void release(Sequence& sequence);
  /// The same for a sequence that has failed: no page that it ever filled stays findable.
  void discard(Sequence& sequence);

  /// Takes pages for the positions before `end`, unless fewer than `spare` would be left for each
  /// table.
  bool reserve_ahead(Sequence& sequence, int end, int spare);
  /// A round of drafts will compute some of the positions from `begin` to `end`, and it isn't known
  /// yet how many. Nothing may be scheduled until all open rounds are closed.
  void open_round(Sequence& sequence, int begin, int end);
  /// Its oldest round started at `begin`, and accepted so many drafts. The sequence has taken the
  /// new tokens, and all but the last now count as computed.
  void close_round(Sequence& sequence, int begin, int accepted);

  /// How many of its tokens a draft model has computed, for it or for one that shares its pages.
  int find_drafted(Sequence& sequence);
  void set_drafted(Sequence& sequence, int tokens);
  /// Whether the sequence has a slot for a draft model's recurrent state, or can get one.
  bool take_draft_slot(Sequence& sequence);

  /// Nothing that has been computed, or that running sequences will compute, is found again.
  void forget_prefixes() { tree_.cut_roots(); }

  [[nodiscard]] int held_pages() const { return pool_.held(); }
  [[nodiscard]] int held_states() const { return states_ ? states_->held() : 0; }
  [[nodiscard]] const PrefixTree& tree() const { return tree_; }

 private:
  using Node = PrefixTree::Node;

  [[nodiscard]] int first_page_seen(int table, int position) const;
  [[nodiscard]] int pages_needed(const Sequence& sequence, int table, int end) const;
  [[nodiscard]] int pages_missing(const Sequence& sequence, int end) const;
  [[nodiscard]] std::string edge_of(const Sequence& sequence, int index) const;
  /// As far as the tree has the first `pages` of the sequence, without the root.
  std::vector<Node*> find_path(const Sequence& sequence, int pages);

  void publish_known_pages(Sequence& sequence);
  void give_up_unseen_pages(Sequence& sequence);
  void give_up_page(Sequence& sequence, int table, int index, bool republishes);
  void give_up_all(Sequence& sequence, bool republishes);

  CacheOptions options_;
  PrefixTree tree_;
  PagePool pool_;
  std::optional<StateCache> states_;
  PagePool draft_slots_;
};

}  // namespace fulmen::engine
