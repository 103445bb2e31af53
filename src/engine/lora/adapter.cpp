#include "engine/lora/adapter.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <utility>

#include "checkpoint/peft.h"
#include "checkpoint/random_tensors.h"
#include "engine/checks.h"
#include "ops/layers/copy.h"

namespace fulmen::engine {
namespace {

using checkpoint::dense_view;
using checkpoint::Shape;
using checkpoint::StoredTensor;
using kernels::kLoraRankUnit;
using Module = LoraPlan::Module;

constexpr int kMostSlots = 1 << 10;
constexpr int kHighestRank = 1 << 10;

/// Reading an adapter may go on beside a step, whose threads it leaves alone.
Context one_thread() {
  Context context;
  context.threads = 1;
  return context;
}

kernels::LoraShape shape_of(const layers::LoraSpec& spec, int max_rank) {
  kernels::LoraShape shape{.inputs = spec.inputs.size(), .max_rank = max_rank};
  int end = 0;
  for (const layers::LoraSegment& segment : spec.segments) {
    if (shape.segments == kernels::LoraShape::kMostSegments) {
      refuse("enable_lora came with a model that joins ", segment.module, " to ", shape.segments,
             " other layers; expected fewer");
    }
    for (const checkpoint::Slice& run : segment.rows) end += run.row_count;
    shape.ends[shape.segments++] = end;
  }
  return shape;
}

/// Makes room for a module's matrices, as zeros.
void add_module(const checkpoint::PeftConfig& config, const std::string& name, const Module& module,
                const LoraPlan& plan, AdapterWeights& weights, std::int64_t& bytes) {
  const int rank = config.rank_of(name);
  if (rank > plan.max_rank) {
    refuse("the adapter has rank ", rank, " in ", name, "; expected at most ", plan.max_rank,
           ", which is max_lora_rank");
  }
  AdapterWeights::Entry& entry = weights.entries[module.index];
  if (entry.term.rank > 0) refuse("the adapter has ", name, " under two names; expected one");
  entry = {{kernels::round_up(rank, kLoraRankUnit), config.scale_of(name)}, bytes};
  bytes += std::int64_t{entry.term.rank} * (module.inputs + module.outputs) * size_of(plan.dtype);
}

/// `to` has the tensor's shape.
void convert(const std::string& name, const StoredTensor& tensor, const TensorView& to) {
  const Shape shape{to.shape[0], to.shape[1]};
  std::vector<float> numbers(shape[0] * shape[1]);  // Which also aligns the file's bytes.
  std::memcpy(numbers.data(), tensor.bytes.data(), tensor.bytes.size());
  ops::copy(dense_view(numbers.data(), tensor.dtype.value_or(to.dtype), shape), to, one_thread());
  ops::copy(to, dense_view(numbers.data(), DType::kFloat32, shape), one_thread());
  if (!std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); })) {
    refuse(tensor.file, ": ", name, " has a weight that is not finite in ", to.dtype);
  }
}

const Module& module_of(const checkpoint::PeftWeights::Module& stored, int rank,
                        const LoraPlan& plan) {
  const auto found = plan.modules.find(checkpoint::canonical_name(stored.name));
  if (found == plan.modules.end()) {
    refuse(stored.a.file, " has weights for ", stored.name,
           "; expected only this model's linear layers, and not its head, its routed experts or "
           "kv_b_proj. Check the base model, or merge the adapter with PEFT's merge_and_unload()");
  }
  const Module& module = found->second;
  const Shape a{rank, module.inputs};
  const Shape b{module.outputs, rank};
  if (stored.a.shape != a || stored.b.shape != b) {
    refuse(stored.a.file, ": lora_A and lora_B of ", stored.name, " have shapes ",
           Extents(stored.a.shape), " and ", Extents(stored.b.shape), "; expected ", Extents(a),
           " and ", Extents(b), ", as the model and adapter_config.json say");
  }
  return module;
}

AdapterWeights stored_weights(const std::filesystem::path& folder,
                              const checkpoint::PeftConfig& config, const LoraPlan& plan) {
  const checkpoint::PeftWeights file(folder, plan.skipped);
  AdapterWeights weights{std::vector<AdapterWeights::Entry>(plan.modules.size()), {}};
  std::vector<Module> modules;
  std::int64_t bytes = 0;
  for (const auto& stored : file.modules()) {
    modules.push_back(module_of(stored, config.rank_of(stored.name), plan));
    add_module(config, stored.name, modules.back(), plan, weights, bytes);
  }
  weights.matrices.resize(bytes);
  for (std::size_t i = 0; i < modules.size(); ++i) {
    const auto& [name, a, b] = file.modules()[i];
    convert(name, a, slice(weights.a(modules[i], plan.dtype), 0, 0, a.shape[0]));
    convert(name, b, slice(weights.b(modules[i], plan.dtype), 1, 0, a.shape[0]));
  }
  return weights;
}

/// For every module. The folder's name is the seed.
AdapterWeights random_weights(const std::filesystem::path& folder,
                              const checkpoint::PeftConfig& config, const LoraPlan& plan) {
  AdapterWeights weights{std::vector<AdapterWeights::Entry>(plan.modules.size()), {}};
  std::int64_t bytes = 0;
  for (const auto& [name, module] : plan.modules) {
    add_module(config, name, module, plan, weights, bytes);
  }
  weights.matrices.resize(bytes);
  checkpoint::RandomTensors random(plan.dtype, Device::cpu(), one_thread());
  for (const auto& [name, module] : plan.modules) {
    for (const TensorView& to : {weights.a(module, plan.dtype), weights.b(module, plan.dtype)}) {
      ops::copy(random.get((folder / name).string(), {to.shape[0], to.shape[1]}, {}), to,
                one_thread());
    }
  }
  return weights;
}

bool are_equal(const AdapterWeights& one, const AdapterWeights& other) {
  const auto fields = [](const AdapterWeights::Entry& entry) {
    return std::tuple(entry.term.rank, entry.term.scale, entry.offset);
  };
  return std::ranges::equal(one.entries, other.entries, {}, fields, fields) &&
         one.matrices == other.matrices;
}

}  // namespace

std::int64_t LoraPlan::bytes() const {
  std::int64_t elements = 0;
  for (const ops::LoraWeights& layer : layers) elements += layer.shape.elements();
  return elements * slots * size_of(dtype);
}

std::shared_ptr<const LoraPlan> plan_lora(const EngineOptions& options,
                                          const layers::Builder& model) {
  if (!options.enable_lora) return nullptr;
  const auto plan = std::make_shared<LoraPlan>();
  plan->specs = model.loras;
  plan->skipped = model.parameters.skipped();
  plan->slots = checked("max_loras", options.max_loras, 1, kMostSlots);
  plan->max_rank = checked("max_lora_rank", options.max_lora_rank, 1, kHighestRank);
  plan->dtype = model.parameters.options().dtype;
  plan->dummy_weights = options.dummy_weights;
  const int padded = kernels::round_up(plan->max_rank, kLoraRankUnit);
  for (const layers::LoraSpec& spec : plan->specs) {
    plan->layers.push_back({shape_of(spec, padded), padded, {}, {}});
    for (const layers::LoraSegment& segment : spec.segments) {
      plan->modules.try_emplace(checkpoint::canonical_name(segment.module),
                                Module{0, segment.outputs, segment.inputs});
    }
  }
  int index = 0;
  for (auto& entry : plan->modules) entry.second.index = index++;
  return plan;
}

TensorView AdapterWeights::a(const Module& module, DType dtype) const {
  const Entry& entry = entries[module.index];
  return dense_view(matrices.data() + entry.offset, dtype, {entry.term.rank, module.inputs});
}

TensorView AdapterWeights::b(const Module& module, DType dtype) const {
  const int rank = entries[module.index].term.rank;
  return dense_view(slice(a(module, dtype), 0, rank, 0).data, dtype, {module.outputs, rank});
}

std::shared_ptr<const LoraAdapter> read_adapter(const std::filesystem::path& folder,
                                                const std::shared_ptr<const LoraPlan>& plan,
                                                const std::shared_ptr<const LoraAdapter>& known) {
  static std::atomic<std::uint64_t> last_id = 0;
  if (plan == nullptr) refuse("an adapter came to an engine without enable_lora; expected it set");
  const checkpoint::PeftConfig config(folder);
  AdapterWeights weights = plan->dummy_weights ? random_weights(folder, config, *plan)
                                               : stored_weights(folder, config, *plan);
  if (known != nullptr && known->plan == plan && are_equal(known->weights, weights)) return known;
  return std::make_shared<LoraAdapter>(LoraAdapter{++last_id, plan, std::move(weights)});
}

}  // namespace fulmen::engine
