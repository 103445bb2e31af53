#include "engine/runner/step_shapes.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>

namespace fulmen::engine {
namespace {

auto key_of(const StepShape& shape) {
  return std::tuple(shape.kind, shape.tokens, shape.sequences, shape.rows, shape.top_width,
                    shape.table_width);
}

TEST(StepShapes, AFewShapesHoldEveryDecodeStep) {
  engine::Setup setup;
  setup.max_sequences = 250;
  setup.memory.positions = 40000;
  setup.memory.page_size = 16;
  setup.limits.max_logprobs = 20;
  const StepShapes shapes(setup);
  std::set<decltype(key_of({}))> usual;
  for (const StepShape& shape : shapes.usual()) usual.insert(key_of(shape));
  EXPECT_LT(usual.size(), 200);

  const std::vector<std::int32_t> prompt(setup.memory.positions);
  Sequence sequence;
  sequence.prompt = prompt;
  for (int count = 1; count <= setup.max_sequences; ++count) {
    for (const int end : {1, 256, 257, 1024, 5000, 32769, 40000}) {
      const std::vector<Chunk> chunks(count, {&sequence, end - 1, end});
      std::vector<Query> queries(count);
      queries.back().settings.top_logprobs = count % 22 - 1;
      queries.back().adjustments.resize(count % 7);
      const StepShape shape = shapes.of(chunks, queries, true);
      ASSERT_TRUE(usual.contains(key_of(shape))) << count << " sequences of " << end;
      ASSERT_GE(shape.table_width * setup.memory.page_size, end);
      ASSERT_GE(shape.sequences, count);
      ASSERT_LE(shape.sequences, std::min(count + count / 4, setup.max_sequences));
    }
  }
}

}  // namespace
}  // namespace fulmen::engine
