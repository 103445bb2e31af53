#include "models/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "core/text.h"
#include "core/views.h"
#include "core/warning.h"
#include "ops/copy.h"

namespace fulmen::models {
namespace {

using checkpoint::StoredTensor;

/// Tensors that older checkpoints store though they follow from config.json.
constexpr std::array kDerived{".attn.bias", ".masked_bias", ".causal_mask", ".inv_freq"};

std::int64_t columns_of(const WeightPart& part) {
  return part.shape.size() == 2 ? part.shape[1] : 1;
}

std::optional<DType> float_dtype(const StoredTensor& tensor) {
  const bool is_float = tensor.dtype == DType::kFloat32 || tensor.dtype == DType::kFloat16 ||
                        tensor.dtype == DType::kBFloat16;
  return is_float ? tensor.dtype : std::nullopt;
}

}  // namespace

Weights::Weights(std::optional<checkpoint::Safetensors> files, Options options)
    : files_(std::move(files)), options_(std::move(options)) {
  if (!files_) return;
  for (const auto& [name, tensor] : files_->tensors()) stored_bytes_ += std::ssize(tensor.bytes);
}

bool Weights::is_stored(const std::string& name) const {
  return files_ && files_->tensors().contains(name);
}

std::string Weights::prefix_if_used(const std::string& prefix) const {
  if (!files_) return prefix;
  const auto next = files_->tensors().lower_bound(prefix);
  return next != files_->tensors().end() && next->first.starts_with(prefix) ? prefix : "";
}

TensorView Weights::join(const std::vector<WeightPart>& parts) {
  const WeightPart& lead = parts.front();
  const std::int64_t columns = columns_of(lead);
  std::int64_t rows = 0;
  std::vector<Source> sources;
  for (const WeightPart& part : parts) {
    rows += part.count;
    if (files_) sources.push_back(source_of(*files_, part));
  }

  TensorView whole;
  if (files_ && lie_ready(sources)) {
    whole = TensorView::contiguous(const_cast<char*>(sources.front().bytes.data()), dtype(),
                                   {rows, columns});
    mapped_bytes_ += rows * columns * size_of(dtype());
  } else {
    whole = allocate(lead.name, rows, columns);
    std::int64_t row = 0;
    for (std::size_t i = 0; i < sources.size(); row += parts[i++].count) {
      copy_in(sources[i], slice(whole, 0, row, parts[i].count));
    }
    const bool is_norm = lead.shape.size() == 1 && lead.name.ends_with("weight");
    if (!files_) randomize(whole, is_norm ? 1 : 0);
  }
  bytes_ += rows * columns * size_of(dtype());
  if (options_.progress && read_bytes_ < stored_bytes_)
    options_.progress(read_bytes_, stored_bytes_);
  return lead.shape.size() == 2 ? whole : select(swap_axes(whole), 0);
}

void Weights::finish() const {
  if (!files_) return;
  if (options_.progress) options_.progress(stored_bytes_, stored_bytes_);
  std::vector<std::string_view> unused;
  for (const auto& entry : files_->tensors()) {
    const std::string& name = entry.first;
    const auto ends_name = [&name](const char* end) { return name.ends_with(end); };
    if (!used_.contains(name) && std::ranges::none_of(kDerived, ends_name)) unused.push_back(name);
  }
  if (unused.empty()) return;
  warn(concat("the model that config.json describes has no place for ", unused.size(),
              " of the stored tensors, such as ", unused.front()));
}

Weights::Source Weights::source_of(const checkpoint::Safetensors& files, const WeightPart& part) {
  const auto entry = files.tensors().find(part.name);
  if (entry == files.tensors().end()) refuse("tensor ", part.name, " is missing from the weights");
  const StoredTensor& tensor = entry->second;
  if (tensor.shape != part.shape) {
    refuse(tensor.file, ": tensor ", part.name, " has shape ", Extents(tensor.shape), "; expected ",
           Extents(part.shape), ", as config.json says");
  }
  const std::optional<DType> stored = float_dtype(tensor);
  if (!stored) {
    refuse(tensor.file, ": tensor ", part.name, " has dtype ", tensor.dtype_name,
           "; expected F32, F16 or BF16");
  }
  const std::int64_t row_bytes = columns_of(part) * size_of(*stored);
  used_.insert(part.name);
  read_bytes_ += part.count * row_bytes;
  return {tensor.bytes.substr(part.first * row_bytes, part.count * row_bytes), *stored};
}

/// Files sort their tensors by name, which often leaves an MLP's gate and up side by side.
bool Weights::lie_ready(const std::vector<Source>& sources) const {
  const char* next = sources.front().bytes.data();
  if (device() != Device::cpu()) return false;
  if (reinterpret_cast<std::uintptr_t>(next) % size_of(dtype()) != 0) return false;
  for (const Source& source : sources) {
    if (source.dtype != dtype() || source.bytes.data() != next) return false;
    next += source.bytes.size();
  }
  return true;
}

TensorView Weights::allocate(const std::string& name, std::int64_t rows, std::int64_t columns) {
  const std::int64_t room = ops::free_memory(device());
  if (rows > room / size_of(dtype()) / columns) {
    throw Error(Error::Kind::kDevice,
                concat("the model doesn't fit the memory of ", device(), ": after ", bytes_,
                       " bytes of weights, only ", room, " are left for ", name));
  }
  return copies_
      .emplace_back(ops::Tensor(dtype(), {rows, columns}, device(), ops::Tensor::Use::kWholly))
      .view();
}

/// Goes through a small buffer, as a file need not align its elements.
void Weights::copy_in(Source source, const TensorView& to) const {
  constexpr std::int64_t kBlockBytes = 1 << 20;
  const std::int64_t columns = to.shape[1];
  const std::int64_t row_bytes = columns * size_of(source.dtype);
  const std::int64_t block_rows = std::clamp<std::int64_t>(kBlockBytes / row_bytes, 1, to.shape[0]);
  const ops::Tensor block(source.dtype, {block_rows, columns}, Device::cpu());
  for (std::int64_t row = 0; row < to.shape[0]; row += block_rows) {
    const std::int64_t count = std::min(block_rows, to.shape[0] - row);
    const std::string_view bytes = source.bytes.substr(row * row_bytes, count * row_bytes);
    std::memcpy(block.view().data, bytes.data(), bytes.size());
    checkpoint::MappedFile::evict(bytes);
    ops::copy(first_rows(block.view(), count), slice(to, 0, row, count), options_.context);
  }
}

/// Each row is a window on one run of random numbers, which is quick and keeps the rows apart.
void Weights::randomize(const TensorView& to, float mean) {
  const std::int64_t rows = to.shape[0];
  const std::int64_t columns = to.shape[1];
  std::minstd_rand generator(copies_.size());
  std::normal_distribution<float> normal(mean, 0.02F);
  std::vector<float> numbers(rows + columns);
  for (float& number : numbers) number = normal(generator);
  const TensorView run =
      noise_.emplace_back(ops::Tensor(dtype(), {rows + columns}, device())).view();
  ops::copy(TensorView::contiguous(numbers.data(), DType::kFloat32, {rows + columns}), run,
            options_.context);
  TensorView windows = TensorView::contiguous(run.data, dtype(), {rows, columns}, device());
  windows.strides[0] = 1;
  ops::copy(windows, to, options_.context);
}

}  // namespace fulmen::models
