#include "checkpoint/names.h"

#include <algorithm>
#include <utility>

namespace fulmen::checkpoint {
namespace {

/// The first that matches counts.
constexpr std::string_view kRoots[] = {"language_model.model.", "model.language_model.",
                                       "language_model.", "model.", "transformer."};

constexpr std::pair<std::string_view, std::string_view> kOlderWords[] = {
    {".block_sparse_moe.", ".mlp."},
    {".w1.", ".gate_proj."},
    {".w3.", ".up_proj."},
    {".w2.", ".down_proj."}};

constexpr std::string_view kTowers[] = {
    "audio_tower.",     "embed_audio.",  "embed_vision.", "multi_modal_projector.",
    "vision_embedder.", "vision_model.", "vision_tower.", "visual."};

constexpr std::string_view kNeedlessEnds[] = {
    ".attn.bias",    ".masked_bias",  ".causal_mask", ".inv_freq",           ".cos_cached",
    ".sin_cached",   ".weight_shape", ".input_scale", ".input_global_scale", ".activation_scale",
    ".output_scale", ".q_scale",      ".prob_scale",  ".input_zero_point",   ".output_zero_point",
    ".q_zero_point", ".k_zero_point", ".v_zero_point"};

std::string_view without_root(std::string_view name) {
  for (const std::string_view root : kRoots) {
    if (name.starts_with(root)) return name.substr(root.size());
  }
  return name;
}

}  // namespace

std::string canonical_name(std::string_view name) {
  std::string own(without_root(name));
  for (const auto& [older, newer] : kOlderWords) {
    if (const std::size_t at = own.find(older); at != std::string::npos)
      own.replace(at, older.size(), newer);
  }
  return own;
}

bool is_in_tower(std::string_view name) {
  return std::ranges::any_of(kTowers, [own = without_root(name)](std::string_view tower) {
    return own.starts_with(tower);
  });
}

bool is_needless(std::string_view name) {
  return std::ranges::any_of(kNeedlessEnds,
                             [name](std::string_view end) { return name.ends_with(end); });
}

bool NamePrefixes::matches(std::string_view name) const {
  const std::string own = canonical_name(name);
  // The last prefix that sorts no later than the name either begins it, or shows how much of the
  // name any earlier one can have.
  for (std::string_view start = own;;) {
    auto before = prefixes_.upper_bound(start);
    if (before == prefixes_.begin()) return false;
    if (start.starts_with(*--before)) return true;
    start = start.substr(0, std::ranges::mismatch(start, *before).in1 - start.begin());
  }
}

}  // namespace fulmen::checkpoint
