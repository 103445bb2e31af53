// Attention over a paged cache: check the arguments, choose a backend, launch.
#include "fulmen/paged_attention.h"

#include "kernels/cpu/cpu.h"
#include "kernels/pages.h"
#include "ops/attention/head_layout.h"
#include "ops/attention/problem.h"
#include "ops/attention/score_mod.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/offsets.h"
#include "ops/paged/cache.h"
#include "ops/paged/gpu.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using kernels::AttentionProblem;
using ops::Checks;

AttentionProblem paged_problem(const Checks& check, const TensorView& q, const TensorView& k_pages,
                               ops::TokenBatch batch, const PagedAttentionOptions& options) {
  const kernels::HeadShape queries = ops::head_shape(q);
  AttentionProblem problem;
  problem.batch = batch.sequences;
  problem.cu_seqlens_q = batch.offsets;
  problem.q_rows = queries.rows;
  problem.heads = queries.heads;
  problem.kv_heads = ops::head_shape(k_pages).heads;
  problem.head_dim = queries.head_dim;
  if (problem.heads % problem.kv_heads != 0) {
    check.bad_value("k_pages has ", problem.kv_heads, " heads; expected a number that divides the ",
                    problem.heads, " heads of q");
  }
  problem.scale = ops::scale_of(check, options.scale, queries.head_dim);
  ops::set_window(check, options.window, options.causal, std::nullopt, problem);
  return problem;
}

/// Pages that no query sees, such as those that a window has left behind, need not exist.
void check_values(const Checks& check, kernels::PagedAttentionParams params,
                  const Context& context) {
  ops::HostCopies host(check, context);
  if (!host.can_read()) return;
  AttentionProblem& problem = params.problem;
  if (problem.packed()) {
    ops::check_offsets(check, {"cu_seqlens_q", problem.cu_seqlens_q, problem.batch, problem.q_rows},
                       context);
    host.bring(problem.cu_seqlens_q.data, {{problem.batch + 1, problem.cu_seqlens_q.stride}});
  }
  ops::bring_to_host(host, params.cache, problem.batch, problem.kv_heads);
  ops::check_lengths_and_scales(check, params.cache, problem.batch, problem.kv_heads);
  for (int i = 0; i < problem.batch; ++i) {
    const kernels::Sequence sequence = kernels::paged_sequence_at(problem, params.cache.table, i);
    if (sequence.q_len == 0) continue;
    ops::check_pages(check, params.cache.table, i, sequence.keys_seen_by_any({0, sequence.q_len}));
  }
}

}  // namespace

void paged_attention(const TensorView& q, const PagedCache& cache, const TensorView& out,
                     const std::optional<TensorView>& lse, const PagedAttentionOptions& options,
                     const Context& context) {
  const Checks check("paged_attention", {"q", q});
  const ops::TokenBatch batch =
      ops::token_batch(check, {"q", q}, "cu_seqlens_q", options.cu_seqlens_q);
  const kernels::PagePools pools =
      ops::page_pools(check, cache, {"q", q}, batch.sequences, options.k_scale, options.v_scale);
  const AttentionProblem problem = paged_problem(check, q, cache.k_pages, batch, options);
  const kernels::ScoreModParams mod_params =
      ops::paged_score_mod(check, problem, cache.v_pages, options);
  const kernels::PagedAttentionParams params{
      .problem = problem,
      .q = ops::head_tensor(q),
      .cache = pools,
      .out = ops::result_like(check, {"out", out},
                              ops::OutputModel(q, mod_params.value_dim).argument()),
      .lse = lse ? ops::output_lse(check, {"lse", *lse}, q) : kernels::RowTensor{},
      .batch_invariant = options.batch_invariant};
  const Backend backend = ops::paged_backend(check, options.backend);
  check_values(check, params, context);
  if (ops::is_empty(q)) return;

  if (backend == Backend::kCpu) {
    kernels::cpu::paged_attention(params, ops::cpu_threads(check, context), mod_params);
  } else if constexpr (runtime::kBuild.cuda) {
    ops::run_on_gpu(check, backend, params, mod_params, context);
  }
}

}  // namespace fulmen
