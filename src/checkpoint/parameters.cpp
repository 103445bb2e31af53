#include "checkpoint/parameters.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/floats.h"
#include "core/text.h"
#include "core/views.h"
#include "kernels/fp4.h"
#include "ops/layers/copy.h"
#include "ops/layers/layers.h"

namespace fulmen::checkpoint {
namespace {

/// On a GPU, a copy keeps its dtype.
void copy_rows(const TensorView& from, const TensorView& to, const Context& context) {
  if (from.device == Device::cpu() || from.dtype == to.dtype) return ops::copy(from, to, context);
  ops::scale_rows(from, to, {}, context);
}

/// Its dtype, which must be the one wanted, or with none any float.
DType checked_dtype(const std::string& name, const StoredTensor& tensor,
                    std::optional<DType> wanted) {
  if (tensor.dtype && (wanted ? tensor.dtype == wanted : is_float(tensor.dtype))) {
    return *tensor.dtype;
  }
  refuse(tensor.file, ": tensor ", name, " has dtype ", tensor.dtype_name, "; expected ",
         wanted ? name_of(*wanted) : "F32, F16 or BF16");
}

}  // namespace

void read(const StoredTensor& tensor, DType dtype, const Shape& shape,
          const std::function<void(const TensorView&)>& use) {
  const void* data = tensor.bytes.data();
  std::vector<float> aligned;
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    aligned.resize(tensor.bytes.size() / sizeof(float) + 1);
    data = std::memcpy(aligned.data(), data, tensor.bytes.size());
  }
  use(dense_view(data, dtype, shape));
  MappedFile::evict(tensor.bytes);
}

std::vector<float> floats_of(const TensorView& tensor, const Context& context) {
  const std::int64_t count = count_elements(shape_of(tensor));
  const TensorView from = tensor.rank == 2 ? tensor
                                           : TensorView::contiguous(tensor.data, tensor.dtype,
                                                                    {1, count}, tensor.device);
  const Shape shape{from.shape[0], from.shape[1]};
  std::vector<std::uint8_t> bytes(count * size_of(tensor.dtype));
  const TensorView on_host = dense_view(bytes.data(), tensor.dtype, shape);
  ops::copy(from, on_host, context);
  std::vector<float> numbers(count);
  if (tensor.dtype == DType::kUInt8) {
    std::ranges::transform(bytes, numbers.begin(), [](unsigned byte) {
      return kernels::fp4::scale_of(byte, DType::kUInt8);
    });
  } else {
    ops::copy(on_host, dense_view(numbers.data(), DType::kFloat32, shape), {});
  }
  return numbers;
}

Parameters::Parameters(std::optional<Safetensors> files, Options options)
    : files_(std::move(files)),
      options_(std::move(options)),
      room_(runtime::free_memory(options_.device)) {}

const StoredTensor* Parameters::find(const std::string& name) const {
  if (!files_) return nullptr;
  const auto entry = files_->tensors().find(name);
  return entry != files_->tensors().end() ? &entry->second : nullptr;
}

bool Parameters::has_prefix(const std::string& prefix) const {
  if (!files_) return false;
  const auto next = files_->tensors().lower_bound(prefix);
  return next != files_->tensors().end() && next->first.starts_with(prefix);
}

const StoredTensor& Parameters::stored(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) refuse("tensor ", name, " is missing from the weights");
  return *tensor;
}

Slice Parameters::declare(const std::string& name, const Shape& shape, Declaration declaration) {
  DType dtype = options_.dtype;
  if (files_) {
    const StoredTensor& tensor = stored(name);
    if (tensor.shape != shape) {
      refuse(tensor.file, ": tensor ", name, " has shape ", Extents(tensor.shape), "; expected ",
             Extents(shape), ", as config.json says");
    }
    dtype = checked_dtype(name, tensor, declaration.dtype);
  }
  const std::optional<Transform>& transform = declaration.transform;
  const auto axes =
      Extents(transform ? transform->shape : shape).subspan(declaration.stacked ? 1 : 0);
  Slice whole{name,
              transform ? DType::kFloat32 : dtype,
              static_cast<int>(axes[0]),
              {0, static_cast<int>(count_elements(axes.subspan(1)))}};
  parameters_.try_emplace(name, Parameter{shape, std::move(declaration), {}});
  last_name_ = name;
  return whole;
}

std::vector<float> Parameters::constants(const std::string& name) {
  parameters_.try_emplace(name);
  std::vector<float>& numbers = constants_[name];
  if (const StoredTensor* tensor = find(name); tensor != nullptr && !is_loaded_) {
    const DType dtype = checked_dtype(name, *tensor, std::nullopt);
    read(*tensor, dtype, {std::ssize(tensor->bytes) / size_of(dtype)},
         [&](const TensorView& view) { numbers = floats_of(view, options_.context); });
  }
  return numbers;
}

const std::vector<int>& Parameters::indices(const std::string& name, int count,
                                            const Digest& digest) {
  const Slice all = declare(name, {count}, {.dtype = DType::kInt32, .is_buffer = true});
  const auto digest_of = [digest, count](const TensorView& tensor) {
    std::vector<int> numbers(count);
    ops::copy(tensor, dense_view(numbers.data(), DType::kInt32, {1, count}), {});
    return digest(std::move(numbers));
  };
  if (!indices_.contains(name)) {
    read(stored(name), DType::kInt32, {1, count},
         [&](const TensorView& view) { indices_[name] = digest_of(view); });
  }
  const std::vector<int>& kept = indices_.at(name);
  convert_on_host(all.transposed(), [&kept, digest_of, name](const TensorView& row, std::int64_t) {
    if (digest_of(row) == kept) return;
    refuse("tensor ", name, " has changed; expected the one that the model was loaded with");
  });
  return kept;
}

bool Parameters::are_equal(const std::string& one, const std::string& other) {
  bool& answer = equalities_[{one, other}];
  if (is_loaded_) return answer;
  const StoredTensor& first = stored(one);
  const StoredTensor& second = stored(other);
  answer =
      first.dtype == second.dtype && first.shape == second.shape && first.bytes == second.bytes;
  MappedFile::evict(first.bytes);
  MappedFile::evict(second.bytes);
  return answer;
}

void Parameters::alias(const std::string& name, const std::string& target) {
  parameters_.try_emplace(name);
  aliases_[name] = target;
}

TensorView Parameters::allocate(DType dtype, std::int64_t rows, std::int64_t columns) {
  if (is_loaded_) return blocks_.at(blocks_given_++).view;
  const Device device = options_.device;
  if (options_.is_dry) return TensorView::contiguous(nullptr, dtype, {rows, columns}, device);
  if (rows > (room_ - bytes_) / size_of(dtype) / columns) {
    throw Error(Error::Kind::kDevice,
                concat("the model doesn't fit the memory of ", device, ": after ", bytes_,
                       " bytes of weights, only ", room_ - bytes_, " are left for ", last_name_));
  }
  bytes_ += rows * columns * size_of(dtype);
  runtime::Tensor memory(dtype, {rows, columns}, device, runtime::Tensor::Use::kWholly);
  return blocks_.emplace_back(Block{memory.view(), std::move(memory)}).view;
}

TensorView Parameters::ones(DType dtype, std::int64_t count) {
  const std::vector<float> values(count, 1);
  const TensorView memory = select(allocate(dtype, 1, count), 0);
  if (is_loaded_ || options_.is_dry) return memory;
  blocks_.back().stays = true;
  ops::copy(dense_view(values.data(), DType::kFloat32, {count}), memory, options_.context);
  return memory;
}

void Parameters::place(const std::vector<Slice>& parts, const TensorView& to) {
  std::int64_t row = 0;
  for (const Slice& part : parts) {
    const auto write = [this, to, row](const TensorView& rows, std::int64_t first) {
      const TensorView into = slice(to, 0, row + first, rows.shape[0]);
      // A copy goes along the axis that is dense in its target.
      if (into.strides[0] != 1) return copy_rows(rows, into, options_.context);
      copy_rows(swap_axes(rows), swap_axes(into), options_.context);
    };
    parameters_.at(part.name).parts.emplace_back(part, write);
    row += part.row_count;
  }
}

DType Parameters::dtype_of(const Slice& part) const {
  const bool converts = is_float(part.dtype) && !parameters_.at(part.name).declaration.transform;
  return converts ? options_.dtype : part.dtype;
}

TensorView Parameters::matrix(const std::vector<Slice>& parts, std::optional<DType> dtype) {
  const Slice& lead = parts.front();
  std::int64_t rows = 0;
  for (const Slice& part : parts) rows += part.row_count;
  const TensorView whole = allocate(dtype.value_or(dtype_of(lead)), rows, lead.column_range.size());
  if (!is_loaded_ && !options_.is_dry)
    blocks_.back().stays = parameters_.at(lead.name).declaration.is_buffer;
  place(parts, whole);
  return whole;
}

TensorView Parameters::vector(const std::vector<Slice>& parts, std::optional<DType> dtype) {
  return select(swap_axes(matrix(parts, dtype)), 0);
}

TensorView Parameters::staged(const TensorView& rows) {
  if (rows.device == options_.device) return rows;
  const std::int64_t bytes = rows.shape[0] * rows.shape[1] * size_of(rows.dtype);
  if (staging_.view().shape[0] < bytes) staging_ = {DType::kUInt8, {2 * bytes}, options_.device};
  const TensorView copy = TensorView::contiguous(staging_.view().data, rows.dtype,
                                                 {rows.shape[0], rows.shape[1]}, options_.device);
  ops::copy(rows, copy, options_.context);
  return copy;
}

void Parameters::convert(const Slice& part, Write write) {
  const auto on_device = [this, write = std::move(write)](const TensorView& rows,
                                                          std::int64_t first) {
    write(staged(rows), first);
  };
  parameters_.at(part.name).parts.emplace_back(part, on_device);
}

void Parameters::convert_on_host(const Slice& part, Write write) {
  const auto on_host = [this, write = std::move(write)](const TensorView& rows,
                                                        std::int64_t first) {
    if (rows.device == Device::cpu()) return write(rows, first);
    const runtime::Tensor dense(rows.dtype, {rows.shape[0], rows.shape[1]}, rows.device);
    const runtime::Tensor copy(rows.dtype, {rows.shape[0], rows.shape[1]}, Device::cpu());
    ops::copy(rows, dense.view(), options_.context);
    ops::copy(dense.view(), copy.view(), options_.context);
    write(copy.view(), first);
  };
  parameters_.at(part.name).parts.emplace_back(part, on_host);
}

void Parameters::upload(const TensorView& rows, const TensorView& to) {
  ops::copy(staged(rows), to, options_.context);
}

std::map<std::string, Shape> Parameters::shapes() const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, parameter] : parameters_) shapes.emplace(name, parameter.shape);
  return shapes;
}

std::vector<std::string> Parameters::leftovers() const {
  std::vector<std::string> names;
  if (!files_ || is_loaded_) return names;
  for (const auto& entry : files_->tensors()) {
    const std::string& name = entry.first;
    if (!parameters_.contains(name) && !is_needless(name) && !skipped_.matches(name))
      names.push_back(name);
  }
  return names;
}

/// Fills the `parts` with these numbers, or by default all. The host's tensors go some rows at a
/// time, which bounds what conversions and transfers take.
void Parameters::load(const Parameter& parameter, TensorView tensor,
                      std::span<const int> parts) const {
  constexpr std::int64_t kBlockElements = 1 << 20;
  std::vector<float> numbers;
  if (const std::optional<Transform>& transform = parameter.declaration.transform) {
    numbers = transform->apply(floats_of(tensor, options_.context));
    tensor = dense_view(numbers.data(), DType::kFloat32, transform->shape);
  }
  for (std::size_t i = 0; i < (parts.empty() ? parameter.parts.size() : parts.size()); ++i) {
    const auto& [part, write] = parameter.parts[parts.empty() ? i : parts[i]];
    const TensorView rows = part.in(tensor);
    const std::int64_t count = rows.shape[0];
    const std::int64_t step =
        rows.device == Device::cpu() ? kernels::ceil_div(kBlockElements, rows.shape[1]) : count;
    for (std::int64_t first = 0; first < count; first += step) {
      write(slice(rows, 0, first, std::min(step, count - first)), first);
    }
  }
}

void Parameters::load_all(const Progress& progress) {
  RandomTensors random(options_.dtype, options_.device, options_.context);
  std::int64_t total = 0;
  std::int64_t done = 0;
  for (const auto& [name, parameter] : parameters_) {
    if (files_ && !parameter.parts.empty()) total += std::ssize(stored(name).bytes);
  }
  for (const auto& entry : parameters_) {
    const Parameter& parameter = entry.second;
    if (parameter.parts.empty()) continue;
    if (!files_) {
      load(parameter, random.get(entry.first, parameter.shape, parameter.declaration.random));
      continue;
    }
    const StoredTensor& tensor = stored(entry.first);
    read(tensor, checked_dtype(entry.first, tensor, parameter.declaration.dtype), parameter.shape,
         [&](const TensorView& view) { load(parameter, view); });
    done += std::ssize(tensor.bytes);
    if (progress) progress(done, total);
  }
  for (const auto& derivation : derivations_) derivation.second();
  staging_ = {};
  if (files_) files_->close();
  is_loaded_ = true;
}

void Parameters::release(bool keeps_copy) {
  for (Block& block : blocks_) {
    const TensorView& view = block.view;
    if (block.stays) continue;
    if (!keeps_copy) {
      block.copy = {};
    } else if (block.memory.view().data != nullptr) {
      block.copy = {
          view.dtype, {view.shape[0], view.shape[1]}, Device::cpu(), runtime::Tensor::Use::kWholly};
      ops::copy(view, block.copy.view(), options_.context);
    }
    block.memory = {};
  }
}

void Parameters::restore() {
  for (Block& block : blocks_) {
    TensorView& view = block.view;
    if (block.memory.view().data != nullptr) continue;
    block.memory = {
        view.dtype, {view.shape[0], view.shape[1]}, view.device, runtime::Tensor::Use::kWholly};
    view = block.memory.view();
    if (block.copy.view().data != nullptr) ops::copy(block.copy.view(), view, options_.context);
    block.copy = {};
  }
}

void Parameters::declare_again() {
  parameters_.clear();
  derivations_.clear();
  blocks_given_ = 0;
}

}  // namespace fulmen::checkpoint
