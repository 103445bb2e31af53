#include "ops/attention/score_mod.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "ops/attention/head_layout.h"
#include "ops/attention/problem.h"
#include "ops/host_copies.h"

namespace fulmen::ops {
namespace {

using kernels::AttentionProblem;
using kernels::HeadValues;
using kernels::ScoreModParams;
using kernels::ScoreTensor;

template <std::size_t kRank>
using Axes = std::array<std::int64_t, kRank>;

static_assert(BlockMask::kHidden == static_cast<int>(kernels::BlockState::kHidden) &&
              BlockMask::kFull == static_cast<int>(kernels::BlockState::kFull));

/// The view's shape, with axes of extent 1 in front. Its rank is at most kRank.
template <std::size_t kRank>
Axes<kRank> padded_shape(const TensorView& view) {
  Axes<kRank> shape;
  shape.fill(1);
  std::ranges::copy(shape_of(view), shape.end() - view.rank);
  return shape;
}

/// Checks that the tensor broadcasts to `shape`, and returns the strides that make it do so.
template <std::size_t kRank>
Axes<kRank> broadcast_strides(const Checks& check, Argument tensor, const Axes<kRank>& shape,
                              const char* meaning) {
  const TensorView& view = tensor.view;
  const int missing = static_cast<int>(kRank) - view.rank;
  Axes<kRank> strides{};
  for (int axis = 0; axis < view.rank; ++axis) {
    if (missing < 0 || (view.shape[axis] != 1 && view.shape[axis] != shape[missing + axis])) {
      check.bad_value(tensor.name, " has shape ", shape_of(view),
                      "; expected one that broadcasts to ", Extents(shape), ", which is ", meaning);
    }
    if (view.shape[axis] != 1) strides[missing + axis] = view.strides[axis];
  }
  return strides;
}

/// Null, which means absent, for a tensor with nothing to read.
void* data_of(const TensorView& view) { return is_empty(view) ? nullptr : view.data; }

ScoreTensor score_tensor(const Checks& check, Argument tensor, const Axes<4>& shape,
                         const char* meaning = "[B, H, Sq, Sk]") {
  const Axes<4> strides = broadcast_strides(check, tensor, shape, meaning);
  return {data_of(tensor.view), strides[0], strides[1], strides[2], strides[3], tensor.view.dtype};
}

HeadValues head_values(const Checks& check, Argument tensor, int batch, int heads,
                       const char* meaning = "[B, H]") {
  const Axes<2> strides = broadcast_strides<2>(check, tensor, {batch, heads}, meaning);
  return {data_of(tensor.view), strides[0], strides[1], tensor.view.dtype};
}

/// What dense and paged attention have in common.
template <typename Options>
ScoreModParams shared_score_mod(const Checks& check, const AttentionProblem& problem,
                                const TensorView& values, const Options& options) {
  ScoreModParams mod_params;
  mod_params.value_dim = head_shape(values).head_dim;
  if (options.softcap) {
    mod_params.softcap = *options.softcap;
    if (mod_params.softcap < 0 || !std::isnormal(mod_params.softcap)) {
      check.bad_value("softcap is ", mod_params.softcap,
                      "; expected a positive, finite float32 number, or none");
    }
  }
  if (options.alibi_slopes) {
    const Argument slopes{"alibi_slopes", *options.alibi_slopes};
    check.input(slopes);
    check.floating(slopes);
    mod_params.alibi_slopes = head_values(check, slopes, problem.batch, problem.heads);
  }
  if (options.sinks) {
    const Argument sinks{"sinks", *options.sinks};
    check.input(sinks);
    check.floating(sinks);
    check.shape(sinks, {problem.heads}, "one for each head of q");
    mod_params.sinks = head_values(check, sinks, problem.batch, problem.heads);
  }
  return mod_params;
}

void set_bits(const Checks& check, const BlockMask& mask, const Axes<4>& blocks,
              kernels::BlockMap& map) {
  if (!mask.slots || !mask.bits) {
    check.bad_value("the block mask has only one of slots and bits; expected both or neither");
  }
  const Argument slots{"the block mask's slots", *mask.slots};
  const Argument bits{"the block mask's bits", *mask.bits};
  for (const Argument& part : {slots, bits}) {
    check.input(part);
    check.dtype(part, DType::kInt32);
  }
  check.same_shape(slots, {"its states", mask.states});
  const std::int64_t words = kernels::ceil_div(map.keys, 32);
  const std::int64_t stored = bits.view.shape[0];
  check.shape(bits, {stored, map.queries, words}, "[blocks, queries, ceil(keys / 32)]");
  const auto& strides = bits.view.strides;
  if ((words > 1 && strides[2] != 1) || (map.queries > 1 && strides[1] != words) ||
      (stored > 1 && strides[0] != map.queries * words) || stored > kernels::kMaxExtent) {
    check.bad_value(bits.name,
                    " has gaps or too many blocks; expected a contiguous tensor of at most ",
                    kernels::kMaxExtent);
  }
  map.slots = score_tensor(check, slots, blocks);
  map.bits = static_cast<const std::uint32_t*>(data_of(bits.view));
  map.stored = static_cast<int>(stored);
}

kernels::BlockMap block_map(const Checks& check, const BlockMask& mask, const Axes<4>& scores) {
  const Argument states{"the block mask", mask.states};
  check.input(states);
  check.dtype(states, DType::kInt8);
  if (std::min(mask.queries, mask.keys) < 1 ||
      std::max(mask.queries, mask.keys) > kernels::kMaxExtent) {
    check.bad_value(states.name, " has blocks of ", mask.queries, " x ", mask.keys,
                    "; expected sizes from 1 to ", kernels::kMaxExtent);
  }
  const Axes<4> blocks{scores[0], scores[1], kernels::ceil_div(scores[2], mask.queries),
                       kernels::ceil_div(scores[3], mask.keys)};
  kernels::BlockMap map;
  map.states = score_tensor(check, states, blocks, "[B, H, blocks of queries, blocks of keys]");
  map.queries = static_cast<int>(mask.queries);
  map.keys = static_cast<int>(mask.keys);
  if (mask.slots || mask.bits) set_bits(check, mask, blocks, map);
  return map;
}

void set_bias_and_masks(const Checks& check, const AttentionProblem& problem,
                        const AttentionOptions& options, ScoreModParams& mod_params) {
  const bool packed = problem.packed();
  const Axes<4> scores{packed ? 1 : problem.batch, problem.heads, problem.q_rows, problem.k_rows};
  if (options.bias) {
    const Argument bias{"bias", *options.bias};
    if (packed) check.bad_value("bias came with cu_seqlens; expected batched inputs, [B, S, H, D]");
    check.input(bias);
    check.floating(bias);
    mod_params.bias = score_tensor(check, bias, scores);
  }
  if (options.mask) {
    const Argument mask{"mask", *options.mask};
    check.input(mask);
    check.dtype(mask, DType::kBool);
    mod_params.mask =
        score_tensor(check, mask, scores, packed ? "[1, H, T, Tk]" : "[B, H, Sq, Sk]");
  }
  if (!options.block_mask) return;
  if (options.mask && options.block_mask->bits) {
    check.bad_value("the block mask has bits and a dense mask; expected one of them");
  }
  mod_params.blocks = block_map(check, *options.block_mask, scores);
}

kernels::DropoutPlan dropout_plan(const Checks& check, const Dropout& dropout) {
  const double probability = dropout.probability;
  if (probability == 0) return {};
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    check.bad_value("dropout is ", probability, "; expected a probability from 0 to 1");
  }
  const auto word = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits); };
  kernels::DropoutPlan plan{
      .threshold = kernels::DropoutThreshold::at(
          static_cast<std::uint32_t>(std::lround(probability * 0x1p16))),
      .factor = probability == 1 ? 0.0F : static_cast<float>(1 / (1 - probability)),
      .seed = {word(dropout.seed), word(dropout.seed >> 32), word(dropout.offset),
               word(dropout.offset >> 32)}};
  if (dropout.state) {
    const Argument state{"dropout_seed", *dropout.state};
    plan.state_stride = index_list(check, state, "[4]").stride;
    check.shape(state, {4}, "two words of a seed and two of an offset");
    plan.state = static_cast<const std::uint32_t*>(state.view.data);
  }
  return plan;
}

HeadValues input_scale(const Checks& check, const Context& context, const char* name,
                       const InputScale& scale, int batch, int heads, const char* meaning) {
  if (const auto* number = std::get_if<float>(&scale)) {
    check_scale(check, *number, name);
    return {.value = *number};
  }
  const Argument tensor{name, std::get<TensorView>(scale)};
  check.input(tensor);
  check.dtype(tensor, DType::kFloat32);
  const HeadValues values = head_values(check, tensor, batch, heads, meaning);
  const auto [rows, columns] = padded_shape<2>(tensor.view);
  HostCopies host(check, context);
  if (!host.can_read() || !values.present()) return values;
  const auto* scales = static_cast<const float*>(values.data);
  host.bring(scales, {{rows, values.sequence_stride}, {columns, values.head_stride}});
  for (int i = 0; i < rows; ++i) {
    for (int head = 0; head < columns; ++head) {
      check_scale(check, scales[values.offset(i, head)], name, " of head ", head);
    }
  }
  return values;
}

void check_gradient(const Checks& check, Argument gradient, const char* input_name,
                    const std::optional<TensorView>& input) {
  if (!input) {
    check.bad_value(gradient.name, " came without ", input_name, "; expected that option too");
  }
  check.output(gradient);
  check.same_shape(gradient, {input_name, *input});
  check.same_dtype_or_float32(gradient, {input_name, *input});
}

}  // namespace

ScoreModParams attention_score_mod(const Checks& check, const AttentionProblem& problem,
                                   const TensorView& v, const AttentionOptions& options,
                                   const Context& context) {
  ScoreModParams mod_params = shared_score_mod(check, problem, v, options);
  set_bias_and_masks(check, problem, options, mod_params);
  mod_params.dropout = dropout_plan(check, options.dropout);
  const int batch = problem.batch;
  mod_params.q_scale =
      input_scale(check, context, "q_scale", options.q_scale, batch, problem.heads, "[B, H]");
  mod_params.k_scale =
      input_scale(check, context, "k_scale", options.k_scale, batch, problem.kv_heads, "[B, Hk]");
  mod_params.v_scale =
      input_scale(check, context, "v_scale", options.v_scale, batch, problem.kv_heads, "[B, Hk]");
  return mod_params;
}

ScoreModParams paged_score_mod(const Checks& check, const AttentionProblem& problem,
                               const TensorView& v_pages, const PagedAttentionOptions& options) {
  return shared_score_mod(check, problem, v_pages, options);
}

kernels::ScoreModGradients score_mod_gradients(const Checks& check, const AttentionOptions& options,
                                               const AttentionGradients& gradients) {
  kernels::ScoreModGradients result;
  if (gradients.dbias) {
    const Argument dbias{"dbias", *gradients.dbias};
    check_gradient(check, dbias, "bias", options.bias);
    const Axes<4> shape = padded_shape<4>(dbias.view);
    result.dbias = score_tensor(check, dbias, shape);
    result.batch = static_cast<int>(shape[0]);
    result.heads = static_cast<int>(shape[1]);
    result.queries = static_cast<int>(shape[2]);
    result.keys = static_cast<int>(shape[3]);
  }
  if (gradients.dsinks) {
    const Argument dsinks{"dsinks", *gradients.dsinks};
    check_gradient(check, dsinks, "sinks", options.sinks);
    const auto heads = static_cast<int>(dsinks.view.shape[0]);
    if (heads > 0) result.dsinks = head_values(check, dsinks, 1, heads);
  }
  return result;
}

}  // namespace fulmen::ops
