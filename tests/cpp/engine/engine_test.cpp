#include "fulmen/engine.h"

#include <atomic>
#include <map>
#include <thread>

#include "cpp/checkpoint/folder.h"

namespace fulmen::checkpoint_test {
namespace {

using Tokens = std::vector<std::int32_t>;

const std::array<std::string, 4> kConfigs{
    R"({"model_type": "qwen3", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50,
        "max_position_embeddings": 64, "rms_norm_eps": 0.001, "rope_theta": 100.0,
        "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32,
                         "beta_fast": 16, "beta_slow": 2}})",
    R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1,
        "num_attention_heads": 2, "vocab_size": 50, "eos_token_id": [1, 2], "dtype": "bfloat16",
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500, "factor": 8,
                            "low_freq_factor": 1, "high_freq_factor": 4}})",
    R"({"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 32,
        "n_inner": 20, "vocab_size": 50, "layer_norm_epsilon": 0.001, "eos_token_id": 3})",
    R"({"model_type": "codegen", "n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 32,
        "rotary_dim": 4, "vocab_size": 50})"};

std::unique_ptr<Engine> dummy_engine(const Folder& folder, const std::string& config,
                                     bool runs_ahead = false) {
  folder.write("config.json", config);
  EngineOptions options;
  options.device = Device::cpu();
  options.async_scheduling = runs_ahead;
  options.dummy_weights = true;
  options.block_size = 4;
  options.num_gpu_blocks_override = 8;
  options.max_num_seqs = 4;
  options.max_num_batched_tokens = 8;
  options.reproducible = true;
  return std::make_unique<Engine>(folder.path(), options);
}

SamplingParams seeded(int max_tokens) {
  SamplingParams params;
  params.max_tokens = max_tokens;
  params.seed = 1;
  params.ignore_eos = true;
  return params;
}

std::map<RequestId, Tokens> finish(Engine& engine) {
  std::map<RequestId, Tokens> tokens;
  while (engine.has_work()) {
    for (const Update& update : engine.step()) {
      if (update.token) tokens[update.request].push_back(*update.token);
    }
  }
  return tokens;
}

TEST(Engine, EveryFamilyRunsOnDummyWeights) {
  for (const std::string& config : kConfigs) {
    const auto engine = dummy_engine(Folder(), config);
    const RequestId id = engine->add(Tokens(11, 7), seeded(9));
    EXPECT_EQ(finish(*engine)[id].size(), 9U) << config;
    EXPECT_EQ(engine->stats().pages_in_use, 0);
  }
}

TEST(Engine, ACancelledRequestFreesItsPagesAndIsHeardOfNoMore) {
  const auto engine = dummy_engine(Folder(), kConfigs[0]);
  SamplingParams two = seeded(9);
  two.n = 2;
  const RequestId running = engine->add(Tokens{1, 2, 3, 4}, two);
  const RequestId queued = engine->add(Tokens{5}, seeded(9));
  EXPECT_EQ(engine->step().size(), 2U);
  engine->cancel(queued);
  engine->cancel(running, 0);
  EXPECT_THAT(engine->step(), testing::ElementsAre(testing::Field(&Update::index, 1)));
  engine->cancel(running);
  engine->cancel(running);
  EXPECT_EQ(engine->stats().pages_in_use, 0);
  EXPECT_FALSE(engine->has_work());
  EXPECT_TRUE(engine->step().empty());
}

TEST(Engine, MasksSteerEachTokenWhileOthersRunAhead) {
  const auto engine = dummy_engine(Folder(), kConfigs[0], true);
  const auto only = [](int token) {
    std::vector<std::uint32_t> words(2);
    words[token / 32] = 1U << token % 32;
    return words;
  };
  SamplingParams steered = seeded(4);
  steered.allowed_tokens = only(30);
  const RequestId free = engine->add(Tokens{1}, seeded(9));
  engine->step();
  const RequestId id = engine->add(Tokens{1, 2, 3}, steered);
  EXPECT_THROW(engine->allow(free, 0, only(1)), Error);
  EXPECT_THROW(engine->allow(id, 0, std::vector<std::uint32_t>(3)), Error);
  Tokens tokens;
  while (engine->has_work()) {
    for (const Update& update : engine->step()) {
      if (update.request != id) continue;
      tokens.push_back(update.token.value_or(0));
      engine->allow(id, 0, only(tokens.back() + 1));
    }
  }
  EXPECT_EQ(tokens, (Tokens{30, 31, 32, 33}));
}

TEST(Engine, RequestsComeAndGoWhileAnotherThreadSteps) {
  const auto engine = dummy_engine(Folder(), kConfigs[0], true);
  const Tokens prompt{1, 2, 3, 4, 5, 6};
  const RequestId alone = engine->add(prompt, seeded(20));
  const Tokens expected = finish(*engine)[alone];

  std::atomic<bool> done = false;
  std::vector<RequestId> kept;
  std::thread client([&] {
    for (int i = 0; i < 50; ++i) {
      const RequestId dropped = engine->add(prompt, seeded(20));
      kept.push_back(engine->add(prompt, seeded(20)));
      std::this_thread::sleep_for(std::chrono::microseconds(20 * i));
      engine->cancel(dropped);
    }
    done = true;
  });
  std::map<RequestId, Tokens> results;
  while (!done || engine->has_work()) results.merge(finish(*engine));
  client.join();
  for (const RequestId id : kept) EXPECT_EQ(results[id], expected);
  EXPECT_EQ(engine->stats().pages_in_use, 0);
}

TEST(Engine, AFuzzedConfigIsRefusedOrRuns) {
  std::mt19937 random(2);
  const Folder folder;
  int ran = 0;
  for (int round = 0; round < 2000; ++round) {
    const std::string config = mutated(kConfigs[round % kConfigs.size()], random);
    std::unique_ptr<Engine> engine;
    try {
      engine = dummy_engine(folder, config);
    } catch (const Error& error) {
      ASSERT_THAT(error.what(), testing::HasSubstr("config.json")) << config;
      continue;
    }
    if (engine->info().max_model_len < 3) continue;
    engine->add(Tokens{0, 0}, seeded(2));
    ASSERT_NO_THROW(finish(*engine)) << config;
    ++ran;
  }
  EXPECT_GT(ran, 200);
  EXPECT_LT(ran, 1500);
}

}  // namespace
}  // namespace fulmen::checkpoint_test
