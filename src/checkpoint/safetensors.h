// The tensors of a checkpoint, mapped from one safetensors file or from its shards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "fulmen/dtype.h"

namespace fulmen::checkpoint {

struct StoredTensor {
  std::string file;
  std::string dtype_name;      ///< As the file spells it, such as "BF16".
  std::optional<DType> dtype;  ///< Empty for one that Fulmen lacks.
  std::vector<std::int64_t> shape;
  /// Row-major, and of the size that the shape and a known dtype give. It may have any alignment.
  std::string_view bytes;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

/// Checks the content of one file and lists its tensors, which point into `content`.
StoredTensors parse_safetensors(std::string_view content, const std::string& file);

class Safetensors {
 public:
  /// Opens model.safetensors, or else the shards of model.safetensors.index.json.
  explicit Safetensors(const std::filesystem::path& folder);

  /// Valid while this object lives.
  [[nodiscard]] const StoredTensors& tensors() const { return tensors_; }
  /// The tensors keep their names, dtypes and shapes, and lose their bytes.
  void close();

 private:
  StoredTensors open(const std::filesystem::path& path);
  void open_extras(const std::filesystem::path& index);
  void open_shards(const std::filesystem::path& index);

  std::vector<std::unique_ptr<MappedFile>> files_;
  StoredTensors tensors_;
};

}  // namespace fulmen::checkpoint
