// A file is 8 bytes of length, that many bytes of JSON, and then the tensors' data.
#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <set>
#include <system_error>
#include <utility>

#include "checkpoint/json.h"
#include "core/text.h"

namespace fulmen::checkpoint {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr const char* kSingle = "model.safetensors";
/// The format's own limit.
constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

std::optional<DType> dtype_named(std::string_view name) {
  if (name == "F32") return DType::kFloat32;
  if (name == "F16") return DType::kFloat16;
  if (name == "BF16") return DType::kBFloat16;
  if (name == "F8_E4M3") return DType::kFloat8E4M3;
  if (name == "I32") return DType::kInt32;
  if (name == "I8") return DType::kInt8;
  if (name == "U8" || name == "F8_E8M0") return DType::kUInt8;
  return std::nullopt;
}

std::string_view header_of(std::string_view content, const std::string& file) {
  std::uint64_t length = 0;
  if (content.starts_with("version https://git-lfs")) {
    refuse(file, " is a Git LFS pointer and holds no weights; run `git lfs pull` in its folder");
  }
  if (content.size() < sizeof(length)) {
    refuse(file, " is cut short: it has ", content.size(), " bytes");
  }
  std::memcpy(&length, content.data(), sizeof(length));
  content.remove_prefix(sizeof(length));
  if (length > kLongestHeader) {
    refuse(file, " is not a safetensors file: it gives its header ", length, " bytes");
  }
  if (length > content.size()) {
    refuse(file, " is cut short: ", content.size(), " of its header's ", length,
           " bytes are there");
  }
  return content.substr(0, length);
}

bool fills(const std::vector<std::int64_t>& shape, DType dtype, std::int64_t bytes) {
  if (std::ranges::count(shape, 0) > 0) return bytes == 0;
  std::int64_t size = size_of(dtype);
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return false;
  }
  return size == bytes;
}

StoredTensor tensor_of(const std::string& name, const Json& entry, std::string_view data,
                       const std::string& file) {
  StoredTensor tensor;
  tensor.file = file;
  tensor.dtype_name = entry.at("dtype").text();
  tensor.dtype = dtype_named(tensor.dtype_name);
  for (const Json& extent : entry.at("shape").items()) {
    tensor.shape.push_back(extent.integer(0, kLargest));
  }
  const std::vector<Json> offsets = entry.at("data_offsets").items();
  if (offsets.size() != 2) entry.at("data_offsets").reject("a start and an end");
  const std::int64_t begin = offsets[0].integer(0, kLargest);
  const std::int64_t end = offsets[1].integer(begin, kLargest);
  if (end > std::ssize(data)) {
    refuse(file, " is cut short: tensor ", name, " ends at byte ", end, " of the data, which has ",
           data.size());
  }
  if (tensor.dtype && !fills(tensor.shape, *tensor.dtype, end - begin)) {
    refuse(file, ": tensor ", name, " has ", end - begin, " bytes, which is not the size of ",
           Extents(tensor.shape), " in ", *tensor.dtype);
  }
  tensor.bytes = data.substr(begin, end - begin);
  return tensor;
}

void check_apart(const StoredTensors& tensors, const std::string& file) {
  std::multimap<const char*, const StoredTensors::value_type*> by_start;
  for (const auto& entry : tensors) {
    if (!entry.second.bytes.empty()) by_start.emplace(entry.second.bytes.data(), &entry);
  }
  const char* end = nullptr;
  std::string_view previous;
  for (const auto& [start, entry] : by_start) {
    if (end != nullptr && start < end) {
      refuse(file, ": tensors ", previous, " and ", entry->first, " overlap");
    }
    end = start + entry->second.bytes.size();
    previous = entry->first;
  }
}

bool is_beside(const fs::path& index, const std::string& file) {
  return file.find('/') == std::string::npos && is_file(index.parent_path() / file);
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  if (is_file(folder / "pytorch_model.bin") || is_file(folder / "pytorch_model.bin.index.json")) {
    refuse(folder.string(),
           " has only pickled weights (pytorch_model.bin), which can run code when read. If you "
           "trust them, convert them with transformers: "
           "AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER)");
  }
  refuse(folder.string(), " has neither model.safetensors nor model.safetensors.index.json");
}

}  // namespace

StoredTensors parse_safetensors(std::string_view content, const std::string& file) {
  const std::string_view header = header_of(content, file);
  const std::string_view data = content.substr(sizeof(std::uint64_t) + header.size());
  StoredTensors tensors;
  for (const auto& [name, entry] : Json::parse(header, "the header of " + file).members()) {
    if (name != "__metadata__") tensors.emplace(name, tensor_of(name, entry, data, file));
  }
  check_apart(tensors, file);
  return tensors;
}

Safetensors::Safetensors(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_file(folder / kSingle)) {
    tensors_ = open(folder / kSingle);
    if (is_file(index)) open_extras(index);
  } else if (is_file(index)) {
    open_shards(index);
  } else {
    refuse_folder(folder);
  }
}

void Safetensors::close() {
  for (auto& entry : tensors_) entry.second.bytes = {};
  files_.clear();
}

StoredTensors Safetensors::open(const fs::path& path) {
  files_.push_back(std::make_unique<MappedFile>(path));
  return parse_safetensors(files_.back()->bytes(), path.string());
}

/// An index that doesn't list the single file is left from an earlier save. One that does adds
/// files with parts that transformers drops, such as an MTP head, which a user may have left out
/// too.
void Safetensors::open_extras(const fs::path& index) {
  std::set<std::string> files;
  if (const std::optional<Json> places = Json::read(index).find("weight_map")) {
    for (const auto& entry : places->members()) files.insert(entry.second.text());
  }
  if (files.erase(kSingle) == 0) return;
  for (const std::string& file : files) {
    if (is_beside(index, file)) tensors_.merge(open(index.parent_path() / file));
  }
}

void Safetensors::open_shards(const fs::path& index) {
  std::map<std::string, StoredTensors> shards;
  for (const auto& [name, place] : Json::read(index).at("weight_map").members()) {
    const std::string file = place.text();
    const fs::path path = index.parent_path() / file;
    if (!is_beside(index, file)) place.reject("the name of a file in that folder");
    if (!shards.contains(file)) shards.emplace(file, open(path));
    auto tensor = shards.at(file).extract(name);
    if (!tensor) refuse(path.string(), ": tensor ", name, " is missing, though the index lists it");
    tensors_.insert(std::move(tensor));
  }
}

}  // namespace fulmen::checkpoint
