#include "ops/linear_attention/sequences.h"

#include <algorithm>

#include "ops/attention/head_layout.h"
#include "ops/offsets.h"

namespace fulmen::ops {
namespace {

kernels::IndexList index_list(const Checks& check, Argument list, const char* layout) {
  check.input(list);
  check.dtype(list, DType::kInt32);
  check.rank(list, 1, layout);
  return {static_cast<const std::int32_t*>(list.view.data), list.view.strides[0]};
}

}  // namespace

kernels::Sequences sequences_of(const Checks& check, const TensorView& tokens,
                                const std::optional<TensorView>& cu_seqlens,
                                const Context& context) {
  const auto first = static_cast<int>(tokens.shape[0]);
  if (!cu_seqlens) return {first, static_cast<int>(tokens.shape[1]), {}};
  const kernels::IndexList list = index_list(check, {"cu_seqlens", *cu_seqlens}, "[sequences + 1]");
  const auto count = static_cast<int>(cu_seqlens->shape[0]) - 1;
  if (count < 0) check.bad_value("cu_seqlens is empty; expected [sequences + 1] offsets");
  check_offsets(check, {"cu_seqlens", list, count, first}, context);
  return {count, first, list};
}

kernels::StatePool input_states(const Checks& check, const StateArguments& arguments,
                                const StateModel& model) {
  if (!arguments.states) {
    if (!arguments.slots) return {};
    check.bad_value(arguments.slots_name, " came alone; expected ", arguments.name, " with it");
  }
  const TensorView& view = *arguments.states;
  check.input({arguments.name, view});
  check.dtype({arguments.name, view}, model.dtype);
  if (view.rank == 0 || !std::ranges::equal(shape_of(view).subspan(1), model.shape) ||
      (!arguments.slots && view.shape[0] != model.sequences)) {
    check.bad_value(arguments.name, " has shape ", shape_of(view), "; expected ", model.shape,
                    ", which is [", model.layout, "], for each of ",
                    arguments.slots ? "its slots" : concat(model.sequences, " sequences"));
  }
  kernels::StatePool pool{
      view.rank == 3 ? single_head(view) : head_tensor(view), static_cast<int>(view.shape[0]), {}};
  if (arguments.slots) {
    const Argument slots{arguments.slots_name, *arguments.slots};
    pool.slots = index_list(check, slots, "[sequences]");
    check.shape(slots, {model.sequences}, "one for each sequence");
  }
  return pool;
}

kernels::StatePool output_states(const Checks& check, const StateArguments& arguments,
                                 const StateModel& model) {
  if (arguments.states) check.output({arguments.name, *arguments.states});
  return input_states(check, arguments, model);
}

kernels::HeadTensor single_head(const TensorView& view) {
  const auto stride = [&](int from_end) { return view.strides[view.rank - from_end]; };
  return {view.data, view.rank == 3 ? stride(3) : 0, stride(2), 0, stride(1), view.dtype};
}

}  // namespace fulmen::ops
