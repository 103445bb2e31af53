// Multi-token prediction (MTP): one more layer of the target's own kind, inside its checkpoint. A
// projection joins the next token's embedding to the final states, and the layer takes that.
#pragma once

#include <string>

#include "models/drafters/parts.h"

namespace fulmen::models {

/// For one layer, with the target's embedding and head. Its tensors' names start with `root`.
LlamaParts mtp_parts(const Json& config, Builder& builder, const Model& target,
                     const std::string& root);

struct MtpNames {
  std::string embedding_norm, hidden_norm, projection, final_norm;
};

DrafterPtr mtp(const LlamaParts& parts, const MtpNames& names, const DrafterAttention& attention,
               const Sublayer& mlp);

}  // namespace fulmen::models
