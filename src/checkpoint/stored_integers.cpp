// All three formats pack F = 8 or 4 integers with no sign into an int32. With G groups in a row:
//
//                       values                  scales               zero points
//   GPTQ                qweight [K / F, N]      scales [G, N]        qzeros [G, N / F]
//   AWQ                 qweight [K, N / F]      scales [G, N]        qzeros [G, N / F]
//   compressed-tensors  weight_packed [N, K/F]  weight_scale [N, G]  weight_zero_point [N / F, G]
//
// g_idx or weight_g_idx, [K], may name each input's group. A layer's bits and groups show in its
// shapes, as checkpoints may mix them.
#include "checkpoint/stored_integers.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "checkpoint/group_layout.h"
#include "core/views.h"
#include "kernels/cpu/gemm/repack.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/layers/copy.h"

namespace fulmen::checkpoint {

using kernels::ceil_div;
using kernels::cpu::WordPacking;

/// All of a layer. Every slice has the outputs as its first axis.
struct StoredIntegers {
  struct Packed {
    Slice words;
    WordPacking packing;
    std::uint32_t addend = 0;
  };

  int bits = 0;
  Packed values;
  std::optional<Packed> zeros = std::nullopt;  ///< Without them, the middle of the range.
  Slice scales = {};
  int group_size = 0;
  std::vector<int> groups = {};  ///< Of each input. Empty if they come in order.
};

namespace {

using Method = Quantization::Method;

/// The first two sizes of a tensor. One of another rank gives zeros, which fit nothing.
std::pair<std::int64_t, std::int64_t> sides_of(const StoredTensor* tensor) {
  if (tensor == nullptr || tensor->shape.size() != 2) return {0, 0};
  return {tensor->shape[0], tensor->shape[1]};
}

/// `stored` is how many groups the layer's scales have. GPTQ's last group may be short.
int group_size_of(const Quantization& settings, int inputs, std::int64_t stored) {
  const int usual = settings.group_size > 0 ? settings.group_size : inputs;
  const bool has_its_own = ceil_div(inputs, usual) != stored && stored > 0 && inputs % stored == 0;
  return has_its_own ? static_cast<int>(inputs / stored) : usual;
}

std::vector<int> read_groups(Parameters& parameters, const std::string& name, int inputs, int size,
                             bool is_needed) {
  const StoredTensor* tensor = parameters.find(name);
  if (!is_needed && (tensor == nullptr || tensor->shape == Shape{0})) {
    parameters.skip(name);
    return {};
  }
  return parameters.indices(name, inputs, [=](std::vector<int> groups) {
    std::vector<int> counts(ceil_div(inputs, size));
    bool is_in_order = true;
    for (int k = 0; k < inputs; ++k) {
      if (groups[k] < 0 || groups[k] >= std::ssize(counts)) {
        refuse("tensor ", name, " has ", groups[k], " at ", k, "; expected 0 to ",
               counts.size() - 1, ", a group of the layer's scales");
      }
      ++counts[groups[k]];
      is_in_order &= groups[k] == k / size;
    }
    if (const auto unused = std::ranges::find(counts, 0); unused != counts.end()) {
      refuse("tensor ", name, " gives group ", unused - counts.begin(),
             " no input; expected some for each group of the layer's scales");
    }
    return is_in_order ? std::vector<int>() : std::move(groups);
  });
}

/// The group of each of these inputs.
std::vector<int> groups_in(const StoredIntegers& stored, Range columns) {
  std::vector<int> groups;
  groups.reserve(columns.size());
  for (int k = columns.begin; k < columns.end; ++k) {
    groups.push_back(stored.groups.empty() ? k / stored.group_size : stored.groups[k]);
  }
  return groups;
}

/// For each stored column of a matrix, and for each stored group, the checkpoint's.
struct Sources {
  std::vector<int> columns;  ///< Empty if they are in place.
  std::vector<int> groups;
};

/// Loads one part's tensors into its rows of a weight.
class PartLoader {
 public:
  PartLoader(Parameters& parameters, const StoredLinear& part, int first_column,
             std::shared_ptr<const Sources> sources, const TensorView& values,
             const TensorView& words)
      : parameters_(&parameters),
        stored_(part.integers),
        outputs_(part.values),
        first_column_(first_column),
        sources_(std::move(sources)),
        values_(values),
        words_(words) {}

  static void declare(const std::shared_ptr<const PartLoader>& self) {
    const StoredIntegers& stored = *self->stored_;
    const auto on_packed = [&](const StoredIntegers::Packed& packed, Load load) {
      const bool is_along = packed.packing == WordPacking::kAlongRow;
      on_rows(self, packed.words, is_along ? 1 : 32 / stored.bits, load);
    };
    on_packed(stored.values, &PartLoader::load_values);
    if (stored.zeros) on_packed(*stored.zeros, &PartLoader::load_zeros);
    on_rows(self, stored.scales, 1, &PartLoader::load_scales);
  }

 private:
  /// Some rows of a tensor. They hold the part's `rows`, the first as their output `first`.
  struct Block {
    TensorView from;
    Range rows;
    int first;
  };
  using Load = void (PartLoader::*)(const Block&) const;

  /// A row of `tensor` holds `in_row` outputs.
  static void on_rows(const std::shared_ptr<const PartLoader>& self, const Slice& tensor,
                      int in_row, Load load) {
    const int first = self->outputs_.first_row;
    const int step = self->outputs_.row_step;
    const int count = self->outputs_.row_count;
    const Range wanted{first / in_row, (first + (count - 1) * step) / in_row + 1};
    const auto parts_before = [=](int output) {
      return std::min(ceil_div(std::max(output - first, 0), step), count);
    };
    self->parameters_->convert_on_host(
        tensor.rows(wanted), [=](const TensorView& from, std::int64_t start) {
          const int begin = (wanted.begin + static_cast<int>(start)) * in_row;
          const Range rows{parts_before(begin),
                           parts_before(begin + static_cast<int>(from.shape[0]) * in_row)};
          if (!rows.empty()) ((*self).*load)({from, rows, first + rows.begin * step - begin});
        });
  }

  [[nodiscard]] std::vector<std::uint8_t> repacked(const Block& block,
                                                   const StoredIntegers::Packed& packed,
                                                   const std::vector<int>& sources,
                                                   std::int64_t width, int in_byte) const {
    std::vector<std::uint8_t> bytes(block.rows.size() * width);
    kernels::cpu::repack(
        {.words = ops::matrix_of(block.from),
         .word_rows = static_cast<int>(block.from.shape[0]),
         .word_columns = static_cast<int>(block.from.shape[1]),
         .bits = stored_->bits,
         .packing = packed.packing,
         .addend = packed.addend,
         .first_row = block.first,
         .row_step = outputs_.row_step,
         .rows = block.rows.size(),
         .first_column = first_column_,
         .columns = static_cast<int>(width) * in_byte,
         .sources = sources,
         .in_byte = in_byte,
         .to = bytes.data()},
        ops::cpu_threads({"load", {"words", block.from}}, parameters_->options().context));
    return bytes;
  }

  /// The words of these rows, as [groups, 4] bytes.
  [[nodiscard]] TensorView bytes_of_words(Range rows) const {
    return TensorView::contiguous(slice(words_, 0, rows.begin, 1).data, DType::kUInt8,
                                  {rows.size() * words_.shape[1], 4}, words_.device);
  }

  void load_values(const Block& block) const {
    const std::vector<std::uint8_t> bytes =
        repacked(block, stored_->values, sources_->columns, values_.shape[1], 8 / stored_->bits);
    ops::copy(dense_view(bytes.data(), values_.dtype, {block.rows.size(), values_.shape[1]}),
              slice(values_, 0, block.rows.begin, block.rows.size()),
              parameters_->options().context);
  }

  void load_zeros(const Block& block) const {
    if (!stored_->zeros) return;
    const std::vector<std::uint8_t> zeros =
        repacked(block, *stored_->zeros, sources_->groups, words_.shape[1], 1);
    parameters_->upload(dense_view(zeros.data(), DType::kUInt8, {std::ssize(zeros), 1}),
                        slice(bytes_of_words(block.rows), 1, 0, 1));
  }

  void load_scales(const Block& block) const {
    const std::int64_t width = block.from.shape[1];
    std::vector<float> scales(block.rows.size() * width);
    ops::copy(first_rows(every_nth(block.from, block.first, outputs_.row_step), block.rows.size()),
              dense_view(scales.data(), DType::kFloat32, {block.rows.size(), width}), {});
    std::vector<std::uint32_t> words;
    words.reserve(block.rows.size() * sources_->groups.size());
    for (int row = 0; row < block.rows.size(); ++row) {
      for (const int group : sources_->groups) {
        const float scale = scales[row * width + group];
        if (!std::isfinite(scale)) {
          refuse("tensor ", stored_->scales.name, " has a scale that is not finite");
        }
        words.push_back(kernels::integers::word_of(scale, stored_->bits == 4 ? 8 : 0));
      }
    }
    // The lowest bytes are left to the zero points, which may come before or after.
    const int first = stored_->zeros ? 1 : 0;
    const TensorView bytes = dense_view(words.data(), DType::kUInt8, {std::ssize(words), 4});
    parameters_->upload(slice(bytes, 1, first, 4 - first),
                        slice(bytes_of_words(block.rows), 1, first, 4 - first));
  }

  Parameters* parameters_;
  std::shared_ptr<const StoredIntegers> stored_;
  Slice outputs_;
  int first_column_;
  std::shared_ptr<const Sources> sources_;
  TensorView values_, words_;
};

/// [matrices * inputs]
TensorView declare_order(Parameters& parameters, const GroupLayout& layout,
                         const std::string& name) {
  std::vector<int> places;
  for (const GroupLayout::Matrix& matrix : layout.matrices) {
    places.insert(places.end(), matrix.places.begin(), matrix.places.end());
  }
  const TensorView order = select(parameters.allocate(DType::kInt32, 1, std::ssize(places)), 0);
  parameters.derive(
      [order, places = std::move(places), context = parameters.options().context] {
        ops::copy(dense_view(places.data(), DType::kInt32, {order.shape[0]}), order, context);
      },
      name + ".");
  return order;
}

}  // namespace

std::optional<StoredLinear> declare_integers(Parameters& parameters, const std::string& name,
                                             int outputs, int inputs) {
  const std::optional<Quantization>& settings = parameters.options().stored;
  if (!settings) return std::nullopt;
  const bool is_awq = settings->method == Method::kAwq;
  // AWQ and GPTQ have the same names, and the inputs as the first axis.
  const bool is_transposed = settings->method != Method::kOther;
  const std::string values = name + (is_transposed ? ".qweight" : ".weight_packed");
  const std::string scales = name + (is_transposed ? ".scales" : ".weight_scale");
  const std::string zeros = name + (is_transposed ? ".qzeros" : ".weight_zero_point");
  const StoredTensor* tensor = parameters.find(values);
  if (tensor == nullptr || (!is_transposed && tensor->dtype != DType::kInt32)) return std::nullopt;
  if (inputs % 8 != 0) refuse(name, " has ", inputs, " inputs; expected a multiple of 8");

  const auto inputs_side = [&](const StoredTensor* of) {
    return is_transposed ? sides_of(of).first : sides_of(of).second;
  };
  const auto declare = [&](const std::string& part, int rows, int columns, Declaration how) {
    if (!is_transposed) return parameters.declare(part, {rows, columns}, std::move(how));
    return parameters.declare(part, {columns, rows}, std::move(how)).transposed();
  };
  const int bits = !is_awq && inputs_side(tensor) == inputs / 4 ? 8 : 4;
  const int fields = 32 / bits;
  const int word_rows = ceil_div(outputs, fields);
  StoredIntegers stored{
      .bits = bits,
      .values = {declare(values, is_awq ? word_rows : outputs, is_awq ? inputs : inputs / fields,
                         {DType::kInt32}),
                 is_awq ? WordPacking::kAwq : WordPacking::kAlongRow},
      .group_size = group_size_of(*settings, inputs, inputs_side(parameters.find(scales)))};
  const int count = ceil_div(inputs, stored.group_size);
  stored.scales = declare(scales, outputs, count, {});
  if (settings->has_zeros || parameters.find(zeros) != nullptr) {
    // GPTQ's first format subtracts these ones from each word, so a zero point of 0 borrows.
    const std::uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
    stored.zeros = {declare(zeros, word_rows, count, {DType::kInt32}),
                    is_awq ? WordPacking::kAwq : WordPacking::kAcrossRows,
                    settings->method == Method::kGptq ? ones : 0};
  }
  const std::string groups = name + (is_transposed ? ".g_idx" : ".weight_g_idx");
  stored.groups = read_groups(parameters, groups, inputs, stored.group_size,
                              settings->has_group_indices && count > 1);
  return StoredLinear{.name = name,
                      .values = {values, DType::kInt32, outputs, {0, inputs * bits / 8}},
                      .format = bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8Groups,
                      .integers = std::make_shared<StoredIntegers>(std::move(stored))};
}

Weight join_integers(Parameters& parameters, const std::vector<StoredLinear>& parts,
                     Range columns) {
  std::vector<std::vector<int>> matrices;
  std::int64_t outputs = 0;
  const StoredLinear* lead = nullptr;
  for (const StoredLinear& part : parts) {
    outputs += part.values.row_count;
    std::vector<int> groups = groups_in(*part.integers, columns);
    if (lead == nullptr || part.expert != lead->expert) {
      lead = &part;
      matrices.push_back(std::move(groups));
    } else if (groups != matrices.back()) {
      refuse(lead->name, " and ", part.name,
             " put their inputs in different groups; expected the same, as they are joined");
    }
  }
  const GroupLayout layout = lay_out_groups(matrices);

  const std::optional<WeightFormat> format = parts.front().format;
  const kernels::FormatTraits& traits = kernels::traits_of(format.value_or(WeightFormat::kInt4));
  const TensorView values =
      parameters.allocate(traits.storage, outputs, layout.columns / traits.packing);
  const TensorView words =
      parameters.allocate(DType::kInt32, outputs, std::ssize(layout.matrices[0].groups));
  std::int64_t row = 0;
  auto part = parts.begin();
  for (const GroupLayout::Matrix& matrix : layout.matrices) {
    // Padding meets zeros, so any column will do for it.
    Sources sources{std::vector<int>(layout.is_in_place ? 0 : layout.columns), matrix.groups};
    for (int k = 0; !layout.is_in_place && k < columns.size(); ++k) {
      sources.columns[matrix.places[k]] = columns.begin + k;
    }
    const auto shared = std::make_shared<const Sources>(std::move(sources));
    for (const int expert = part->expert; part != parts.end() && part->expert == expert; ++part) {
      const int count = part->values.row_count;
      PartLoader::declare(std::make_shared<PartLoader>(parameters, *part, columns.begin, shared,
                                                       slice(values, 0, row, count),
                                                       slice(words, 0, row, count)));
      row += count;
    }
  }
  Weight weight{.values = values, .block_scales = words, .format = format};
  if (!layout.is_in_place) weight.order = declare_order(parameters, layout, parts.front().name);
  return weight;
}

}  // namespace fulmen::checkpoint
