// Drafters that are published in folders of their own: EAGLE-3 and DFlash.
//
// Both come in two layouts. Their authors' config.json is a Llama's or a Qwen3's with a few more
// keys. The speculators package puts that under `transformer_layer_config`.
#pragma once

#include <optional>
#include <vector>

#include "models/drafters/parts.h"

namespace fulmen::models {

/// `config` has the settings of either layout as its own members.
DrafterPtr eagle3(const Json& config, Builder& builder, const Model& target);
DrafterPtr dflash(const Json& config, Builder& builder, const Model& target);

/// With the embedding and the head that are stored, and otherwise the target's, less its scales.
LlamaParts standalone_parts(const Json& config, Builder& builder, const Model& target);

/// A list of the target's layers, as DrafterShape has it. `offset` is 1 if the list means the
/// layers' outputs.
std::vector<int> read_taps(const Json& list, int offset, const Model& target);

/// What speculators proposes, or else `fallback`.
int usual_drafts(const Json& config, int fallback);

/// Throws unless the setting is absent, or is the one value that is followed.
void check_flag(const Json& config, const char* key, bool followed);

/// A head that may know only some of the target's tokens. The others get a logit of -inf.
class DrafterHead {
 public:
  explicit DrafterHead(const LlamaParts& parts);

  TensorView operator()(Pass& pass, const TensorView& states, const TensorView& rows) const;
  layers::Head& layer() { return head_; }

 private:
  layers::Head head_;
  /// int32: where each of the target's tokens is among the head's, or -1.
  std::optional<TensorView> columns_;
};

}  // namespace fulmen::models
