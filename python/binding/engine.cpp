// Options come as dicts with the C++ members' names, and results go back as tuples. An option that
// is missing keeps its default.
#include "engine.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "call.h"
#include "checkpoint/quantization.h"
#include "core/text.h"
#include "fulmen/engine.h"
#include "models/registry.h"
#include "ranks.h"
#include "weights.h"

namespace fulmen::python {
namespace {

using Words = std::vector<std::vector<std::int32_t>>;
/// The members of ThinkingBudget.
using Thinking = std::tuple<std::vector<std::int32_t>, std::vector<std::int32_t>, int, bool>;

struct Adapter {
  std::shared_ptr<const LoraAdapter> weights;
};

template <typename T>
constexpr const char* expectation() {
  if constexpr (std::is_same_v<T, bool>) return "True or False";
  if constexpr (std::is_same_v<T, int>) return "an integer that fits in 32 bits";
  if constexpr (std::is_integral_v<T>) return "an integer that fits in 64 bits";
  if constexpr (std::is_floating_point_v<T>) return "a number";
  if constexpr (std::is_same_v<T, std::vector<std::int32_t>>) return "a list of token ids";
  if constexpr (std::is_same_v<T, std::string>) return "a string of valid Unicode";
  if constexpr (std::is_same_v<T, Words>) return "a list of lists of token ids";
  if constexpr (std::is_same_v<T, Thinking>) return "two lists of token ids, a count and a bool";
  return "a dict from token ids to numbers";
}

template <typename T>
void read(const char* name, nb::handle value, T& to) {
  if (nb::try_cast(value, to)) return;
  constexpr int kLongest = 80;
  const nb::str shown(nb::repr(value)[nb::slice(kLongest)]);
  throw Error(nb::isinstance<nb::int_>(value) && std::is_arithmetic_v<T> ? Error::Kind::kValue
                                                                         : Error::Kind::kType,
              concat(name, " is ", shown.c_str(), "; expected ", expectation<T>()));
}

template <typename T>
void read(const char* name, nb::handle value, std::optional<T>& to) {
  read(name, value, to.emplace());
}

void read(const char* name, nb::handle value, std::string& to) {
  if (nb::bytes bytes; nb::try_cast(value, bytes)) {
    to.assign(bytes.c_str(), bytes.size());
  } else {
    read<std::string>(name, value, to);
  }
}

/// Gives a function that reads one option. None is also an empty string or list.
auto reader_of(const nb::dict& given) {
  return [&given]<typename T>(const char* name, T& to) {
    if (!given.contains(name)) return;
    const nb::object value = given[name];
    if (std::is_arithmetic_v<T> || !value.is_none()) read(name, value, to);
  };
}

std::optional<DType> dtype_named(nb::handle name) {
  for (const DType dtype :
       {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3}) {
    if (name.equal(nb::str(name_of(dtype)))) return dtype;
  }
  return std::nullopt;
}

LogprobsMode logprobs_mode_of(const nb::dict& given) {
  std::string name = "raw_logprobs";
  reader_of(given)("logprobs_mode", name);
  if (name == "raw_logprobs") return LogprobsMode::kRaw;
  if (name == "processed_logprobs") return LogprobsMode::kProcessed;
  refuse("logprobs_mode is ", nb::repr(given["logprobs_mode"]).c_str(),
         "; expected one of raw_logprobs, processed_logprobs");
}

SpeculativeConfig speculative_config(const nb::dict& given) {
  SpeculativeConfig config;
  const auto set = reader_of(given);
  set("method", config.method);
  std::string model, quantization;
  set("model", model);
  config.model = model;
  set("num_speculative_tokens", config.num_speculative_tokens);
  set("prompt_lookup_min", config.prompt_lookup_min);
  set("prompt_lookup_max", config.prompt_lookup_max);
  set("quantization", quantization);
  if (!quantization.empty()) config.quantization = weight_format_named(quantization);
  set("adaptive", config.adaptive);
  return config;
}

EngineOptions engine_options(const nb::dict& given) {
  EngineOptions options;
  const auto set = reader_of(given);
  if (const nb::object gpu = given["gpu"]; !gpu.is_none()) {
    options.device = Device::cuda(nb::cast<int>(gpu));
  } else if (nb::cast<bool>(given["on_cpu"])) {
    options.device = Device::cpu();
  }
  options.dtype = dtype_named(given["dtype"]);
  options.kv_cache_dtype = dtype_named(given["kv_cache_dtype"]);
  set("dummy_weights", options.dummy_weights);
  if (const nb::object name = given["quantization"]; !name.is_none()) {
    options.quantization = weight_format_named(nb::cast<const char*>(name));
  }
  set("fp8_activations", options.fp8_activations);
  set("enable_lora", options.enable_lora);
  set("max_loras", options.max_loras);
  set("max_lora_rank", options.max_lora_rank);
  set("hf_overrides", options.hf_overrides);
  set("generation_config", options.generation_config);
  set("override_generation_config", options.override_generation_config);
  set("eos_token_ids", options.eos_token_ids);
  set("max_model_len", options.max_model_len);
  set("max_num_seqs", options.max_num_seqs);
  set("max_num_batched_tokens", options.max_num_batched_tokens);
  set("block_size", options.block_size);
  set("kv_cache_memory_bytes", options.kv_cache_memory_bytes);
  set("num_gpu_blocks_override", options.num_gpu_blocks_override);
  set("gpu_memory_utilization", options.gpu_memory_utilization);
  set("async_scheduling", options.async_scheduling);
  set("enforce_eager", options.enforce_eager);
  if (const nb::object config = given.attr("get")("speculative_config"); !config.is_none()) {
    options.speculative_config = speculative_config(nb::cast<nb::dict>(config));
  }
  set("enable_prefix_caching", options.enable_prefix_caching);
  set("reproducible", options.reproducible);
  set("seed", options.seed);
  set("max_logprobs", options.max_logprobs);
  options.logprobs_mode = logprobs_mode_of(given);
  set("threads", options.threads);
  return options;
}

std::vector<std::uint32_t> words_of(nb::handle mask) {
  nb::bytes bytes;
  if (!nb::try_cast(mask, bytes) || bytes.size() % sizeof(std::uint32_t) != 0) {
    throw Error(Error::Kind::kType, "allowed_tokens is no bytes of whole 32-bit words");
  }
  std::vector<std::uint32_t> words(bytes.size() / sizeof(std::uint32_t));
  std::copy_n(bytes.c_str(), bytes.size(), reinterpret_cast<char*>(words.data()));
  return words;
}

SamplingParams sampling_params(const nb::dict& given) {
  SamplingParams params;
  const auto set = reader_of(given);
  set("n", params.n);
  set("max_tokens", params.max_tokens);
  set("min_tokens", params.min_tokens);
  set("temperature", params.temperature);
  set("top_k", params.top_k);
  set("top_p", params.top_p);
  set("min_p", params.min_p);
  set("seed", params.seed);
  set("repetition_penalty", params.repetition_penalty);
  set("frequency_penalty", params.frequency_penalty);
  set("presence_penalty", params.presence_penalty);
  set("logit_bias", params.logit_bias);
  set("bad_words_ids", params.bad_words_ids);
  std::optional<Thinking> thinking;
  set("thinking", thinking);
  if (thinking) {
    params.thinking =
        std::apply([](auto... fields) { return ThinkingBudget{fields...}; }, *thinking);
  }
  if (const nb::object mask = given.attr("get")("allowed_tokens"); !mask.is_none()) {
    params.allowed_tokens = words_of(mask);
    bool follows_grammar = false;
    set("follows_grammar", follows_grammar);
    params.mask_updates = follows_grammar ? MaskUpdates::kWithDrafts : MaskUpdates::kNever;
  }
  set("stop_token_ids", params.stop_token_ids);
  set("ignore_eos", params.ignore_eos);
  set("logprobs", params.logprobs);
  set("prompt_logprobs", params.prompt_logprobs);
  set("draft_logprobs", params.draft_logprobs);
  if (const nb::object lora = given.attr("get")("lora"); !lora.is_none()) {
    params.lora = nb::cast<const Adapter&>(lora).weights;
  }
  set("cache_salt", params.cache_salt);
  set("priority", params.priority);
  return params;
}

/// `progress` is called with the GIL, and may raise to end the load.
Engine* open_engine(const nb::bytes& folder, const nb::dict& given, nb::handle progress,
                    nb::handle group) {
  EngineOptions options = engine_options(given);
  if (!group.is_none()) options.ranks = ranks_of(group);
  options.progress = [progress](std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire gil;
    progress(done, total);
  };
  const std::string path(folder.c_str(), folder.size());
  std::unique_ptr<Engine> engine;
  {
    const nb::gil_scoped_release no_gil;
    engine = std::make_unique<Engine>(path, options);
#ifdef __GLIBC__
    malloc_trim(0);  // Parsing a tokenizer leaves tens of megabytes that are free but resident.
#endif
  }
  Call::issue_warnings();
  return engine.release();
}

/// Returns whether the checkpoint is quantised.
bool check_family(const nb::bytes& folder, const std::string& overrides) {
  const std::filesystem::path path = std::string(folder.c_str(), folder.size());
  return checkpoint::read_quantization(path, models::ModelConfig(path, overrides).settings())
      .has_value();
}

Adapter load_lora(const Engine& engine, const nb::bytes& folder, const Adapter* known) {
  const std::string path(folder.c_str(), folder.size());
  const nb::gil_scoped_release no_gil;
  return {engine.load_lora(path, known != nullptr ? known->weights : nullptr)};
}

RequestId add(Engine& engine, nb::handle prompt, const nb::dict& params) {
  std::vector<std::int32_t> tokens;
  read("prompt", prompt, tokens);
  return engine.add(tokens, sampling_params(params));
}

void allow(Engine& engine, RequestId request, int index, nb::handle mask) {
  engine.allow(request, index, words_of(mask));
}

nb::tuple tuple_of(const TokenLogprobs& entry) {
  return nb::make_tuple(entry.token, entry.logprob, entry.top);
}

nb::list list_of(const std::vector<TokenLogprobs>& entries) {
  nb::list tuples;
  for (const TokenLogprobs& entry : entries) tuples.append(tuple_of(entry));
  return tuples;
}

nb::tuple tuple_of(const Update& update) {
  constexpr std::array kReasons{"stop", "length", "error"};
  return nb::make_tuple(
      update.request, update.index, update.token,
      update.logprobs ? nb::object(tuple_of(*update.logprobs)) : nb::none(),
      list_of(update.prompt_logprobs), update.cached_tokens,
      update.finish_reason ? nb::cast(kReasons[static_cast<int>(*update.finish_reason)])
                           : nb::none(),
      update.queue_seconds, update.drafts.empty() ? nb::none() : nb::object(list_of(update.drafts)),
      update.next_drafts.empty() ? nb::none() : nb::cast(update.next_drafts));
}

nb::list step(Engine& engine) {
  std::vector<Update> updates;
  {
    const nb::gil_scoped_release no_gil;
    updates = engine.step();
  }
  Call::issue_warnings();
  nb::list tuples;
  for (const Update& update : updates) tuples.append(tuple_of(update));
  return tuples;
}

nb::tuple info(const Engine& engine) {
  const EngineInfo& info = engine.info();
  return nb::make_tuple(info.model_type, text_of(info.device), name_of(info.dtype), info.vocab_size,
                        info.max_model_len, info.pages, info.page_bytes, info.weight_bytes,
                        info.eos_token_ids,
                        info.quantization ? nb::cast(name_of(*info.quantization)) : nb::none());
}

nb::tuple stats(const Engine& engine) {
  const EngineStats now = engine.stats();
  return nb::make_tuple(now.running, now.waiting, now.pages_in_use, now.steps, now.preemptions,
                        now.prompt_tokens, now.cached_tokens, now.generated_tokens,
                        now.draft_tokens, now.accepted_tokens);
}

}  // namespace

void define_engine(nb::module_& module) {
  using namespace nb::literals;
  const nb::class_<Adapter> adapter(module, "Adapter");
  nb::class_<Engine> engine(module, "Engine");
  define_weight_methods(engine);
  engine.def("load_lora", &load_lora, "folder"_a, "known"_a.none())
      .def("add", &add, "prompt"_a.none(), "params"_a)
      .def("cancel", &Engine::cancel, "request"_a, "index"_a.none() = nb::none())
      .def("allow", &allow, "request"_a, "index"_a, "allowed_tokens"_a)
      .def("pause", &Engine::pause, "request"_a, "index"_a)
      .def("reset_prefix_cache", &Engine::reset_prefix_cache)
      .def("step", &step)
      .def("follow", &Engine::follow, nb::call_guard<nb::gil_scoped_release>())
      .def("info", &info)
      .def("stats", &stats);
  module.def("check_family", &check_family, "folder"_a, "hf_overrides"_a = "");
  module.def("open_engine", &open_engine, "folder"_a, "options"_a, "progress"_a, "group"_a.none(),
             nb::rv_policy::take_ownership);
}

}  // namespace fulmen::python
