#include "models/drafters/mtp.h"

namespace fulmen::models {
namespace {

class Mtp : public Drafter {
 public:
  Mtp(const LlamaParts& parts, const MtpNames& names, const DrafterAttention& attention,
      const Sublayer& mlp)
      : Drafter({.taps = {}, .hidden = parts.frame.shape.hidden, .usual_drafts = kUsualDrafts}),
        frame_(parts.frame),
        embedding_norm_(parts.norm(names.embedding_norm)),
        hidden_norm_(parts.norm(names.hidden_norm)),
        projection_(layers::Linear::joined(
            parts.builder, {parts.linear(names.projection, shape().hidden, 2 * shape().hidden)})),
        block_(parts, 0, attention.run, mlp),
        fill_(attention.fill),
        final_norm_(parts.norm(names.final_norm)) {}

  void project(Pass& pass, const TensorView& tapped, const TensorView& features) const override {
    Norm{}.write(pass, tapped, features);
  }

  void fill(Pass& pass, const TensorView& features) const override {
    Residual stream = start(pass, features);
    fill_(pass, block_.attention_norm(stream));
  }

  TensorView body(Pass& pass, const std::optional<TensorView>& features) const override {
    Residual stream = start(pass, chained(features));
    block_(pass, stream);
    return final_norm_(stream).values;
  }

  TensorView head(Pass& pass, const TensorView& states, const TensorView& rows) const override {
    return frame_.head(pass, states, rows);
  }

  layers::Head& head_layer() override { return frame_.head; }

 private:
  Residual start(Pass& pass, const TensorView& features) const {
    Residual stream(pass, shape().hidden);
    projection_.write(
        pass, {join_inputs(pass, frame_.embedding, embedding_norm_, features, hidden_norm_)},
        stream.values());
    return stream;
  }

  Frame frame_;
  Norm embedding_norm_, hidden_norm_;
  layers::Linear projection_;
  LlamaBlock block_;
  CacheFiller fill_;
  Norm final_norm_;
};

}  // namespace

LlamaParts mtp_parts(const Json& config, Builder& builder, const Model& target,
                     const std::string& root) {
  check_fits(config, "hidden_size", target.shape().hidden, "width");
  check_fits(config, "vocab_size", target.shape().vocabulary, "vocabulary");
  check_fits(config, "num_hidden_layers", target.shape().layers, "number of layers");
  if (builder.parameters.has_files() && !builder.parameters.has_prefix(root)) {
    refuse("the method \"mtp\" found no tensor whose name starts with \"", root,
           "\"; expected a checkpoint that has kept its MTP head, which transformers drops when it "
           "saves one. The original's folder may be given as the drafter's \"model\"");
  }
  for (const char* key : {"mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"}) {
    if (config.count_or(key, 1) > 1) config.at(key).reject("1, for the method \"mtp\"");
  }
  Frame frame = target.frame();
  frame.shape.layers = 1;
  frame.shape.root = root;
  return drafter_parts(config, builder, frame);
}

DrafterPtr mtp(const LlamaParts& parts, const MtpNames& names, const DrafterAttention& attention,
               const Sublayer& mlp) {
  DrafterPtr drafter = std::make_unique<Mtp>(parts, names, attention, mlp);
  check_all_read(parts.builder, parts.frame.shape.root);
  return drafter;
}

}  // namespace fulmen::models
