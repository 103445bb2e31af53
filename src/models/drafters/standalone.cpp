#include "models/drafters/standalone.h"

#include <cstring>

#include "ops/layers/drafting.h"

namespace fulmen::models {
namespace {

/// `d2t` holds what to add to each of the head's tokens to get the target's. Random weights have
/// none.
std::vector<std::int32_t> read_columns(const checkpoint::StoredTensor* d2t, int known,
                                       int vocabulary) {
  std::vector<std::int64_t> offsets(known);
  if (d2t != nullptr) {
    if (d2t->dtype_name != "I64" || d2t->shape != checkpoint::Shape{known} ||
        d2t->bytes.size() != known * sizeof(std::int64_t)) {
      refuse(d2t->file, ": tensor d2t is ", d2t->dtype_name, " of shape ", Extents(d2t->shape),
             "; expected I64 of shape [", known, "], as config.json says");
    }
    std::memcpy(offsets.data(), d2t->bytes.data(), d2t->bytes.size());
  }
  std::vector<std::int32_t> columns(vocabulary, -1);
  for (int own = 0; own < known; ++own) {
    const std::int64_t offset = offsets[own];
    if (offset < -own || offset >= vocabulary - own || columns[own + offset] >= 0) {
      refuse("tensor d2t has ", offset, " at ", own,
             "; expected offsets that lead to distinct tokens below ", vocabulary);
    }
    columns[own + offset] = own;
  }
  return columns;
}

}  // namespace

LlamaParts standalone_parts(const Json& config, Builder& builder, const Model& target) {
  checkpoint::Parameters& parameters = builder.parameters;
  const ModelShape& whole = target.shape();
  check_fits(config, "vocab_size", whole.vocabulary, "vocabulary");
  check_fits(config, config.find("target_hidden_size") ? "target_hidden_size" : "hidden_size",
             whole.hidden, "width");
  check_fits(config, "num_target_layers", whole.layers, "number of layers");
  check_flag(config, "is_neox_style", true);

  ModelShape shape = whole;
  shape.layers = count_layers(config, "num_hidden_layers");
  shape.hidden = config.size_at("hidden_size");
  shape.root = find_root(builder, {"model."});
  const layers::Embedding& embedding = target.frame().embedding;
  Frame frame{shape,
              {embedding.table, embedding.vocabulary, embedding.shard},
              {target.frame().head.linear, whole.vocabulary}};

  const bool can_borrow = shape.hidden == whole.hidden;
  const std::string table = shape.root + "embed_tokens.weight";
  if (!can_borrow || parameters.find(table) != nullptr) {
    frame.embedding.table =
        parameters.matrix({parameters.declare(table, {whole.vocabulary, shape.hidden})
                               .rows(builder.shard.of_vocabulary(whole.vocabulary))});
  }
  const std::optional<Json> fewer = config.find("draft_vocab_size");
  const int known =
      fewer ? static_cast<int>(fewer->integer(1, whole.vocabulary)) : whole.vocabulary;
  if (!can_borrow || known < whole.vocabulary || parameters.has_prefix("lm_head.")) {
    const layers::StoredLinear head = declare_linear(parameters, "lm_head", known, shape.hidden);
    frame.head = {layers::Linear::exact(builder, {head.rows(builder.shard.of_vocabulary(known))}),
                  known};
  }
  frame.head.scale = static_cast<float>(config.positive_or("logit_scale", 1));
  // The inverse of d2t, and copies of the target's tensors that only training reads.
  for (const char* unused : {"t2d", "verifier_"}) parameters.skip(unused);
  return drafter_parts(config, builder, frame);
}

std::vector<int> read_taps(const Json& list, int offset, const Model& target) {
  const int layers = target.shape().layers;
  std::vector<int> taps;
  for (const Json& item : list.items()) {
    const int tap = static_cast<int>(item.integer(0, checkpoint::kLargestSize)) + offset;
    if (tap > layers)
      item.reject("at most ", layers - offset, ", as the target model has ", layers, " layers");
    if (!taps.empty() && tap <= taps.back()) item.reject("more than the one before it");
    taps.push_back(tap);
  }
  if (taps.empty()) list.reject("at least one layer");
  return taps;
}

int usual_drafts(const Json& config, int fallback) {
  const std::optional<Json> own = config.find("speculators_config");
  const std::optional<Json> list = own ? own->find("proposal_methods") : std::nullopt;
  if (!list || list->items().empty()) return fallback;
  return list->items()[0].size_or("speculative_tokens", fallback);
}

void check_flag(const Json& config, const char* key, bool followed) {
  if (config.boolean_or(key, followed) != followed)
    config.at(key).reject(followed ? "true" : "false");
}

DrafterHead::DrafterHead(const LlamaParts& parts) : head_(parts.frame.head) {
  checkpoint::Parameters& parameters = parts.builder.parameters;
  const int vocabulary = parts.frame.shape.vocabulary;
  const int known = head_.vocabulary;
  const checkpoint::StoredTensor* d2t = parameters.find("d2t");
  if (d2t == nullptr && known == vocabulary) return;
  if (d2t == nullptr && parameters.has_files())
    refuse("tensor d2t is missing from the weights; expected it with this draft_vocab_size");
  parameters.skip("d2t");
  columns_ = constant_list(parameters, "d2t", vocabulary,
                           [=] { return read_columns(d2t, known, vocabulary); });
}

TensorView DrafterHead::operator()(Pass& pass, const TensorView& states,
                                   const TensorView& rows) const {
  const TensorView own = head_(pass, states, rows);
  if (!columns_) return own;
  const TensorView all = pass.allocate(DType::kFloat32, {own.shape[0], columns_->shape[0]});
  pass.launch([&](const Context& context) { ops::spread_logits(own, *columns_, all, context); });
  return all;
}

}  // namespace fulmen::models
