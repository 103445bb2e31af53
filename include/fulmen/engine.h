// Generates tokens from a language model, for many requests at once.
//
// The engine knows token ids and no text. A program adds requests and calls `step` until there is
// no work left. Options have the names that vLLM gives them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fulmen/error.h"
#include "fulmen/ranks.h"
#include "fulmen/tensor.h"
#include "fulmen/weight.h"

namespace fulmen {

/// What a generated token's log-probabilities are of. A prompt's are always raw.
enum class LogprobsMode : std::uint8_t {
  kRaw,        ///< The model's own logits.
  kProcessed,  ///< The distribution that it was drawn from, after every sampling option.
};

/// Has each step verify guesses at the next tokens. They change no token.
struct SpeculativeConfig {
  /// "ngram", "draft_model", "mtp", "eagle3" or "dflash". By default, what `model` holds.
  std::string method;
  /// The drafter's folder. MTP's is by default the model's own.
  std::filesystem::path model;
  /// The most drafts for a sequence in one step. The default depends on the method.
  std::optional<int> num_speculative_tokens;
  /// The shortest and the longest n-gram to look for.
  std::optional<int> prompt_lookup_min, prompt_lookup_max;
  /// Rounds the drafter's weights.
  std::optional<WeightFormat> quantization;
  /// The number of drafts follows the acceptance and the load, down to none.
  bool adaptive = true;
};

struct EngineOptions {
  /// By default, the best device that can run the model.
  std::optional<Device> device;
  /// fp32, fp16 or bf16. By default the checkpoint's, except that a GPU runs fp32 weights in bf16.
  std::optional<DType> dtype;
  /// The model's dtype, which is the default, or e4m3.
  std::optional<DType> kv_cache_dtype;
  /// Makes up random weights, so that config.json is the only file needed.
  bool dummy_weights = false;
  /// Rounds the layers' weights as they are loaded. A quantised checkpoint needs none.
  std::optional<WeightFormat> quantization;
  /// Rounds each token's inputs of a layer with FP8 weights to FP8 too, which doubles the speed of
  /// large GEMMs on Hopper. By default only there, and neither when `reproducible` nor for a
  /// checkpoint that quantises only its weights.
  std::optional<bool> fp8_activations;
  /// Shares the model among these. Each makes an Engine with the same options but for its device.
  /// The first takes the requests, and the others `follow`.
  std::shared_ptr<Ranks> ranks;

  /// Makes room for `max_loras` adapters at once, each of at most `max_lora_rank`.
  bool enable_lora = false;
  int max_loras = 1;
  int max_lora_rank = 16;

  /// A JSON object whose members replace those of config.json.
  std::string hf_overrides;
  /// If false, only the end tokens of generation_config.json are followed.
  bool generation_config = true;
  /// A JSON object whose members replace those of generation_config.json. null removes one.
  std::string override_generation_config;
  /// End tokens beside the checkpoint's, such as its tokenizer's.
  std::vector<std::int32_t> eos_token_ids;

  /// The most tokens in a prompt and its completion together. By default the model's context;
  /// -1 is as much of that as the cache holds.
  std::optional<int> max_model_len;
  /// The most sequences, and the most tokens, in one step. Longer prompts go in chunks. By default
  /// a step has 2,048 tokens, or on a GPU with 64 GiB or more 8,192 while no sequence decodes.
  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;

  /// Tokens in a page of the key/value cache.
  int block_size = 16;
  /// The cache's size, in bytes or in pages. By default it follows from the free memory.
  std::optional<std::int64_t> kv_cache_memory_bytes;
  std::optional<int> num_gpu_blocks_override;
  /// The share of a GPU's memory that the weights, the activations and that cache may take.
  float gpu_memory_utilization = 0.9F;
  bool enable_prefix_caching = true;

  /// Queues a step before the last one's tokens are known. By default on a GPU, and not on the CPU.
  std::optional<bool> async_scheduling;
  /// Captures no CUDA graphs.
  bool enforce_eager = false;
  std::optional<SpeculativeConfig> speculative_config;

  /// A request's results don't depend on the batch, the chunking, cache hits or preemption.
  bool reproducible = false;
  /// Gives seeds to the requests that have none, in order of arrival. By default it is random.
  std::optional<std::uint64_t> seed;
  /// The largest `logprobs` that a request may ask for; -1 for the whole vocabulary.
  int max_logprobs = 20;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;

  /// CPU threads; 0 means one for each core, within a cgroup's quota.
  int threads = 0;
  /// Told how many bytes of the weights have been loaded.
  std::function<void(std::int64_t done, std::int64_t total)> progress;
};

/// Once `tokens` have followed the start of a model's reasoning, its end is forced.
struct ThinkingBudget {
  std::vector<std::int32_t> start_token_ids;
  std::vector<std::int32_t> end_token_ids;
  int tokens = 0;
  bool has_started = false;  ///< In the prompt.
};

/// A LoRA adapter's weights on the host, from Engine::load_lora.
struct LoraAdapter;

/// What the caller does about a request's `allowed_tokens`.
enum class MaskUpdates : std::uint8_t {
  kEachStep,    ///< It may call Engine::allow between any two steps. The request gets no drafts.
  kWithDrafts,  ///< It does so after each step, with masks for Update::next_drafts too.
  kNever,       ///< The mask stays, so the engine may run ahead.
};

/// Options that are left empty follow the checkpoint's generation_config.json.
struct SamplingParams {
  /// How many completions to make.
  int n = 1;
  /// By default the checkpoint's, or what there is room for. The context always ends a request.
  std::optional<int> max_tokens;
  /// No token that would stop the request is chosen before this many are made.
  int min_tokens = 0;

  /// 0 is greedy.
  std::optional<float> temperature;
  /// 0 and -1 keep all tokens.
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<std::uint64_t> seed;

  /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or
  /// the completion.
  std::optional<float> repetition_penalty;
  /// Taken off a token's logit: for each time, and once, that the completion has it.
  float frequency_penalty = 0;
  float presence_penalty = 0;
  /// Added to logits. -inf bans a token.
  std::map<std::int32_t, float> logit_bias;
  /// The last token of each is banned whenever the prompt and the completion end with the others.
  std::vector<std::vector<std::int32_t>> bad_words_ids;
  /// Unless empty, token t may be chosen only if bit t % 32 of word t / 32 is set. There is a word
  /// for every 32 tokens of the vocabulary. Engine::allow changes it from token to token.
  std::vector<std::uint32_t> allowed_tokens;
  MaskUpdates mask_updates = MaskUpdates::kEachStep;
  std::optional<ThinkingBudget> thinking;

  std::vector<std::int32_t> stop_token_ids;
  bool ignore_eos = false;

  /// Asks for each token's log-probability, and for those of this many of the likeliest tokens.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  /// The same for each draft, by the drafter that made it.
  std::optional<int> draft_logprobs;

  /// Null is the base model. The request waits until its adapter has one of the `max_loras` slots.
  std::shared_ptr<const LoraAdapter> lora;
  /// Only requests with equal salts and the same adapter share pages of the prefix cache.
  std::string cache_salt;
  /// A lower number is served first, and takes the place of a higher one if there is no room.
  int priority = 0;
};

struct TokenLogprobs {
  std::int32_t token = 0;
  float logprob = 0;
  /// The likeliest first. Tokens without any chance are left out.
  std::vector<std::pair<std::int32_t, float>> top;
};

enum class FinishReason : std::uint8_t {
  kStop,    ///< An end token or a stop token, which is the last of the completion.
  kLength,  ///< max_tokens, or the end of the context.
  kError,   ///< No token could be chosen: the logits were not finite, or all were banned.
};

using RequestId = std::uint64_t;

/// What one step did for one completion. With drafts, it gives an update for each new token.
struct Update {
  RequestId request = 0;
  int index = 0;  ///< Among the request's n.
  std::optional<std::int32_t> token;
  std::optional<TokenLogprobs> logprobs;
  /// In the first update of the whole request: one for each token of the prompt but its first.
  std::vector<TokenLogprobs> prompt_logprobs;
  int cached_tokens = 0;  ///< Of the prompt, found in the prefix cache.
  std::optional<FinishReason> finish_reason;
  /// In a completion's first update: how long it waited for its first step.
  std::optional<double> queue_seconds;
  /// With `draft_logprobs`, in a step's first update: the guesses at its token and those after it.
  std::vector<TokenLogprobs> drafts;
  /// With MaskUpdates::kWithDrafts, in a step's last update: guesses at the tokens after this one.
  std::vector<std::int32_t> next_drafts;
};

/// The settings in effect. Bytes are one rank's.
struct EngineInfo {
  std::string model_type;
  Device device;
  DType dtype = DType::kFloat32;
  int vocab_size = 0;
  int max_model_len = 0;
  int pages = 0;
  std::int64_t page_bytes = 0;
  std::int64_t weight_bytes = 0;
  std::vector<std::int32_t> eos_token_ids;
  std::optional<WeightFormat> quantization;
};

struct EngineStats {
  int running = 0;  ///< Completions.
  int waiting = 0;
  int pages_in_use = 0;  ///< Not those that only the prefix cache keeps.
  /// Totals since the start.
  std::int64_t steps = 0;
  std::int64_t preemptions = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t draft_tokens = 0;
  std::int64_t accepted_tokens = 0;  ///< Of those.
};

/// A weight by its name in a checkpoint. It is contiguous, on the CPU or the engine's GPU, and the
/// work that computes it has ended.
struct NamedTensor {
  std::string name;
  TensorView tensor;
};

/// Gives the next weight, which stays valid until it is called again, or nothing at the end.
using WeightSource = std::function<std::optional<NamedTensor>()>;

/// The two parts of an engine's memory.
struct MemoryParts {
  bool weights = true;
  bool kv_cache = true;  ///< With the activations.
};

/// Any thread may call any method. Only `step`, and those that change the weights or the memory,
/// wait for a step that is running.
class Engine {
 public:
  /// `folder` holds config.json and safetensors weights. The engine is done with them on return.
  explicit Engine(const std::filesystem::path& folder, const EngineOptions& options = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Reads and checks an adapter as PEFT saves it, and is done with its files. If it has the
  /// weights of `known`, that is the result, and keeps its slot and its cached prefixes. With
  /// `dummy_weights`, every layer that can take an adapter gets random ones.
  [[nodiscard]] std::shared_ptr<const LoraAdapter> load_lora(
      const std::filesystem::path& folder,
      const std::shared_ptr<const LoraAdapter>& known = {}) const;

  /// Queues a request. Throws, and changes nothing, if it is malformed or could never fit.
  RequestId add(std::span<const std::int32_t> prompt, const SamplingParams& params = {});

  /// Drops a request, or one of its completions: no later step reports on it. Its pages are freed
  /// at once, or when a running step ends. Does nothing if it has finished.
  void cancel(RequestId request, std::optional<int> index = std::nullopt);

  /// Replaces a completion's `allowed_tokens`, which its request must have had, from the next
  /// `step` on. Does nothing if it has finished. Further masks may follow the first, one for the
  /// token after each of its `next_drafts`: the next step verifies as many as have one.
  void allow(RequestId request, int index, std::span<const std::uint32_t> allowed_tokens);

  /// Leaves a completion that has `allowed_tokens` out of every step until the next `allow`.
  void pause(RequestId request, int index);

  /// No later request reuses what was computed for the requests that have started.
  void reset_prefix_cache();

  /// Loads some or all weights again, in any order, wakes them if they sleep, and resets the prefix
  /// cache. It is done with the tensors on return. Throws, and changes nothing, if a request is
  /// open, a name, shape or dtype is wrong, or a folder's config.json describes another model.
  /// After any other fault `add` throws, until a successful update has brought what this one wrote.
  void update_weights(std::span<const NamedTensor> weights);
  void update_weights(const std::filesystem::path& folder);
  /// Each weight is checked only when it comes, so a wrong one is a fault of the second kind.
  void update_weights(const WeightSource& source);

  /// Frees the cache and the weights. Level 1 keeps a copy of the weights on the host, and level 2
  /// discards them. Throws if a request is open. `add` throws until all is back.
  void sleep(int level = 1);
  void wake_up(MemoryParts parts = {});
  [[nodiscard]] bool is_sleeping() const;

  /// Reports on one run of the model. There are no updates if it only worked on prompts, or had no
  /// work that is not paused. If it throws, every later `step` and `add` throws the same.
  std::vector<Update> step();

  /// On a rank other than the first: runs that one's steps, until its Engine is destroyed.
  void follow();

  [[nodiscard]] bool has_work() const;
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] const EngineInfo& info() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace fulmen
