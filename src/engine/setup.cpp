#include "engine/setup.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "checkpoint/mapped_file.h"
#include "core/floats.h"
#include "core/warning.h"
#include "engine/cache_size.h"
#include "engine/checks.h"
#include "engine/quantization_choice.h"
#include "fulmen/backend.h"
#include "kernels/params/attention.h"
#include "kernels/portable.h"
#include "models/registry.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"

namespace fulmen::engine {
namespace {

using checkpoint::Json;
using checkpoint::kLargestSize;
using checkpoint::Parameters;
using checkpoint::Safetensors;

/// Fewer rows would make the log-probabilities of a prompt slow.
constexpr int kLeastLogitRows = 32;
/// A draft model pays only for few sequences, and its recurrent states are large.
constexpr int kMostDraftStates = 16;

void check_options(const EngineOptions& options) {
  checked("max_model_len", options.max_model_len.value_or(1), 1, kLargestSize);
  checked("max_num_seqs", options.max_num_seqs, 1, 1 << 16);
  checked("max_num_batched_tokens", options.max_num_batched_tokens.value_or(1), 1, kLargestSize);
  checked("block_size", options.block_size, 1, 1 << 12);
  checked("num_gpu_blocks_override", options.num_gpu_blocks_override.value_or(1), 1, kLargestSize);
  checked("max_logprobs", options.max_logprobs, -1, kLargestSize);
  checked("gpu_memory_utilization", options.gpu_memory_utilization, 0.0F, 1.0F);
  if (options.ranks) checked("the rank", options.ranks->rank(), 0, options.ranks->size() - 1);
  checked("threads", options.threads, 0, 1 << 12);
  if (options.kv_cache_memory_bytes && options.num_gpu_blocks_override) {
    refuse("kv_cache_memory_bytes came with num_gpu_blocks_override; expected at most one");
  }
}

Device choose_device(const EngineOptions& options) {
  const Device device = options.device.value_or(Device::cuda());
  if (device.type == Device::Type::kCpu) return Device::cpu();
  const std::string problem =
      ops::choose_backend({device, Backend::kAuto, ops::backend_variable()}).problem;
  if (problem.empty()) return device;
  if (options.device) throw Error(Error::Kind::kDevice, problem);
  if (devices().size() > 1) warn(concat("running on the CPU: ", problem));
  return Device::cpu();
}

/// Each step reads all the weights, and with experts that takes longer than a small step's
/// arithmetic. But a large step needs memory, and keeps decoding sequences waiting.
void choose_step_sizes(const EngineOptions& options, Setup& setup) {
  constexpr int kUsualTokens = 2048;
  constexpr std::int64_t kLargeMemory = std::int64_t{64} << 30;
  const Device device = setup.info.device;
  const bool has_room = device != Device::cpu() && runtime::gpu_memory(device) >= kLargeMemory;
  setup.max_tokens = options.max_num_batched_tokens.value_or(kUsualTokens * (has_room ? 4 : 1));
  setup.max_tokens_beside_decodes = options.max_num_batched_tokens.value_or(kUsualTokens);
}

/// The one that config.json names, or else that of the largest tensor.
DType checkpoint_dtype(const Json& config, const std::optional<Safetensors>& files) {
  if (const auto named = config.find(config.find("dtype") ? "dtype" : "torch_dtype")) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      if (named->text() == name_of(dtype)) return dtype;
    }
    named->reject(R"("float32", "float16" or "bfloat16")");
  }
  DType dtype = DType::kFloat32;
  if (!files) return dtype;
  std::size_t largest = 0;
  for (const auto& entry : files->tensors()) {
    const DType stored = entry.second.dtype.value_or(DType::kInt32);
    if (!is_float(stored) || entry.second.bytes.size() <= largest) continue;
    largest = entry.second.bytes.size();
    dtype = stored;
  }
  return dtype;
}

/// On a GPU, fp32 is several times slower than 16 bits, so it has to be asked for.
DType usual_dtype(Device device, const Json& config, const std::optional<Safetensors>& files) {
  const DType dtype = checkpoint_dtype(config, files);
  if (!ops::computes_bfloat16(device)) return DType::kFloat16;
  return device != Device::cpu() && dtype == DType::kFloat32 ? DType::kBFloat16 : dtype;
}

bool is_hopper(Device device) {
  return ops::choose_backend({device, Backend::kAuto, ops::backend_variable()}).backend ==
         Backend::kSm90;
}

/// It never follows the size of a step, or a request's precision would depend on its neighbours.
bool rounds_activations(const EngineOptions& options, const EngineInfo& info,
                        const std::optional<checkpoint::Quantization>& stored) {
  if (stored ? !stored->has_fp8 : info.quantization != WeightFormat::kFp8) {
    if (options.fp8_activations != true) return false;
    refuse("fp8_activations came with no FP8 weights; expected an FP8 checkpoint or quantization");
  }
  return options.fp8_activations.value_or(is_hopper(info.device) && !options.reproducible &&
                                          !(stored && stored->weights_only));
}

/// Checks that the ranks have the same model, and gives all the smallest cache of any.
void join_ranks(Ranks& ranks, const EngineOptions& options, Setup& setup) {
  EngineInfo& info = setup.info;
  const models::ModelShape& shape = setup.model->shape();
  const std::array own{shape.layers,
                       shape.hidden,
                       shape.vocabulary,
                       info.max_model_len,
                       static_cast<int>(info.device.type),
                       static_cast<int>(info.dtype),
                       static_cast<int>(setup.memory.cache_dtype),
                       info.quantization ? static_cast<int>(*info.quantization) : -1,
                       options.block_size,
                       options.max_num_seqs,
                       setup.max_tokens,
                       options.reproducible ? 1 : 0,
                       setup.pass.fp8_activations ? 1 : 0,
                       setup.lora ? setup.lora->slots : 0,
                       setup.lora ? setup.lora->max_rank : 0,
                       setup.speculation ? setup.speculation->drafts : 0};
  const auto all = distributed::gather_values(ranks, own);
  if (const auto odd = std::ranges::find_if(all, [&](const auto& each) { return each != all[0]; });
      odd != all.end()) {
    refuse("rank ", odd - all.begin(),
           " has another model, kind of device or options than rank 0; expected the same");
  }
  // NCCL adds in an order that depends on a tensor's size, which only two terms don't mind.
  if (options.reproducible && info.device != Device::cpu() && ranks.size() > 2) {
    refuse("reproducible came with ", ranks.size(), " GPUs; expected at most 2");
  }
  info.pages = std::ranges::min(distributed::gather_values(ranks, info.pages));
  setup.memory.state_slots =
      std::ranges::min(distributed::gather_values(ranks, setup.memory.state_slots));
  setup.collectives = distributed::open_collectives(ranks, info.device);
}

/// Reads no weight yet, so that a bad option or setting is refused at once.
void declare_model(const std::filesystem::path& folder, const EngineOptions& options,
                   Setup& setup) {
  EngineInfo& info = setup.info;
  info.device = choose_device(options);
  choose_step_sizes(options, setup);
  const models::ModelConfig model(folder, options.hf_overrides);
  const Json& config = model.settings();
  info.model_type = config.at("model_type").text();
  Parameters::Options loading;
  info.quantization =
      choose_quantization(folder, config, options.quantization, options.dummy_weights, loading);

  std::optional<Safetensors> files;
  if (!options.dummy_weights) files.emplace(folder);
  info.dtype = options.dtype ? *options.dtype : usual_dtype(info.device, config, files);
  if (!is_float(info.dtype)) {
    refuse("dtype is ", info.dtype, "; expected float32, float16 or bfloat16");
  }
  const layers::Shard shard =
      setup.ranks ? layers::Shard{setup.ranks->rank(), setup.ranks->size()} : layers::Shard{};
  setup.pass = {info.dtype, info.device, shard.size, options.reproducible,
                rounds_activations(options, info, loading.stored)};
  setup.queue = runtime::open_queue(info.device, options.threads);
  loading.dtype = info.dtype;
  loading.device = info.device;
  loading.context = setup.queue->context();
  setup.parameters = std::make_unique<Parameters>(std::move(files), std::move(loading));

  layers::Builder builder{*setup.parameters, shard, options.max_model_len};
  setup.model = model.build(builder);
  if (options.speculative_config) {
    setup.speculation = declare_speculation(options, setup.max_tokens_beside_decodes,
                                            {model, *setup.model, builder});
  }
  setup.rebuild = [model, shard, context = options.max_model_len](Setup& built) {
    built.parameters->declare_again();
    layers::Builder again{*built.parameters, shard, context};
    built.model = model.build(again);
    if (built.speculation) built.speculation->rebuild(*built.model, again);
    built.memory.states = std::move(again.states);
  };
  setup.check_config = [model, context = options.max_model_len,
                        stored = setup.parameters->options().stored](const auto& other) {
    if (!checkpoint::is_file(other / "config.json")) return;
    model.check_same_model(other, context);
    if (stored) check_same_quantization(*stored, other);
  };
  setup.memory.caches = std::move(builder.caches);
  setup.memory.states = std::move(builder.states);
  setup.memory.state_dtype = info.dtype;
  setup.memory.ropes = std::move(builder.ropes);
  setup.lora = plan_lora(options, builder);
  info.weight_bytes = setup.parameters->bytes();
  if (const checkpoint::Parameters* own = setup.drafter_parameters())
    info.weight_bytes += own->bytes();
  info.vocab_size = setup.model->shape().vocabulary;
  setup.defaults = read_generation_config(folder, config, info.vocab_size, options);
  info.eos_token_ids = setup.defaults.eos_tokens;
}

/// By dry passes over the largest step, and over the largest that only decodes.
void measure_activations(Setup& setup) {
  const auto ids = [](int count) {
    return TensorView::contiguous(nullptr, DType::kInt32, {count});
  };
  const int sequences = setup.max_sequences;
  MemoryPlan& memory = setup.memory;
  const auto count = [&](const layers::Pass& pass) {
    memory.arena_bytes = std::max(memory.arena_bytes, pass.peak_bytes());
    memory.workspace_bytes = std::max(memory.workspace_bytes, pass.workspace_bytes());
  };
  const std::optional<Speculation>& speculation = setup.speculation;
  for (const bool shares_prefixes : {false, true}) {
    layers::Batch batch;
    batch.tokens = ids(shares_prefixes ? sequences : setup.max_tokens);
    batch.final_slots = ids(sequences);
    if (shares_prefixes) batch.prefixes.emplace();
    if (speculation && speculation->has_network() && !shares_prefixes) {
      layers::Pass pass(setup.pass, batch);
      speculation->head(pass, speculation->body(pass, {}, memory.features),
                        ids(setup.max_logit_rows));
      count(pass);
    }
    if (speculation) speculation->tap(batch, memory.features);
    if (setup.lora) batch.lora = {{}, setup.lora->layers};
    layers::Pass pass(setup.pass, batch);
    layers::Residual stream = setup.model->embed(pass);
    const TensorView states = setup.model->body(pass, stream);
    setup.model->head(pass, states, ids(setup.max_logit_rows));
    if (speculation) speculation->fill(pass, states, batch.tokens, memory.features);
    count(pass);
  }
}

/// The first step would find this too, but only after all the weights are loaded.
void check_wide_heads(const Setup& setup) {
  const EngineInfo& info = setup.info;
  if (ops::computes_bfloat16(info.device)) return;
  for (const layers::CacheSpec& cache : setup.memory.caches) {
    if (cache.key_dim <= kernels::kMaxHeadDim) continue;
    refuse(info.model_type, " has keys of ", cache.key_dim, " dims, which ", info.device,
           " can't take; expected a GPU of sm_80 or newer, or the CPU");
  }
}

/// All but the number of pages.
void plan_memory(const EngineOptions& options, Setup& setup) {
  EngineInfo& info = setup.info;
  MemoryPlan& memory = setup.memory;
  const models::ModelShape& shape = setup.model->shape();
  info.max_model_len = options.max_model_len.value_or(shape.usual_context);
  if (info.max_model_len > shape.context) {
    refuse("max_model_len is ", info.max_model_len, "; expected at most ", shape.context,
           ", the model's context");
  }
  memory.cache_dtype = options.kv_cache_dtype.value_or(info.dtype);
  if (memory.cache_dtype != info.dtype && memory.cache_dtype != DType::kFloat8E4M3) {
    refuse("kv_cache_dtype is ", memory.cache_dtype, "; expected ", info.dtype, " or ",
           DType::kFloat8E4M3);
  }
  memory.page_size = options.block_size;
  memory.positions = info.max_model_len;
  setup.cache = plan_cache(memory.windows(), info.max_model_len);
  info.page_bytes = memory.page_bytes(setup.cache);
  if (setup.speculation) {
    memory.verified_tokens = setup.speculation->most_tokens;
    memory.draft_states = setup.speculation->model_states;
    memory.draft_sequences = std::min(options.max_num_seqs, kMostDraftStates);
    memory.features = setup.speculation->outline_features(setup.max_tokens, options.max_num_seqs,
                                                          shape, info.dtype);
  }
  setup.max_sequences = std::min(options.max_num_seqs, setup.max_tokens);
  setup.max_logit_rows = std::max({options.max_num_seqs, kLeastLogitRows, memory.verified_tokens});
  measure_activations(setup);
}

}  // namespace

Setup set_up(const std::filesystem::path& folder, EngineOptions options) {
  const bool fits_context = options.max_model_len == -1;
  if (fits_context) options.max_model_len.reset();
  check_options(options);
  Setup setup;
  if (options.ranks && options.ranks->size() > 1) setup.ranks = options.ranks;
  declare_model(folder, options, setup);
  check_wide_heads(setup);
  plan_memory(options, setup);
  setup.parameters->load_all(options.progress);
  if (checkpoint::Parameters* own = setup.drafter_parameters()) own->load_all(options.progress);
  setup.queue->drain();

  EngineInfo& info = setup.info;
  const models::ModelShape& shape = setup.model->shape();
  size_cache(options, setup);
  if (setup.ranks) join_ranks(*setup.ranks, options, setup);
  const std::int64_t cache_tokens = cache_capacity(setup.cache, info.pages, options.block_size);
  setup.memory.positions =
      static_cast<int>(std::min<std::int64_t>(info.max_model_len, cache_tokens));
  if (fits_context) info.max_model_len = setup.memory.positions;
  const int most_logprobs = options.max_logprobs < 0 ? shape.vocabulary : options.max_logprobs;
  setup.limits = {.vocabulary = shape.vocabulary,
                  .context = info.max_model_len,
                  .cache_tokens = cache_tokens,
                  .max_logprobs = std::min(most_logprobs, shape.vocabulary),
                  .lora = setup.lora.get()};
  setup.runs_ahead = options.async_scheduling.value_or(info.device != Device::cpu());
  return setup;
}

}  // namespace fulmen::engine
