#include "ops/attention/problem.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "ops/attention/head_layout.h"

namespace fulmen::ops {
namespace {

using kernels::AttentionProblem;
using kernels::HeadShape;
using kernels::kUnbounded;

void check_inputs(const Checks& check, Argument q, Argument k, Argument v, bool packed) {
  for (const Argument tensor : {q, k, v}) check.input(tensor);
  if (packed) {
    check.rank(q, 3, "[T, H, D], because cu_seqlens are given");
    check.rank(k, 3, "[Tk, Hk, D], because cu_seqlens are given");
  } else {
    check.rank(q, 4, "[B, Sq, H, D] (or [T, H, D] with cu_seqlens_q and cu_seqlens_k)");
    check.rank(k, 4, "[B, Sk, Hk, D]");
  }
  if (q.view.dtype != DType::kFloat8E4M3) check.floating(q);
  check.same_dtype(k, q);
  check.same_dtype(v, q);
  check_head_dim(check, q);

  const HeadShape queries = head_shape(q.view);
  const HeadShape keys = head_shape(k.view);
  if (keys.batch != queries.batch) {
    check.bad_value("k has batch size ", keys.batch, "; expected ", queries.batch, ", as q has");
  }
  if (keys.head_dim != queries.head_dim) {
    check.bad_value("k has head dim ", keys.head_dim, "; expected ", queries.head_dim,
                    ", as q has");
  }
  if (keys.heads == 0 || queries.heads % keys.heads != 0) {
    check.bad_value("k has ", keys.heads, " heads; expected a positive number that divides the ",
                    queries.heads, " heads of q");
  }
  check_values_shape(check, v, k);
}

void set_sequences(const Checks& check, Argument q_offsets, Argument k_offsets,
                   AttentionProblem& problem) {
  problem.cu_seqlens_q = offset_list(check, q_offsets);
  problem.cu_seqlens_k = index_list(check, k_offsets, "[B + 1]");
  check.same_shape(k_offsets, q_offsets);
  problem.batch = static_cast<int>(q_offsets.view.shape[0] - 1);
}

void check_bound(const Checks& check, const char* side, std::optional<std::int64_t> bound) {
  if (bound && *bound < 0) {
    check.bad_value("window has a ", side, " bound of ", *bound, "; expected 0 or more, or none");
  }
}

/// `position + distance`, limited to a range that still reaches far past every tensor.
std::int64_t reduced_position(std::int64_t position, std::int64_t distance) {
  constexpr std::int64_t kFar = kUnbounded / 2;
  std::int64_t sum = 0;
  if (__builtin_add_overflow(position, distance, &sum)) return distance < 0 ? -kFar : kFar;
  return std::clamp(sum, -kFar, kFar);
}

/// What is seen depends only on the window's two edges, offset - left and offset + right. A huge
/// offset and a huge bound may cancel, so it is the edges that are reduced, not the terms.
void set_edges(Window window, std::optional<std::int64_t> offset, AttentionProblem& problem) {
  if (offset) {
    problem.has_q_offset = true;
    problem.q_offset = reduced_position(*offset, 0);
    if (window.left) window.left = problem.q_offset - reduced_position(*offset, -*window.left);
    if (window.right) window.right = reduced_position(*offset, *window.right) - problem.q_offset;
  }
  problem.window_left = std::min(window.left.value_or(kUnbounded), kUnbounded);
  problem.window_right = std::min(window.right.value_or(kUnbounded), kUnbounded);
}

void set_visibility(const Checks& check, const AttentionOptions& options,
                    AttentionProblem& problem) {
  if (const auto* offsets = std::get_if<TensorView>(&options.q_offset)) {
    problem.q_offsets = index_list(check, {"q_offset", *offsets}, "[B]");
    check.shape({"q_offset", *offsets}, {problem.batch}, "one for each sequence");
  }
  const auto* offset = std::get_if<std::int64_t>(&options.q_offset);
  set_window(check, options.window, options.causal,
             offset != nullptr ? std::optional(*offset) : std::nullopt, problem);
}

}  // namespace

kernels::IndexList index_list(const Checks& check, Argument list, const char* layout) {
  check.input(list);
  check.dtype(list, DType::kInt32);
  check.rank(list, 1, layout);
  return {static_cast<const std::int32_t*>(list.view.data), list.view.strides[0]};
}

kernels::IndexList offset_list(const Checks& check, Argument offsets) {
  const kernels::IndexList list = index_list(check, offsets, "[B + 1]");
  if (is_empty(offsets.view)) {
    check.bad_value(offsets.name, " has shape [0]; expected [B + 1], at least one offset");
  }
  return list;
}

float scale_of(const Checks& check, std::optional<float> scale, int head_dim) {
  if (!scale) return static_cast<float>(1.0 / std::sqrt(head_dim));
  if (!std::isfinite(*scale)) {
    check.bad_value("scale is ", std::to_string(*scale), "; expected a finite float32 number");
  }
  return *scale;
}

void set_window(const Checks& check, Window window, bool causal,
                std::optional<std::int64_t> q_offset, AttentionProblem& problem) {
  check_bound(check, "left", window.left);
  check_bound(check, "right", window.right);
  if (causal) window.right = 0;
  set_edges(window, q_offset, problem);
}

AttentionProblem attention_problem(const Checks& check, const TensorView& q, const TensorView& k,
                                   const TensorView& v, const AttentionOptions& options) {
  if (options.cu_seqlens_q.has_value() != options.cu_seqlens_k.has_value()) {
    check.bad_value(options.cu_seqlens_q ? "cu_seqlens_q came without cu_seqlens_k"
                                         : "cu_seqlens_k came without cu_seqlens_q",
                    "; expected both or neither");
  }
  check_inputs(check, {"q", q}, {"k", k}, {"v", v}, options.cu_seqlens_q.has_value());

  const HeadShape queries = head_shape(q);
  const HeadShape keys = head_shape(k);
  AttentionProblem problem;
  problem.batch = queries.batch;
  problem.q_rows = queries.rows;
  problem.k_rows = keys.rows;
  problem.heads = queries.heads;
  problem.kv_heads = keys.heads;
  problem.head_dim = queries.head_dim;
  problem.scale = scale_of(check, options.scale, queries.head_dim);
  if (options.cu_seqlens_q && options.cu_seqlens_k) {
    set_sequences(check, {"cu_seqlens_q", *options.cu_seqlens_q},
                  {"cu_seqlens_k", *options.cu_seqlens_k}, problem);
  }
  set_visibility(check, options, problem);
  return problem;
}

}  // namespace fulmen::ops
