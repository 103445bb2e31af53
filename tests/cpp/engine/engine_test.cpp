#include "fulmen/engine.h"

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <ctime>
#include <map>
#include <numeric>
#include <thread>

#include "cpp/checkpoint/folder.h"

namespace fulmen::checkpoint_test {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::Ge;
using testing::Optional;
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
                                     bool runs_ahead = false,
                                     std::optional<SpeculativeConfig> drafts = std::nullopt) {
  folder.write("config.json", config);
  EngineOptions options;
  options.device = Device::cpu();
  options.async_scheduling = runs_ahead;
  options.speculative_config = std::move(drafts);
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
  EXPECT_THAT(engine->step(), ElementsAre(Field(&Update::index, 1)));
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

TEST(Engine, APausedCompletionWaitsForItsMaskAlone) {
  const auto engine = dummy_engine(Folder(), kConfigs[0], true);
  SamplingParams steered = seeded(2);
  steered.allowed_tokens = {~0U, ~0U};
  const RequestId paused = engine->add(Tokens{1}, steered);
  EXPECT_THAT(engine->step(), ElementsAre(Field(&Update::queue_seconds, Optional(Ge(0)))));
  engine->pause(paused, 0);
  const RequestId other = engine->add(Tokens{2}, seeded(2));
  EXPECT_THROW(engine->pause(other, 0), Error);
  for (int i = 0; i < 2; ++i)
    EXPECT_THAT(engine->step(), ElementsAre(Field(&Update::request, other)));
  EXPECT_THAT(engine->step(), ElementsAre());
  engine->allow(paused, 0, std::vector<std::uint32_t>{1U << 9, 0});
  EXPECT_EQ(finish(*engine)[paused], Tokens{9});
}

TEST(Engine, BadWordsAndAThinkingBudgetHoldWhileRunningAhead) {
  const auto engine = dummy_engine(Folder(), kConfigs[0], true);
  const auto tokens_of = [&](const Tokens& prompt, const SamplingParams& params) {
    const RequestId id = engine->add(prompt, params);
    return finish(*engine)[id];
  };
  SamplingParams params = seeded(8);
  params.logit_bias = {{7, 300}, {8, 200}, {9, 100}};
  SamplingParams bans = params;
  bans.bad_words_ids = {{1, 7}, {7, 7, 7}, {8, 7, 7, 8}};
  EXPECT_EQ(tokens_of({1}, bans), (Tokens{8, 7, 7, 9, 7, 7, 8, 7}));
  bans.bad_words_ids = {{}};
  EXPECT_THAT([&] { engine->add(Tokens{1}, bans); }, is_refused("bad_words_ids has an empty"));
  bans.bad_words_ids.assign(1 << 14, {1, 2});
  EXPECT_THAT([&] { engine->add(Tokens{1}, bans); }, is_refused("bad_words_ids has too many"));

  params.thinking = {{5}, {20, 21}, 3, true};
  EXPECT_EQ(tokens_of({5}, params), (Tokens{7, 7, 7, 20, 21, 7, 7, 7}));
  params.thinking = {{7}, {20}, 2, false};
  EXPECT_EQ(tokens_of({1}, params), (Tokens{7, 7, 7, 20, 7, 7, 7, 20}));
  params.thinking = {{7}, {20}, 0, false};
  EXPECT_EQ(tokens_of({1}, params), (Tokens{7, 20, 7, 20, 7, 20, 7, 20}));
  params.thinking = {{5}, {7, 21}, 2, true};  // The model has begun the end by itself.
  EXPECT_EQ(tokens_of({5}, params), (Tokens{7, 7, 21, 7, 7, 7, 7, 7}));
}

TEST(Engine, AThinkingBudgetHoldsWithDrafts) {
  const Folder folder;
  const auto plain = dummy_engine(folder, kConfigs[0]);
  for (const bool has_model : {false, true}) {
    SpeculativeConfig drafts;
    drafts.method = has_model ? "draft_model" : "ngram";
    if (has_model) drafts.model = folder.path();
    drafts.num_speculative_tokens = 2;
    drafts.adaptive = false;
    const auto engine = dummy_engine(folder, kConfigs[0], true, drafts);
    for (int budget = 0; budget < 16; ++budget) {
      SamplingParams params = seeded(26);
      params.logit_bias = {{7, 300}};
      params.thinking = {{7}, {20, 21}, budget, false};
      const RequestId id = engine->add(Tokens{7, 7}, params);
      const RequestId expected = plain->add(Tokens{7, 7}, params);
      EXPECT_EQ(finish(*engine)[id], finish(*plain)[expected]) << budget;
    }
    EXPECT_GT(engine->stats().accepted_tokens, 50);
  }
}

TEST(Engine, SaltsAndPrioritiesReachTheScheduler) {
  const auto engine = dummy_engine(Folder(), kConfigs[1]);
  const auto cached_with = [&](const char* salt) {
    SamplingParams params = seeded(1);
    params.cache_salt = salt;
    engine->add(Tokens(5, 7), params);
    return engine->step().at(0).cached_tokens;
  };
  EXPECT_THAT((std::array{cached_with("a"), cached_with("b"), cached_with("a")}),
              ElementsAre(0, 0, 4));
  engine->reset_prefix_cache();
  EXPECT_EQ(cached_with("a"), 0);

  SamplingParams urgent = seeded(1);
  urgent.priority = -1;
  engine->add(Tokens(8, 1), seeded(1));
  const RequestId id = engine->add(Tokens(8, 2), urgent);
  EXPECT_THAT(engine->step(), ElementsAre(Field(&Update::request, id)));
}

TEST(Engine, APromptIsScoredOnceWhicheverCompletionsAreCancelled) {
  for (const int cancelled : {0, 1, 2}) {
    const auto engine = dummy_engine(Folder(), kConfigs[1], true);
    SamplingParams params = seeded(1);
    params.n = 4;
    params.prompt_logprobs = 2;
    const RequestId id = engine->add(Tokens(27, 7), params);
    EXPECT_THAT(engine->step(), ElementsAre());
    for (int index = cancelled - 1; index >= 0; --index) engine->cancel(id, index);
    engine->cancel(id, 3);
    std::vector<std::size_t> scored;
    while (engine->has_work()) {
      for (const Update& update : engine->step()) scored.push_back(update.prompt_logprobs.size());
    }
    std::vector<std::size_t> expected(3 - cancelled);
    expected.front() = 26;
    EXPECT_EQ(scored, expected);
  }
}

TEST(Engine, QueuedChoicesShareTheirPromptAndAreCancelledInLinearTime) {
  const Folder folder;
  folder.write("config.json", R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 8,
      "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 4000,
      "max_position_embeddings": 4096})");
  EngineOptions options;
  options.device = Device::cpu();
  options.dummy_weights = true;
  Engine engine(folder.path(), options);
  SamplingParams params = seeded(1);
  params.n = 128;
  params.repetition_penalty = 2;
  Tokens prompt(4000);
  std::iota(prompt.begin(), prompt.end(), 0);

  constexpr int kRequests = 2000;
  const std::size_t before = mallinfo2().uordblks;
  for (int i = 0; i < kRequests; ++i) engine.add(prompt, params);
  EXPECT_LT((mallinfo2().uordblks - before) / kRequests, 24 * prompt.size() + 512 * params.n);
  const std::clock_t start = std::clock();
  for (RequestId id = kRequests; id > 0; --id) engine.cancel(id);
  EXPECT_LT(std::clock() - start, 5 * CLOCKS_PER_SEC);
  EXPECT_FALSE(engine.has_work());
}

TEST(Engine, AForkDrawsOtherSeeds) {
  const auto engine = dummy_engine(Folder(), kConfigs[1]);
  SamplingParams unseeded = seeded(20);
  unseeded.seed.reset();
  unseeded.temperature = 100;
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const bool is_child = fork() == 0;
  const RequestId id = engine->add(Tokens{1}, unseeded);
  const Tokens own = finish(*engine)[id];
  const auto bytes = static_cast<ssize_t>(own.size() * sizeof(own[0]));
  if (is_child) _exit(write(ends[1], own.data(), bytes) == bytes ? 0 : 1);
  close(ends[1]);
  Tokens childs(own.size());
  EXPECT_EQ(read(ends[0], childs.data(), bytes), bytes);
  close(ends[0]);
  EXPECT_NE(own, childs);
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
