#include "engine/upkeep.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <utility>

#include "core/text.h"

namespace fulmen::engine {
namespace {

bool is_contiguous(const TensorView& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

std::int64_t bytes_of(const TensorView& tensor) {
  return checkpoint::count_elements(checkpoint::shape_of(tensor)) * size_of(tensor.dtype);
}

}  // namespace

checkpoint::Updater& Upkeep::updater() {
  return updater_ ? *updater_ : updater_.emplace(*setup_.parameters);
}

void Upkeep::check(const NamedTensor& weight) {
  const auto& [name, tensor] = weight;
  if (tensor.rank < 0 || tensor.rank > TensorView::kMaxRank || tensor.data == nullptr ||
      !is_contiguous(tensor)) {
    refuse("tensor ", name, " is empty or not contiguous; expected densely packed elements");
  }
  if (tensor.device != Device::cpu() && tensor.device != setup_.info.device) {
    refuse("tensor ", name, " is on ", tensor.device, "; expected the CPU or the engine's device, ",
           setup_.info.device);
  }
  updater().check(name, tensor);
}

void Upkeep::update(std::span<const NamedTensor> weights) {
  for (const NamedTensor& weight : weights) check(weight);
  run_update([&] {
    for (const NamedTensor& weight : weights) lead(Action::kWrite, weight);
  });
}

void Upkeep::update(const std::filesystem::path& folder) {
  if (checkpoint::is_file(folder / "adapter_config.json")) {
    refuse(folder.string(), " holds an adapter, which would be left out; expected merged weights");
  }
  const checkpoint::Safetensors files(folder);
  const checkpoint::StoredTensors tensors = updater().check(files);
  setup_.check_config(folder);
  run_update([&] {
    for (const auto& entry : tensors) {
      const checkpoint::StoredTensor& stored = entry.second;
      checkpoint::read(stored, stored.dtype.value_or(DType::kFloat32), stored.shape,
                       [&](const TensorView& view) {
                         lead(Action::kWrite, {entry.first, view});
                       });
    }
  });
}

void Upkeep::update(const WeightSource& source) {
  run_update([&] {
    while (const std::optional<NamedTensor> weight = source()) {
      check(*weight);
      lead(Action::kWrite, *weight);
      setup_.queue->drain();  // The source may now reuse the tensor's memory.
    }
  });
}

void Upkeep::run_update(const std::function<void()>& write_all) {
  wake_up({.kv_cache = false});
  try {
    write_all();
    lead(Action::kFinish);
  } catch (...) {
    if (!runner_.is_out_of_step()) lead(Action::kAbandon);
    throw;
  }
}

void Upkeep::sleep(bool keeps_weights) {
  lead(keeps_weights ? Action::kOffload : Action::kDiscard);
}

void Upkeep::wake_up(MemoryParts parts) {
  if (parts.weights && weights_sleep_) lead(Action::kWakeWeights);
  if (parts.kv_cache && cache_sleeps_) lead(Action::kWakeCache);
}

std::string Upkeep::obstacle() const {
  if (runner_.is_out_of_step()) return "an exchange between the ranks was cut short";
  if (is_sleeping()) {
    return concat("the engine's ",
                  !cache_sleeps_   ? "weights are"
                  : weights_sleep_ ? "weights and kv_cache are"
                                   : "kv_cache is",
                  " asleep; call wake_up first");
  }
  const std::string missing = updater_ ? updater_->missing() : "";
  if (missing.empty()) return {};
  return concat("the engine lacks ", missing,
                ", after a sleep at level 2 or an update that failed; send what it lacks with "
                "update_weights");
}

void Upkeep::lead(Action action, const NamedTensor& weight) {
  Order order{action, weight.name.size(), weight.tensor};
  if (runner_.is_out_of_step()) throw Error(Error::Kind::kDevice, obstacle());
  if (setup_.ranks) {
    runner_.interrupt_followers();
    setup_.ranks->broadcast(std::as_writable_bytes(std::span(&order, 1)));
  }
  carry_out(order, weight.name);
  runner_.resume_followers();
}

void Upkeep::follow() {
  Order order{};
  setup_.ranks->broadcast(std::as_writable_bytes(std::span(&order, 1)));
  try {
    carry_out(order, std::string(order.name_size, ' '));
  } catch (const std::exception&) {
    return;  // The first rank has it too. If that one is lost, the next broadcast throws.
  }
}

void Upkeep::carry_out(const Order& order, std::string name) {
  switch (order.action) {
    case Action::kWrite:
      return write(std::move(name), order.tensor);
    case Action::kFinish:
      together([&] {
        updater().apply([this] { rebuild(); });
        setup_.queue->set_mark(0);  // Unlike a drain, this reports a fault of the GPU.
        setup_.queue->wait_for(0);
      });
      return updater().end(true);
    case Action::kAbandon:
      setup_.queue->drain();
      return updater().end(false);
    case Action::kOffload:
    case Action::kDiscard:
      return together([&] { release(order.action == Action::kOffload); });
    case Action::kWakeWeights:
      together([&] {
        setup_.parameters->restore();
        if (checkpoint::Parameters* own = setup_.drafter_parameters()) own->restore();
        rebuild();
      });
      weights_sleep_ = false;
      return;
    case Action::kWakeCache:
      together([&] { runner_.restore_memory(); });
      cache_sleeps_ = false;
      return;
  }
}

void Upkeep::write(std::string name, TensorView tensor) {
  const bool on_host = tensor.device == Device::cpu();
  const Context& context = setup_.queue->context();
  runtime::Tensor received;
  if (setup_.ranks) {
    setup_.ranks->broadcast(std::as_writable_bytes(std::span(name)));
    together([&] {
      const bool sends = setup_.ranks->rank() == 0;
      if (sends && !on_host) return;
      if (!on_host) tensor.device = setup_.info.device;
      received = {DType::kUInt8, {bytes_of(tensor)}, tensor.device, runtime::Tensor::Use::kWholly};
      // The host's broadcast may write to the sender's bytes too, and a file's are read-only.
      if (sends) std::memcpy(received.view().data, tensor.data, bytes_of(tensor));
      tensor.data = received.view().data;
    });
    const std::span bytes(static_cast<std::byte*>(tensor.data), bytes_of(tensor));
    if (on_host) {
      setup_.ranks->broadcast(bytes);
    } else {
      setup_.collectives->broadcast(bytes, context);
    }
  }
  together([&] {
    updater().write(name, tensor);
    if (setup_.ranks) setup_.queue->drain();
  });
}

void Upkeep::release(bool keeps_weights) {
  setup_.queue->drain();
  weights_sleep_ = cache_sleeps_ = true;
  setup_.queue->reset();
  runner_.release_memory();
  if (!keeps_weights) updater().discard();
  setup_.parameters->release(keeps_weights);
  // A trainer doesn't have the drafter's.
  if (checkpoint::Parameters* own = setup_.drafter_parameters()) own->release(true);
}

void Upkeep::rebuild() {
  setup_.queue->drain();
  setup_.queue->reset();
  setup_.rebuild(setup_);
}

void Upkeep::together(const std::function<void()>& work) {
  if (!setup_.ranks) return work();
  std::array<char, 256> own{};
  std::exception_ptr fault;
  try {
    work();
  } catch (const std::exception& error) {
    fault = std::current_exception();
    concat("rank ", setup_.ranks->rank(), ": ", error.what()).copy(own.data(), own.size() - 1);
  }
  const auto all = distributed::gather_values(*setup_.ranks, own);
  const auto failed = std::ranges::find_if(all, [](const auto& text) { return text[0] != '\0'; });
  if (failed == all.end()) return;
  runner_.resume_followers();
  if (fault) std::rethrow_exception(fault);
  throw Error(Error::Kind::kDevice, failed->data());
}

}  // namespace fulmen::engine
