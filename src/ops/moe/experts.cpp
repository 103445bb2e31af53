// Grouped products, and the layer of experts: route, two grouped GEMMs, combine.
#include "fulmen/experts.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/moe/routing.h"
#include "ops/attention/problem.h"
#include "ops/environment.h"
#include "ops/gemm/checked_weight.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"
#include "ops/host_copies.h"
#include "ops/moe/fp8_rows.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using kernels::GemmParams;
using ops::Argument;
using ops::CheckedWeight;
using ops::Checks;

constexpr const char* kGroupedGemm = "grouped_gemm";

kernels::IndexList group_ends_of(const Checks& check, const TensorView& view, std::int64_t groups,
                                 const char* meaning) {
  const kernels::IndexList ends = ops::index_list(check, {"group_ends", view}, "[E]");
  check.shape({"group_ends", view}, {groups}, meaning);
  return ends;
}

void check_ends(const Checks& check, kernels::IndexList ends, int groups, int rows,
                const Context& context) {
  ops::HostCopies host(check, context);
  if (!host.can_read()) return;
  host.bring(ends.data, {{groups, ends.stride}});
  for (int group = 0, before = 0; group < groups; before = ends[group++]) {
    if (ends[group] >= before && ends[group] <= rows) continue;
    check.bad_value("group_ends[", group, "] is ", ends[group], "; expected ", before, " to ", rows,
                    ", between the end before it and the rows of a");
  }
}

kernels::Gate gate_of(const Checks& check, const ExpertsOptions& options) {
  const auto positive = [&](const char* name, float value) {
    if (std::isnormal(value) && value > 0) return value;
    check.bad_value(name, " is ", value, "; expected a positive, finite number");
  };
  if (!std::isfinite(options.up_offset)) {
    check.bad_value("up_offset is ", options.up_offset, "; expected a finite number");
  }
  return {positive("gate_slope", options.gate_slope),
          options.swiglu_limit ? positive("swiglu_limit", *options.swiglu_limit) : 0,
          options.up_offset};
}

/// Null if it is absent.
const float* per_expert(const Checks& check, const char* name,
                        const std::optional<TensorView>& given, int experts) {
  if (!given) return nullptr;
  const Argument list{name, *given};
  check.input(list);
  check.dtype(list, DType::kFloat32);
  check.shape(list, {experts}, "one for each expert");
  if (experts > 1 && given->strides[0] != 1)
    check.bad_value(name, " has stride ", given->strides[0], "; expected 1");
  return static_cast<const float*>(given->data);
}

kernels::SigmoidScores sigmoid_of(const Checks& check, const SigmoidRouting& given, int experts,
                                  int top_k) {
  const int groups = given.groups;
  if (groups < 1 || groups > kernels::kMostGroups || experts % groups != 0 ||
      (groups > 1 && groups == experts)) {
    check.bad_value("groups is ", groups, "; expected 1 to ", kernels::kMostGroups,
                    " equal groups of 2 or more of the ", experts, " experts");
  }
  const int size = experts / groups;
  if (const int fewest = kernels::ceil_div(top_k, size);
      given.top_groups < fewest || given.top_groups > groups) {
    check.bad_value("top_groups is ", given.top_groups, "; expected ", fewest, " to ", groups);
  }
  return {true, per_expert(check, "bias", given.bias, experts), size,
          given.top_groups < groups ? given.top_groups : 0, given.scale};
}

/// But for its lists.
kernels::Routing routing_of(const Checks& check, Argument logits, std::int64_t tokens,
                            std::int64_t experts, const ExpertsOptions& options) {
  check.input(logits);
  check.floating(logits);
  check.shape(logits, {tokens, experts}, "the rows of x by the experts of up");
  if (experts < 1 || experts > kernels::kMostExperts) {
    check.bad_value("up has ", experts, " experts; expected 1 to ", kernels::kMostExperts);
  }
  const std::int64_t most = kernels::min<std::int64_t>(experts, kernels::kMostChoices);
  if (options.top_k < 1 || options.top_k > most) {
    check.bad_value("top_k is ", options.top_k, "; expected 1 to ", most);
  }
  if (tokens * options.top_k > kernels::kMaxExtent) {
    check.bad_value("x has ", tokens, " rows; expected at most ",
                    kernels::kMaxExtent / options.top_k);
  }
  kernels::Routing routing{static_cast<int>(tokens), static_cast<int>(experts), options.top_k,
                           options.renormalize, ops::matrix_of(logits.view)};
  if (options.sigmoid)
    routing.sigmoid = sigmoid_of(check, *options.sigmoid, routing.experts, routing.top_k);
  routing.expert_scales =
      per_expert(check, "expert_scales", options.expert_scales, routing.experts);
  return routing;
}

void check_fp8_x(const Checks& check, const Weight& rounded, Argument x) {
  const Argument values{"fp8_x", rounded.values};
  check.input(values);
  check.dtype(values, DType::kFloat8E4M3);
  check.same_shape(values, x);
  if (!rounded.scales) check.bad_value("fp8_x has no scales; expected one for each row");
  const Argument scales{"fp8_x's scales", *rounded.scales};
  check.input(scales);
  check.dtype(scales, DType::kFloat32);
  check.shape(scales, {x.view.shape[0]}, "one for each row");
}

/// The lists of a routing, the counter and results of both GEMMs, and `copy_bytes` for their rows
/// in a weight's order or in FP8.
class LayerMemory {
 public:
  LayerMemory(kernels::Routing& routing, const TensorView& x, std::int64_t width,
              std::size_t copy_bytes, const ops::GemmCall& call) {
    const std::int64_t rows = std::int64_t{routing.tokens} * routing.top_k;
    const auto bytes = [](std::int64_t count) {
      return kernels::round_up(static_cast<std::size_t>(count) + 1, ops::kWorkspaceAlignment);
    };
    const std::size_t lists = bytes(4 * (3 * rows + routing.experts + 1));
    const std::size_t inner_bytes = bytes(rows * width * size_of(x.dtype));
    const std::size_t all = lists + inner_bytes + bytes(rows * x.shape[1] * size_of(x.dtype));
    std::byte* memory = call.workspace(all + copy_bytes);
    copy_ = memory + all;
    routing.weights = reinterpret_cast<float*>(memory);
    routing.rows = reinterpret_cast<std::int32_t*>(memory) + rows;
    routing.sources = routing.rows + rows;
    routing.ends = routing.sources + rows;
    counter_ = routing.ends + routing.experts;
    inner_ = TensorView::contiguous(memory + lists, x.dtype, {rows, width}, x.device);
    results_ =
        TensorView::contiguous(memory + lists + inner_bytes, x.dtype, {rows, x.shape[1]}, x.device);
  }

  [[nodiscard]] int* counter() const { return counter_; }
  [[nodiscard]] std::byte* copy() const { return copy_; }
  [[nodiscard]] const TensorView& inner() const { return inner_; }
  [[nodiscard]] const TensorView& results() const { return results_; }

 private:
  std::byte* copy_ = nullptr;
  int* counter_ = nullptr;
  TensorView inner_, results_;
};

}  // namespace

void grouped_gemm(const TensorView& a, const TensorView& b, const TensorView& group_ends,
                  const TensorView& out, const GroupedGemmOptions& options,
                  const Context& context) {
  const Checks check(kGroupedGemm, {"a", a});
  check.input({"a", a});
  check.input({"b", b});
  check.rank({"b", b}, 3, "[E, K, N]");
  if (a.rank == 2 && a.shape[1] != b.shape[1]) {
    check.bad_value("a has shape ", ops::shape_of(a), " and b has shape ", ops::shape_of(b),
                    "; expected the same K, not ", a.shape[1], " and ", b.shape[1]);
  }
  Weight weight{b};
  std::swap(weight.values.shape[1], weight.values.shape[2]);
  std::swap(weight.values.strides[1], weight.values.strides[2]);
  grouped_gemm(a, weight, group_ends, out, options, context);
}

void grouped_gemm(const TensorView& a, const Weight& b, const TensorView& group_ends,
                  const TensorView& out, const GroupedGemmOptions& options,
                  const Context& context) {
  const Checks check(kGroupedGemm, {"a", a});
  const CheckedWeight weight(check, "b", b, 3);
  GemmParams params =
      ops::grouped_params(check, {"a", a}, weight, "bias", options.bias, options.activation, out);
  params.batch_invariant = options.batch_invariant;
  params.ends = group_ends_of(check, group_ends, params.groups, "one for each group of b");
  const ops::GemmCall call(check, options.backend, context);
  check_ends(check, params.ends, params.groups, params.m, context);
  call.run_weight(params, weight.order());
}

void grouped_outer_product(const TensorView& a, const TensorView& b, const TensorView& group_ends,
                           const TensorView& out, Backend backend, const Context& context) {
  const Argument left{"a", a};
  const Argument right{"b", b};
  const Argument result{"out", out};
  const Checks check("grouped_outer_product", left);
  check.input(left);
  check.floating(left);
  check.rank(left, 2, "[T, M]");
  check.input(right);
  check.same_dtype(right, left);
  check.rank(right, 2, "[T, N]");
  check.shape(right, {a.shape[0], b.shape[1]}, "the rows of a by any columns");
  check.output(result);
  check.floating(result);
  check.rank(result, 3, "[E, M, N]");
  check.shape(result, {out.shape[0], a.shape[1], b.shape[1]}, "[E, M, N]");

  GemmParams params;
  params.batch = static_cast<int>(out.shape[0]);
  params.m = static_cast<int>(a.shape[1]);
  params.n = static_cast<int>(b.shape[1]);
  params.k = static_cast<int>(a.shape[0]);
  params.a = {a.data, 0, a.strides[1], a.strides[0], a.dtype};
  params.b = {b.data, 0, b.strides[1], b.strides[0], b.dtype};
  params.out = ops::matrix_of(out);
  params.k_ends = group_ends_of(check, group_ends, params.batch, "one for each matrix of out");
  const ops::GemmCall call(check, backend, context);
  check_ends(check, params.k_ends, params.batch, params.k, context);
  call.run(params, ops::RightOperand::kWeight);
}

void mixture_of_experts(const TensorView& x, const TensorView& router_logits, const Weight& up,
                        const Weight& down, const TensorView& out, const ExpertsOptions& options,
                        const Context& context) {
  const Argument tokens{"x", x};
  const Checks check("mixture_of_experts", tokens);
  check.input(tokens);
  check.floating(tokens);
  check.rank(tokens, 2, "[T, C]");
  check.output({"out", out});
  check.floating({"out", out});
  check.same_shape({"out", out}, tokens);
  const CheckedWeight first(check, "up", up, 3);
  const CheckedWeight second(check, "down", down, 3);
  const std::int64_t experts = first.elements().view.shape[0];
  const std::int64_t width = first.elements().view.shape[1] / 2;
  check.shape(first.elements(), {experts, 2 * width, x.shape[1]}, "[E, 2 I, C]");
  check.shape(second.elements(), {experts, x.shape[1], width}, "[E, C, I]");
  kernels::Routing routing =
      routing_of(check, {"router_logits", router_logits}, x.shape[0], experts, options);

  if (options.fp8_x) check_fp8_x(check, *options.fp8_x, tokens);

  const ops::GemmCall call(check, options.backend, context);
  const std::int64_t rows = x.shape[0] * options.top_k;
  const std::size_t reordered =
      rows * std::max(first.order().stored_k, second.order().stored_k) * size_of(x.dtype);
  const std::size_t rounded =
      options.fp8_activations ? ops::Fp8Rows::bytes(rows, std::max(x.shape[1], width)) : 0;
  const LayerMemory memory(routing, x, width, std::max(reordered, rounded), call);
  TensorView gathered = x;
  gathered.shape[0] = memory.inner().shape[0];
  GemmParams gates = ops::grouped_params(check, {"x", gathered}, first, "up_bias", options.up_bias,
                                         options.activation, memory.inner());
  GemmParams sums = ops::grouped_params(check, {"x", memory.inner()}, second, "down_bias",
                                        options.down_bias, Activation::kNone, memory.results());
  gates.gate = gate_of(check, options);
  if (options.activation != Activation::kSwiglu &&
      (options.activation != Activation::kGeglu || !gates.gate.is_plain())) {
    check.bad_value(
        "activation is not SwiGLU; expected that, or GeGLU with no slope, offset or limit");
  }
  gates.sources = {routing.sources};
  gates.ends = sums.ends = {routing.ends};
  gates.tokens = sums.tokens = routing.tokens;
  gates.batch_invariant = sums.batch_invariant = options.batch_invariant;
  if (ops::is_empty(x)) return;

  const kernels::CombineParams combination{routing, sums.n, sums.out, ops::matrix_of(out)};
  const auto round_rows = [&](GemmParams& params, const std::optional<Weight>& given) {
    if (options.fp8_activations) ops::Fp8Rows(call, memory.copy()).apply(params, given);
  };
  const auto multiply = [&] {
    call.reorder(gates, first.order(), memory.copy());
    call.run(gates, ops::RightOperand::kWeight, memory.counter());
    call.reorder(sums, second.order(), memory.copy());
    round_rows(sums, std::nullopt);
    call.run(sums, ops::RightOperand::kWeight, memory.counter());
  };
  if (call.gpu() == nullptr) {
    kernels::cpu::route(routing, ops::cpu_threads(check, context));
    round_rows(gates, options.fp8_x);
    multiply();
    kernels::cpu::combine(combination, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::route(routing, call.gpu()->launch());
    round_rows(gates, options.fp8_x);
    // TMA can't gather. The rows lie meanwhile where the second GEMM will write, unless reordering
    // or rounding gathers them, or the kernel needs no copy.
    GemmParams on_copies = gates;
    on_copies.a = sums.out;
    on_copies.sources = {};
    sums.knows_ends = call.plan(gates).kernel == ops::GemmKernel::kTinyM;
    if (!sums.knows_ends && gates.sources.data != nullptr && !first.order().is_given() &&
        call.plan(on_copies).kernel != ops::GemmKernel::kGemv) {
      kernels::cuda::gather(routing, gates.a, on_copies.a, gates.k, call.gpu()->launch());
      gates = on_copies;
    }
    multiply();
    kernels::cuda::combine(combination, call.gpu()->launch());
  }
}

}  // namespace fulmen
