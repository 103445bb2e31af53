#include "checkpoint/updater.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <numeric>
#include <string_view>

#include "checkpoint/names.h"
#include "core/floats.h"
#include "core/text.h"
#include "core/views.h"

namespace fulmen::checkpoint {
namespace {

constexpr std::string_view kExperts = "experts.";

std::string first_word(const std::string& name) { return name.substr(0, name.find('.')) + "."; }

/// With no dtype wanted, any float will do.
void check_dtype(const std::string& name, const TensorView& tensor, std::optional<DType> wanted) {
  if (wanted ? tensor.dtype == wanted : is_float(tensor.dtype)) return;
  throw Error(Error::Kind::kType,
              concat("tensor ", name, " has dtype ", tensor.dtype, "; expected ",
                     wanted ? name_of(*wanted) : "float32, float16 or bfloat16",
                     wanted && is_float(tensor.dtype)
                         ? ", as the checkpoint is quantised. To have updates rounded, load an "
                           "unquantised one with the option quantization"
                         : ""));
}

void check_shape(const std::string& name, const TensorView& tensor, const Shape& shape) {
  if (std::ranges::equal(shape_of(tensor), shape)) return;
  refuse("tensor ", name, " has shape ", shape_of(tensor), "; expected ", Extents(shape));
}

}  // namespace

Updater::Updater(Parameters& parameters) : parameters_(parameters) {
  std::set<std::string> inside;
  for (const auto& entry : parameters.parameters_) {
    declared_.emplace(canonical_name(entry.first), entry.first);
    inside.insert(first_word(canonical_name(entry.first)));
  }
  for (const auto& [name, target] : parameters.aliases_) declared_[canonical_name(name)] = target;
  if (!parameters.files_) return;
  for (const auto& entry : parameters.files_->tensors()) {
    const std::string name = canonical_name(entry.first);
    if (declared_.contains(name)) continue;
    unread_.insert(inside.contains(first_word(name)) ? name : first_word(name));
  }
}

const std::string* Updater::find(const std::string& canonical) const {
  const auto entry = declared_.find(canonical);
  return entry != declared_.end() ? &entry->second : nullptr;
}

bool Updater::is_tied(const std::string& declared) const {
  return std::ranges::any_of(parameters_.aliases_,
                             [&](const auto& alias) { return alias.second == declared; });
}

bool Updater::passes_over(const std::string& name) const {
  const std::string own = canonical_name(name);
  return !declared_.contains(own) &&
         (is_needless(name) || is_in_tower(name) || parameters_.skipped().matches(name) ||
          unread_.contains(own) || unread_.contains(first_word(own)));
}

void Updater::check(const std::string& name, const TensorView& tensor) const {
  static_cast<void>(pieces_of(name, tensor));
}

StoredTensors Updater::check(const Safetensors& files) const {
  StoredTensors needed;
  PartSets absent = all_parts(true);
  std::map<std::string, const StoredTensors::value_type*> tied;  // The first of each pair.
  for (const auto& entry : files.tensors()) {
    const auto& [name, stored] = entry;
    if (passes_over(name)) continue;
    if (!stored.dtype || std::ssize(stored.shape) > TensorView::kMaxRank) {
      refuse(stored.file, ": tensor ", name, " is ", Extents(stored.shape), " of ",
             stored.dtype_name, "; expected a weight of the model");
    }
    const TensorView view = dense_view(stored.bytes.data(), *stored.dtype, stored.shape);
    for (const Piece& piece : pieces_of(name, view)) {
      for (const int part : piece.parts) absent[piece.name].erase(part);
      if (!is_tied(piece.name)) continue;
      const auto& [other, same] = *tied.try_emplace(piece.name, &entry).first->second;
      if (name != other && stored.dtype == same.dtype && stored.bytes != same.bytes) {
        refuse("tensor ", name, " differs from ", other,
               "; expected equal values, as the engine has tie_word_embeddings");
      }
    }
    needed.emplace(name, stored);
  }
  for (const auto& [name, parts] : absent) {
    if (!parts.empty()) refuse("tensor ", name, " is missing from the folder's weights");
  }
  return needed;
}

Updater::PartSets Updater::all_parts(bool with_buffers) const {
  PartSets all;
  for (const auto& [name, parameter] : parameters_.parameters_) {
    if (parameter.declaration.is_buffer && !with_buffers) continue;
    for (int part = 0; part < std::ssize(parameter.parts); ++part) all[name].insert(part);
  }
  return all;
}

std::vector<Updater::Piece> Updater::pieces_of(const std::string& name,
                                               const TensorView& tensor) const {
  if (const std::string* declared = find(canonical_name(name)))
    return {whole(name, *declared, tensor)};
  if (passes_over(name)) return {};
  std::vector<Piece> pieces = unstacked(name, tensor);
  if (pieces.empty()) pieces = in_stack(name, tensor);
  if (!pieces.empty()) return pieces;
  const auto near = declared_.lower_bound(canonical_name(name));
  refuse("tensor ", name, " has no place in the model; expected a name of its checkpoint, such as ",
         (near != declared_.end() ? near : declared_.begin())->second);
}

Updater::Piece Updater::whole(const std::string& name, const std::string& declared,
                              const TensorView& tensor) const {
  const Parameter& parameter = parameters_.parameters_.at(declared);
  if (const auto constant = parameters_.constants_.find(declared);
      constant != parameters_.constants_.end()) {
    check_dtype(name, tensor, std::nullopt);
    const std::int64_t count = std::max<std::int64_t>(std::ssize(constant->second), 1);
    if (count_elements(shape_of(tensor)) != count) check_shape(name, tensor, {count});
    return {declared, tensor, {0}};
  }
  check_dtype(name, tensor, parameter.declaration.dtype);
  check_shape(name, tensor, parameter.shape);
  std::vector<int> parts(parameter.parts.size());
  std::iota(parts.begin(), parts.end(), 0);
  return {declared, tensor, parts};
}

/// From "experts.gate_up_proj" or "experts.down_proj", for a model that has each expert apart.
std::vector<Updater::Piece> Updater::unstacked(const std::string& name,
                                               const TensorView& tensor) const {
  const std::string own = canonical_name(name);
  const bool is_down = own.ends_with("experts.down_proj");
  if (!is_down && !own.ends_with("experts.gate_up_proj")) return {};
  const std::string prefix = own.substr(0, own.rfind('.') + 1);
  const auto projections = is_down ? std::vector{"down"} : std::vector{"gate", "up"};
  std::vector<const std::string*> names;
  for (int expert = 0; find(concat(prefix, expert, ".down_proj.weight")) != nullptr; ++expert) {
    for (const char* projection : projections)
      names.push_back(find(concat(prefix, expert, ".", projection, "_proj.weight")));
  }
  if (names.empty() || std::ranges::count(names, nullptr) > 0) return {};

  const Parameter& first = parameters_.parameters_.at(*names[0]);
  const std::int64_t each = std::ssize(projections);
  const std::int64_t rows = first.shape[0];
  check_dtype(name, tensor, first.declaration.dtype);
  check_shape(name, tensor, {std::ssize(names) / each, each * rows, first.shape[1]});
  std::vector<Piece> pieces;
  pieces.reserve(names.size());
  for (std::int64_t i = 0; i < std::ssize(names); ++i) {
    const TensorView part = slice(select(tensor, i / each), 0, i % each * rows, rows);
    pieces.push_back(whole(name, *names[i], part));
  }
  return pieces;
}

/// The reverse: from such as "experts.7.up_proj.weight", for a model that has them stacked.
std::vector<Updater::Piece> Updater::in_stack(const std::string& name,
                                              const TensorView& tensor) const {
  const std::string own = canonical_name(name);
  const std::size_t at = own.rfind(kExperts);
  if (at == std::string::npos) return {};
  const std::string prefix = own.substr(0, at + kExperts.size());
  int expert = -1;
  std::from_chars(own.data() + prefix.size(), own.data() + own.size(), expert);
  const auto is = [&](const char* projection) {
    return own == concat(prefix, expert, ".", projection, "_proj.weight");
  };
  const std::string* declared = find(prefix + (is("down") ? "down_proj" : "gate_up_proj"));
  if (declared == nullptr || !(is("gate") || is("up") || is("down"))) return {};

  const Parameter& stack = parameters_.parameters_.at(*declared);
  const std::int64_t rows = stack.shape[1] / (is("down") ? 1 : 2);
  const std::int64_t first = is("up") ? rows : 0;
  std::vector<int> parts;
  for (int i = 0; i < std::ssize(stack.parts); ++i) {
    const Slice& part = stack.parts[i].first;
    if (part.index == expert && !part.is_transposed && part.first_row / rows * rows == first)
      parts.push_back(i);
  }
  if (parts.empty()) return {};
  check_dtype(name, tensor, stack.declaration.dtype);
  check_shape(name, tensor, {rows, stack.shape[2]});
  TensorView all = split_first(slice(tensor, 0, -first, stack.shape[1]), 1);
  all.shape[0] = stack.shape[0];
  all.strides[0] = 0;
  return {{*declared, all, parts}};
}

/// Of a tied pair the declared name wins, in either order. A head that was trained apart differs
/// everywhere, so some rows show it, and a GPU's tensors need not come to the host.
bool Updater::takes_tied(const std::string& name, const Piece& piece) {
  constexpr std::int64_t kRows = 512;
  if (!is_tied(piece.name)) return true;
  const std::int64_t step = kernels::ceil_div(piece.tensor.shape[0], kRows);
  std::vector<float> rows =
      floats_of(every_nth(piece.tensor, 0, step), parameters_.options_.context);
  auto& [last_name, last_rows] = samples_[piece.name];
  const bool is_other = !last_name.empty() && canonical_name(last_name) != canonical_name(name);
  if (is_other && std::memcmp(rows.data(), last_rows.data(), rows.size() * sizeof(float)) != 0) {
    refuse("tensor ", name, " differs from ", last_name,
           "; expected equal values or only one of them, as the model ties them");
  }
  if (is_other && canonical_name(name) != canonical_name(piece.name)) return false;
  last_name = name;
  last_rows = std::move(rows);
  return true;
}

void Updater::write(const std::string& name, const TensorView& tensor) {
  for (const Piece& piece : pieces_of(name, tensor)) {
    if (piece.parts.empty() || !takes_tied(name, piece)) continue;
    written_[piece.name].insert(piece.parts.begin(), piece.parts.end());
    const auto constant = parameters_.constants_.find(piece.name);
    if (constant == parameters_.constants_.end()) {
      parameters_.load(parameters_.parameters_.at(piece.name), piece.tensor, piece.parts);
      continue;
    }
    std::vector<float> numbers = floats_of(piece.tensor, parameters_.options_.context);
    if (numbers != constant->second)
      old_constants_.try_emplace(piece.name, std::exchange(constant->second, numbers));
  }
}

void Updater::apply(const std::function<void()>& rebuild) {
  try {
    if (!old_constants_.empty()) rebuild();
    old_constants_.clear();
  } catch (...) {  // A layer has refused a constant, and left the model half declared.
    for (const auto& [name, numbers] : old_constants_) parameters_.constants_[name] = numbers;
    rebuild();
    throw;
  }
  for (const auto& [prefix, work] : parameters_.derivations_) {
    const auto next = written_.lower_bound(prefix);
    if (next != written_.end() && next->first.starts_with(prefix)) work();
  }
}

void Updater::end(bool has_succeeded) {
  for (const auto& [name, parts] : written_) {
    std::set<int>& missing = missing_[name];
    for (const int part : parts) {
      if (has_succeeded) {
        missing.erase(part);
      } else {
        missing.insert(part);
      }
    }
    if (missing.empty()) missing_.erase(name);
  }
  // The model was not built with the new ones.
  for (const auto& [name, numbers] : old_constants_) parameters_.constants_[name] = numbers;
  old_constants_.clear();
  written_.clear();
  samples_.clear();
  parameters_.staging_ = {};
}

void Updater::discard() {
  for (auto& [name, parts] : all_parts(false)) missing_[name].merge(parts);
}

std::string Updater::missing() const {
  if (missing_.size() < 2) return missing_.empty() ? "" : missing_.begin()->first;
  return concat(missing_.size(), " weights, such as ", missing_.begin()->first);
}

}  // namespace fulmen::checkpoint
