#include "models/families.h"

#include <array>
#include <string>
#include <string_view>

namespace fulmen::models {
namespace {

struct Family {
  std::string_view model_type;
  Loader load;
};

constexpr std::array kFamilies{
    Family{"codegen", load_codegen}, Family{"gpt2", load_gpt2},   Family{"llama", load_llama},
    Family{"mistral", load_mistral}, Family{"qwen2", load_qwen2}, Family{"qwen3", load_qwen3},
};

}  // namespace

Loader loader_for(const checkpoint::Json& config) {
  if (const auto quantization = config.find("quantization_config")) {
    quantization->find("quant_method").value_or(*quantization).reject("unquantised weights");
  }
  const checkpoint::Json type = config.at("model_type");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == type.text()) return family.load;
    known += concat(known.empty() ? "" : ", ", family.model_type);
  }
  type.reject("one of ", known);
}

}  // namespace fulmen::models
