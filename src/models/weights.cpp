#include "models/weights.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "core/floats.h"
#include "core/text.h"
#include "core/views.h"
#include "core/warning.h"
#include "kernels/fp4.h"
#include "ops/layers/copy.h"

namespace fulmen::models {
namespace {

using checkpoint::StoredTensor;

/// Tensors that follow from config.json, and the scales of activations, which are never quantised.
constexpr std::array kNeedless{".attn.bias", ".masked_bias",      ".causal_mask",
                               ".inv_freq",  ".input_scale",      ".input_global_scale",
                               ".q_scale",   ".activation_scale", "_zero_point"};

TensorView view_of(const void* data, DType dtype, const Shape& shape) {
  TensorView view{const_cast<void*>(data), dtype, Device::cpu(), static_cast<int>(shape.size())};
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= shape[axis--]) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
  }
  return view;
}

std::string_view span_of(const TensorView& matrix) {
  const std::int64_t last =
      (matrix.shape[0] - 1) * matrix.strides[0] + (matrix.shape[1] - 1) * matrix.strides[1];
  return {static_cast<const char*>(matrix.data),
          static_cast<std::size_t>(last + 1) * size_of(matrix.dtype)};
}

bool is_aligned(const TensorView& view) {
  return reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0;
}

}  // namespace

/// Files sort their tensors by name, which often leaves an MLP's gate and up side by side.
std::vector<TensorView> merge_neighbours(const std::vector<TensorView>& parts) {
  std::vector<TensorView> merged;
  for (const TensorView& given : parts) {
    const TensorView part = given.rank == 1 ? one_by_one(given) : given;
    TensorView* last = merged.empty() ? nullptr : &merged.back();
    if (last != nullptr && last->dtype == part.dtype && last->strides == part.strides &&
        slice(*last, 0, last->shape[0], 0).data == part.data) {
      last->shape[0] += part.shape[0];
    } else {
      merged.push_back(part);
    }
  }
  return merged;
}

Weights::Weights(std::optional<checkpoint::Safetensors> files, Options options)
    : files_(std::move(files)), options_(std::move(options)) {
  if (!files_) return;
  for (const auto& [name, tensor] : files_->tensors()) stored_bytes_ += std::ssize(tensor.bytes);
}

const StoredTensor* Weights::find(const std::string& name) const {
  if (!files_) return nullptr;
  const auto entry = files_->tensors().find(name);
  return entry != files_->tensors().end() ? &entry->second : nullptr;
}

std::string Weights::prefix_if_used(const std::string& prefix) const {
  if (!files_) return prefix;
  const auto next = files_->tensors().lower_bound(prefix);
  return next != files_->tensors().end() && next->first.starts_with(prefix) ? prefix : "";
}

const StoredTensor& Weights::take(const std::string& name) {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) refuse("tensor ", name, " is missing from the weights");
  if (used_.insert(name).second) read_bytes_ += std::ssize(tensor->bytes);
  return *tensor;
}

TensorView Weights::stored(const std::string& name, const Shape& shape,
                           std::optional<DType> dtype) {
  last_name_ = name;
  if (!files_) return random(name, shape);
  const StoredTensor& tensor = take(name);
  if (tensor.shape != shape) {
    refuse(tensor.file, ": tensor ", name, " has shape ", Extents(tensor.shape), "; expected ",
           Extents(shape), ", as config.json says");
  }
  if (!tensor.dtype || (dtype ? tensor.dtype != dtype : !is_float(tensor.dtype))) {
    refuse(tensor.file, ": tensor ", name, " has dtype ", tensor.dtype_name, "; expected ",
           dtype ? name_of(*dtype) : "F32, F16 or BF16");
  }
  return view_of(tensor.bytes.data(), *tensor.dtype, shape);
}

TensorView Weights::join(const std::vector<TensorView>& parts, std::optional<DType> dtype) {
  const std::vector<TensorView> runs = merge_neighbours(parts);
  TensorView whole = runs.front();
  const DType wanted = dtype.value_or(is_float(whole.dtype) ? options_.dtype : whole.dtype);
  if (runs.size() == 1 && lies_ready(whole, wanted)) {
    bytes_ += std::ssize(span_of(whole));
    mapped_bytes_ += std::ssize(span_of(whole));
  } else {
    std::int64_t rows = 0;
    for (const TensorView& run : runs) rows += run.shape[0];
    whole = allocate(wanted, rows, whole.shape[1]);
    std::int64_t row = 0;
    for (const TensorView& run : runs) {
      read_in_place(run, [&](const TensorView& some, std::int64_t first) {
        ops::copy(some, slice(whole, 0, row + first, some.shape[0]), options_.context);
      });
      row += run.shape[0];
    }
  }
  if (options_.progress && read_bytes_ < stored_bytes_)
    options_.progress(read_bytes_, stored_bytes_);
  return parts.front().rank == 2 ? whole : select(swap_axes(whole), 0);
}

void Weights::read(const TensorView& part, const Use& use) {
  read_in_place(part, [&](const TensorView& rows, std::int64_t first) {
    if (rows.device == options_.device) return use(rows, first);
    const std::int64_t bytes = rows.shape[0] * rows.shape[1] * size_of(rows.dtype);
    if (staging_.view().shape[0] < bytes) staging_ = {DType::kUInt8, {2 * bytes}, options_.device};
    const TensorView staged = TensorView::contiguous(
        staging_.view().data, rows.dtype, {rows.shape[0], rows.shape[1]}, options_.device);
    ops::copy(rows, staged, options_.context);
    use(staged, first);
  });
}

std::vector<float> Weights::numbers(const std::string& name) {
  const StoredTensor& tensor = take(name);
  std::vector<float> numbers;
  if (tensor.dtype == DType::kUInt8) {
    for (const unsigned char byte : tensor.bytes) {
      numbers.push_back(kernels::fp4::scale_of(byte, DType::kUInt8));
    }
    return numbers;
  }
  if (!tensor.dtype || !is_float(tensor.dtype)) {
    refuse(tensor.file, ": tensor ", name, " has dtype ", tensor.dtype_name,
           "; expected F32, F16, BF16 or F8_E8M0");
  }
  numbers.resize(tensor.bytes.size() / size_of(*tensor.dtype));
  if (numbers.empty()) return numbers;
  const Shape shape{1, std::ssize(numbers)};
  read_in_place(view_of(tensor.bytes.data(), *tensor.dtype, shape),
                [&](const TensorView& row, std::int64_t) {
                  ops::copy(row, view_of(numbers.data(), DType::kFloat32, shape), {});
                });
  return numbers;
}

TensorView Weights::allocate(DType dtype, std::int64_t rows, std::int64_t columns) {
  const Device device = options_.device;
  const std::int64_t room = runtime::free_memory(device);
  if (rows > room / size_of(dtype) / columns) {
    throw Error(Error::Kind::kDevice,
                concat("the model doesn't fit the memory of ", device, ": after ", bytes_,
                       " bytes of weights, only ", room, " are left for ", last_name_));
  }
  bytes_ += rows * columns * size_of(dtype);
  return copies_
      .emplace_back(runtime::Tensor(dtype, {rows, columns}, device, runtime::Tensor::Use::kWholly))
      .view();
}

void Weights::finish() {
  staging_ = {};
  noise_ = {};
  if (!files_) return;
  if (options_.progress) options_.progress(stored_bytes_, stored_bytes_);
  std::vector<std::string_view> unused;
  for (const auto& entry : files_->tensors()) {
    const std::string& name = entry.first;
    const auto ends_name = [&name](const char* end) { return name.ends_with(end); };
    if (!used_.contains(name) && std::ranges::none_of(kNeedless, ends_name)) unused.push_back(name);
  }
  if (unused.empty() || options_.share.rank > 0) return;
  warn(concat("the model that config.json describes has no place for ", unused.size(),
              " of the stored tensors, such as ", unused.front()));
}

bool Weights::lies_ready(const TensorView& matrix, DType dtype) const {
  return files_ && options_.device == Device::cpu() && matrix.dtype == dtype &&
         is_aligned(matrix) && matrix.strides[0] == matrix.shape[1] &&
         (matrix.strides[1] == 1 || matrix.shape[1] == 1);
}

/// Goes a few rows at a time, so that a file's pages leave memory as fast as their copy comes.
void Weights::read_in_place(const TensorView& part, const Use& use) const {
  if (!files_) return use(part, 0);
  constexpr std::int64_t kBlockBytes = 1 << 20;
  const bool lies_in_rows = part.strides[0] >= part.strides[1];
  const std::int64_t rows = part.shape[0];
  const std::int64_t step =
      lies_in_rows ? std::max<std::int64_t>(kBlockBytes / size_of(part.dtype) / part.strides[0], 1)
                   : rows;
  std::vector<float> aligned;
  for (std::int64_t first = 0; first < rows; first += step) {
    TensorView block = slice(part, 0, first, std::min(step, rows - first));
    const std::string_view bytes = span_of(block);
    if (!is_aligned(block)) {
      aligned.resize(bytes.size() / sizeof(float) + 1);
      block.data = std::memcpy(aligned.data(), bytes.data(), bytes.size());
    }
    use(block, first);
    checkpoint::MappedFile::evict(bytes);
  }
}

/// Each row is a window on one run of random numbers, which is quick and keeps the rows apart.
TensorView Weights::random(const std::string& name, const Shape& shape) {
  constexpr std::size_t kStarts = 1 << 14;
  const bool is_vector = shape.size() == 1;
  const bool is_norm = is_vector && name.ends_with("weight");
  std::vector<runtime::Tensor>& runs = noise_[is_norm ? 2 : is_vector ? 1 : 0];
  // Only the host converts, as sinks need.
  const Device device = is_vector ? Device::cpu() : options_.device;
  const std::int64_t length = std::accumulate(shape.begin(), shape.end(), std::int64_t{kStarts});
  if (runs.empty() || runs.back().view().shape[0] < length) {
    std::minstd_rand generator;  // NOLINT(cert-msc32-c,cert-msc51-cpp): all ranks need the same.
    std::normal_distribution<float> normal(is_norm ? 1 : 0, 0.02F);
    std::vector<float> numbers(length);
    for (float& number : numbers) number = normal(generator);
    runs.push_back({options_.dtype, {length}, device});
    ops::copy(view_of(numbers.data(), DType::kFloat32, {length}), runs.back().view(),
              options_.context);
  }
  const auto start = static_cast<std::int64_t>(std::hash<std::string>()(name) % kStarts);
  TensorView windows = view_of(slice(runs.back().view(), 0, start, 0).data, options_.dtype, shape);
  windows.device = device;
  windows.strides.fill(1);
  return windows;
}

}  // namespace fulmen::models
