// Checks what the operations that carry a state share: their sequences, and their pools of states.
#pragma once

#include <optional>

#include "fulmen/tensor.h"
#include "kernels/params/linear_attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// The first axes of `tokens` are [B, S], or [T] with `cu_seqlens`. Its rank has been checked.
kernels::Sequences sequences_of(const Checks& check, const TensorView& tokens,
                                const std::optional<TensorView>& cu_seqlens,
                                const Context& context);

/// What every state of a call is like.
struct StateModel {
  int sequences;
  DType dtype;
  Extents shape;       ///< Of one state.
  const char* layout;  ///< Its axes, such as "H, D, Dv".
};

struct StateArguments {
  const char* name;
  const std::optional<TensorView>& states;
  const char* slots_name = "";
  std::optional<TensorView> slots = std::nullopt;
};

/// A state of two axes gets a head axis of 1 between them.
kernels::StatePool input_states(const Checks& check, const StateArguments& arguments,
                                const StateModel& model);
kernels::StatePool output_states(const Checks& check, const StateArguments& arguments,
                                 const StateModel& model);

/// Turns [..., rows, channels] into a tensor with one head.
kernels::HeadTensor single_head(const TensorView& view);

}  // namespace fulmen::ops
