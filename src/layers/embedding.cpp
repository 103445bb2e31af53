#include "layers/embedding.h"

#include "core/views.h"
#include "ops/layers/copy.h"
#include "ops/layers/drafting.h"

namespace fulmen::layers {
namespace {

/// This rank's.
void write_logits(Pass& pass, const Head& head, const TensorView& states, const TensorView& out) {
  // More rows are no longer bound by reading the weight.
  constexpr int kMostRoughRows = 32;
  if (!head.rough || states.shape[0] > kMostRoughRows)
    return head.linear.write(pass, {states}, out);
  head.rough->write(pass, {states}, out);
  pass.launch([&](const Context& context) {
    ops::rescore_logits(states, head.linear.weight.values, out, context);
  });
}

/// Every rank writes its shard into room for the largest, and gets all of them.
void gather_logits(Pass& pass, const Head& head, const TensorView& states,
                   const TensorView& logits) {
  const int ranks = pass.options().ranks;
  const int widest = kernels::round_up(kernels::ceil_div(head.vocabulary, ranks), Shard::kUnit);
  const TensorView own = pass.allocate(DType::kFloat32, {states.shape[0], widest});
  write_logits(pass, head, states, slice(own, 1, 0, head.linear.outputs()));
  const TensorView all = pass.all_gather(own);
  pass.launch([&](const Context& context) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Range tokens = Shard{rank, ranks}.of_vocabulary(head.vocabulary);
      ops::copy(slice(select(all, rank), 1, 0, tokens.size()),
                slice(logits, 1, tokens.begin, tokens.size()), context);
    }
  });
}

}  // namespace

Residual Embedding::operator()(Pass& pass) const {
  Residual stream(pass, table.shape[1]);
  look_up(pass, stream.values());
  return stream;
}

void Embedding::look_up(Pass& pass, const TensorView& out) const {
  const Batch& batch = pass.batch();
  const Range own = shard.of_vocabulary(vocabulary);
  std::optional<ops::Lookup> positions;
  if (position_table) positions = {*position_table, batch.positions};
  pass.launch([&](const Context& context) {
    ops::embedding({table, batch.tokens, batch.forwarded, own.begin, vocabulary - own.end, scale},
                   positions, out, context);
  });
  pass.all_reduce({out});
}

TensorView Head::operator()(Pass& pass, const TensorView& states, const TensorView& rows) const {
  const std::int64_t count = rows.shape[0];
  const TensorView logits = pass.allocate(DType::kFloat32, {count, vocabulary});
  const TensorView room = pass.allocate(states.dtype, {count, states.shape[1]});
  const bool takes_all = count == states.shape[0];
  if (!takes_all) {
    pass.launch([&](const Context& context) { ops::embedding({states, rows}, {}, room, context); });
  }
  const TensorView& chosen = takes_all ? states : room;
  if (pass.options().ranks == 1) {
    write_logits(pass, *this, chosen, logits);
  } else {
    gather_logits(pass, *this, chosen, logits);
  }
  if (scale != 1 || softcap) {
    pass.launch([&](const Context& context) {
      ops::scale_rows(logits, logits, {.factor = scale, .softcap = softcap}, context);
    });
  }
  return logits;
}

}  // namespace fulmen::layers
