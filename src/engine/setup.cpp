#include "engine/setup.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/floats.h"
#include "core/warning.h"
#include "engine/checks.h"
#include "fulmen/backend.h"
#include "kernels/portable.h"
#include "models/families.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"

namespace fulmen::engine {
namespace {

using checkpoint::Json;
using checkpoint::Safetensors;
using models::kLargestSize;

/// Fewer rows would make the log-probabilities of a prompt slow.
constexpr int kLeastLogitRows = 32;

void check_options(const EngineOptions& options) {
  checked("max_model_len", options.max_model_len.value_or(1), 1, kLargestSize);
  checked("max_num_seqs", options.max_num_seqs, 1, 1 << 16);
  checked("max_num_batched_tokens", options.max_num_batched_tokens, 1, kLargestSize);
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

/// A quarter of the free memory; or more, up to nine tenths, if one full context needs it.
std::int64_t usual_cpu_pages(const Setup& setup, std::int64_t one_context) {
  // Mapped weights count as free memory, since the system could drop them.
  const std::int64_t room = runtime::free_memory(Device::cpu()) - setup.weights->mapped_bytes();
  const std::int64_t all = room / setup.info.page_bytes;
  return std::max(all / 4, std::min(one_context, all * 9 / 10));
}

/// What the weights and activations leave of the engine's share, as far as that is free.
std::int64_t usual_gpu_pages(const Setup& setup, const EngineOptions& options) {
  constexpr std::int64_t kWorkspaceAndGraphs = std::int64_t{1} << 30;
  const EngineInfo& info = setup.info;
  const auto share = static_cast<std::int64_t>(
      static_cast<double>(runtime::gpu_memory(info.device)) * options.gpu_memory_utilization);
  const std::int64_t room =
      std::min(share - info.weight_bytes, runtime::free_memory(info.device) - kWorkspaceAndGraphs);
  return (room - models::activation_bytes(setup.model, setup.decoder)) / info.page_bytes;
}

/// Never more than all the sequences of a step could fill.
std::int64_t usual_pages(const Setup& setup, const EngineOptions& options) {
  const EngineInfo& info = setup.info;
  const bool on_cpu = info.device == Device::cpu();
  const std::int64_t one_context = kernels::ceil_div(info.max_model_len, options.block_size);
  const std::int64_t pages =
      on_cpu ? usual_cpu_pages(setup, one_context) : usual_gpu_pages(setup, options);
  if (pages < 1) {
    throw Error(Error::Kind::kDevice,
                concat("the weights leave no memory on ", info.device, " for the key/value cache; ",
                       on_cpu ? "" : "raise gpu_memory_utilization, or ",
                       "set kv_cache_memory_bytes to run all the same"));
  }
  return std::min(pages, one_context * options.max_num_seqs);
}

int cache_pages(const Setup& setup, const EngineOptions& options) {
  if (options.num_gpu_blocks_override) return *options.num_gpu_blocks_override;
  const std::int64_t page_bytes = setup.info.page_bytes;
  const std::optional<std::int64_t> bytes = options.kv_cache_memory_bytes;
  if (bytes && *bytes < page_bytes) {
    refuse("kv_cache_memory_bytes is ", *bytes, "; expected at least one page, ", page_bytes);
  }
  const std::int64_t pages = bytes ? *bytes / page_bytes : usual_pages(setup, options);
  return static_cast<int>(std::min<std::int64_t>(pages, kLargestSize));
}

/// Random weights of a quantised checkpoint's shape are rounded to its format.
void choose_quantization(const std::filesystem::path& folder, const Json& config,
                         const EngineOptions& options, models::Weights::Options& loading,
                         EngineInfo& info) {
  const std::optional<checkpoint::Quantization> stored =
      checkpoint::read_quantization(folder, config);
  if (stored && options.quantization && stored->format != *options.quantization) {
    refuse("quantization is \"", name_of(*options.quantization), "\"; expected none or \"",
           name_of(stored->format), "\", which the checkpoint is in");
  }
  info.quantization = stored ? stored->format : options.quantization;
  if (stored && !options.dummy_weights) {
    loading.stored = stored;
  } else {
    loading.round_to = info.quantization;
  }
}

/// Up to 128 tokens, reading the weights is what takes the time, and rounding would only add to it.
std::optional<int> fp8_tokens(const EngineOptions& options, const EngineInfo& info) {
  if (info.quantization != WeightFormat::kFp8) {
    if (options.fp8_activations != true) return std::nullopt;
    refuse("fp8_activations came with no FP8 weights; expected an FP8 checkpoint or quantization");
  }
  if (options.fp8_activations) return *options.fp8_activations ? std::optional(1) : std::nullopt;
  const bool on_hopper =
      ops::choose_backend({info.device, Backend::kAuto, ops::backend_variable()}).backend ==
      Backend::kSm90;
  return on_hopper && !options.reproducible ? std::optional(129) : std::nullopt;
}

/// Checks that the ranks have the same model, and gives all the smallest cache of any.
void join_ranks(Ranks& ranks, const EngineOptions& options, Setup& setup) {
  EngineInfo& info = setup.info;
  const models::ModelShape& shape = setup.model.shape;
  const std::array<int, 12> own{shape.layers,
                                shape.hidden,
                                shape.vocabulary,
                                info.max_model_len,
                                static_cast<int>(info.device.type),
                                static_cast<int>(info.dtype),
                                static_cast<int>(setup.decoder.cache_dtype),
                                info.quantization ? static_cast<int>(*info.quantization) : -1,
                                options.block_size,
                                options.max_num_seqs,
                                options.max_num_batched_tokens,
                                options.reproducible ? 1 : 0};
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
  info.pages = setup.decoder.pages =
      std::ranges::min(distributed::gather_values(ranks, info.pages));
  setup.collectives = distributed::open_collectives(ranks, info.device);
  setup.decoder.collectives = setup.collectives.get();
}

void load_model(const std::filesystem::path& folder, const EngineOptions& options, Setup& setup) {
  EngineInfo& info = setup.info;
  info.device = choose_device(options);
  const Json config = Json::read(folder / "config.json");
  const models::Loader load = models::loader_for(config);
  info.model_type = config.at("model_type").text();
  models::Weights::Options loading;
  choose_quantization(folder, config, options, loading, info);

  std::optional<Safetensors> files;
  if (!options.dummy_weights) files.emplace(folder);
  info.dtype = options.dtype ? *options.dtype : usual_dtype(info.device, config, files);
  if (!is_float(info.dtype)) {
    refuse("dtype is ", info.dtype, "; expected float32, float16 or bfloat16");
  }
  setup.queue = runtime::open_queue(info.device, options.threads);
  loading.dtype = info.dtype;
  loading.device = info.device;
  loading.context = setup.queue->context();
  loading.progress = options.progress;
  if (setup.ranks) loading.share = {setup.ranks->rank(), setup.ranks->size()};
  setup.weights = std::make_unique<models::Weights>(std::move(files), std::move(loading));
  setup.model = load(config, *setup.weights);
  setup.queue->drain();
  setup.weights->finish();

  info.weight_bytes = setup.weights->bytes();
  info.vocab_size = setup.model.shape.vocabulary;
  setup.defaults = checkpoint::read_generation_config(folder, config, info.vocab_size, options);
  info.eos_token_ids = setup.defaults.eos_tokens;
}

}  // namespace

Setup set_up(const std::filesystem::path& folder, const EngineOptions& options) {
  check_options(options);
  Setup setup;
  if (options.ranks && options.ranks->size() > 1) setup.ranks = options.ranks;
  load_model(folder, options, setup);

  EngineInfo& info = setup.info;
  const models::ModelShape& shape = setup.model.shape;
  info.max_model_len = options.max_model_len.value_or(shape.context);
  if (info.max_model_len > shape.context) {
    refuse("max_model_len is ", info.max_model_len, "; expected at most ", shape.context,
           ", the model's context");
  }
  const DType cache_dtype = options.kv_cache_dtype.value_or(info.dtype);
  if (cache_dtype != info.dtype && cache_dtype != DType::kFloat8E4M3) {
    refuse("kv_cache_dtype is ", cache_dtype, "; expected ", info.dtype, " or ",
           DType::kFloat8E4M3);
  }
  info.page_bytes = options.block_size * models::cache_bytes_per_token(setup.model, cache_dtype);
  setup.decoder = {.max_tokens = options.max_num_batched_tokens,
                   .max_logit_rows = std::max(options.max_num_seqs, kLeastLogitRows),
                   .positions = info.max_model_len,
                   .page_size = options.block_size,
                   .cache_dtype = cache_dtype,
                   .batch_invariant = options.reproducible,
                   .fp8_tokens = fp8_tokens(options, info)};
  info.pages = setup.decoder.pages = cache_pages(setup, options);
  if (setup.ranks) join_ranks(*setup.ranks, options, setup);

  const std::int64_t cache_tokens = std::int64_t{info.pages} * options.block_size;
  setup.decoder.positions =
      static_cast<int>(std::min<std::int64_t>(info.max_model_len, cache_tokens));
  const int most_logprobs = options.max_logprobs < 0 ? shape.vocabulary : options.max_logprobs;
  setup.limits = {.vocabulary = shape.vocabulary,
                  .context = info.max_model_len,
                  .cache_tokens = cache_tokens,
                  .max_logprobs = std::min(most_logprobs, shape.vocabulary)};
  setup.runs_ahead = options.async_scheduling.value_or(info.device != Device::cpu());
  return setup;
}

}  // namespace fulmen::engine
