#include "engine/runner/shared_prefix.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <numeric>
#include <utility>

namespace fulmen::engine {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

class SharedPrefix : public testing::Test {
 protected:
  static constexpr int kPage = 16;

  /// Decoding sequences whose first `shared` pages count up from `first`.
  void add(int count, int first, int shared, int new_tokens = 1) {
    for (int i = 0; i < count; ++i) {
      Sequence& sequence = sequences_.emplace_back();
      std::vector<std::int32_t>& pages = sequence.allocation.tables.emplace_back().pages;
      pages.resize(shared);
      std::iota(pages.begin(), pages.end(), first);
      pages.push_back(own_page_++);
      chunks_.push_back({&sequence, shared * kPage + 3, shared * kPage + 3 + new_tokens});
    }
  }

  /// A page takes 64 KiB in a layer.
  std::vector<std::pair<int, int>> runs(int group = 4, std::optional<int> window = std::nullopt) {
    const layers::CacheSpec cache{8, 128, 128, window, false, group};
    std::vector<std::pair<int, int>> found;
    for (const auto [chunks, pages] :
         PrefixSharing({&cache, 1}, {}, kPage, DType::kBFloat16).find(chunks_)) {
      found.emplace_back(chunks, pages);
    }
    return found;
  }

 private:
  std::deque<Sequence> sequences_;
  std::vector<Chunk> chunks_;
  int own_page_ = 1 << 20;
};

TEST_F(SharedPrefix, EachPromptsSamplesMakeARunOfAtMost128Rows) {
  add(40, 0, 256);
  add(1, 1000, 50);
  add(3, 2000, 10);
  EXPECT_THAT(runs(), ElementsAre(Pair(32, 256), Pair(8, 256), Pair(1, 0), Pair(3, 10)));
  EXPECT_THAT(runs(128), IsEmpty());
  EXPECT_THAT(runs(4, 4096), IsEmpty());
}

TEST_F(SharedPrefix, ASequenceThatSharesLittleDoesNotShortenARun) {
  add(16, 0, 256);
  add(1, 0, 250);
  add(2, 0, 4);
  EXPECT_THAT(runs(), ElementsAre(Pair(17, 250), Pair(2, 4)));
}

TEST_F(SharedPrefix, ASmallSavingIsNotWorthItsLaunches) {
  add(8, 0, 16);
  EXPECT_THAT(runs(), IsEmpty());
}

TEST_F(SharedPrefix, AStepWithAPromptSharesNothing) {
  add(32, 0, 256);
  add(1, 0, 256, 5);
  EXPECT_THAT(runs(), IsEmpty());
}

}  // namespace
}  // namespace fulmen::engine
