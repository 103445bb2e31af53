// GEMMs: cuts them into tasks (task.h), and shares those among the threads.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/gemm/task.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

struct PlannedGemm {
  GemmParams params;
  GemmPlan plan;

  [[nodiscard]] std::int64_t row_blocks() const { return ceil_div(params.m, plan.rows); }
  /// For each matrix of the batch.
  [[nodiscard]] std::int64_t tasks() const {
    return row_blocks() * ceil_div(params.out_columns(), plan.columns);
  }

  /// Neighbouring tasks share their part of b.
  [[nodiscard]] GemmTask task(const Isa& isa, std::int64_t index) const {
    const int row = static_cast<int>(index % row_blocks()) * plan.rows;
    const int column = static_cast<int>(index % tasks() / row_blocks()) * plan.columns;
    return {isa,
            params,
            plan,
            static_cast<int>(index / tasks()),
            {row, min(row + plan.rows, params.m)},
            {column, min(column + plan.columns, params.out_columns())}};
  }
};

void move_to(Matrix& matrix, int batch, int row, int column = 0) {
  if (matrix.data != nullptr) matrix.data = elements_at(matrix, batch, row, {column, column}).data;
}

/// One group, as a GEMM of its own. The rows that are left over have no K, and so give 0.
GemmParams gemm_of_group(GemmParams params, int group, Range rows) {
  params.m = rows.size();
  move_to(params.out, 0, rows.begin);
  move_to(params.c, 0, rows.begin);
  if (params.a_scale.values != nullptr)
    params.a_scale.values += rows.begin * params.a_scale.row_stride;
  if (params.sources.data != nullptr) {
    params.sources.data += rows.begin * params.sources.stride;
  } else {
    move_to(params.a, 0, rows.begin);
  }
  if (group == params.groups) {
    params.k = 0;
    params.bias = {};
    params.b_scale = {};
    return params;
  }
  for (Matrix* matrix : {&params.b, &params.block_scales, &params.bias}) move_to(*matrix, group, 0);
  if (params.b_scale.values != nullptr)
    params.b_scale.values += group * params.b_scale.batch_stride;
  return params;
}

GemmParams gemm_of_k_group(GemmParams params, int group) {
  const Range ks = params.k_range(group);
  params.batch = 1;
  params.k = ks.size();
  move_to(params.a, 0, 0, ks.begin);
  move_to(params.b, 0, 0, ks.begin);
  move_to(params.out, group, 0);
  return params;
}

void run_dense(const GemmParams& params, int threads) {
  const Isa& isa = current_isa();
  const PlannedGemm planned{params, plan_gemm(params, isa, threads)};
  const GemmPlan& plan = planned.plan;
  const std::int64_t tasks = planned.tasks();

  std::optional<BlockProducts> blocks;
  int last_threads = plan.threads;
  if (plan.splits_k) {
    const int count = ceil_div(params.k, plan.depth);
    blocks.emplace(params, count);
    parallel_for(count * tasks, plan.threads, [&](std::int64_t index) {
      planned.task(isa, index % tasks).multiply_block(static_cast<int>(index / tasks), *blocks);
    });
    last_threads = useful_threads(kCostPerElement * count * params.m * params.n, threads);
  }
  parallel_for(params.batch * tasks, last_threads, [&](std::int64_t index) {
    planned.task(isa, index).run(blocks ? &*blocks : nullptr);
  });
}

/// The tasks of all groups share the threads.
void run_groups(const GemmParams& params, int threads) {
  const Isa& isa = current_isa();
  std::vector<PlannedGemm> gemms;
  std::vector<std::int64_t> first_tasks{0};
  int wanted_threads = 0;
  const auto add = [&](const GemmParams& own) {
    gemms.push_back({own, plan_gemm(own, isa, threads)});
    first_tasks.push_back(first_tasks.back() + gemms.back().tasks());
    wanted_threads += gemms.back().plan.threads;
  };
  if (params.is_k_grouped()) {
    for (int group = 0; group < params.batch; ++group) add(gemm_of_k_group(params, group));
  } else {
    for (int group = 0, begin = 0; begin < params.m; ++group) {
      const Range rows{begin, params.end_of(group)};
      if (rows.empty()) continue;
      add(gemm_of_group(params, group, rows));
      begin = rows.end;
    }
  }
  parallel_for(first_tasks.back(), min(wanted_threads, threads), [&](std::int64_t index) {
    const auto first = std::ranges::upper_bound(first_tasks, index) - 1;
    gemms[first - first_tasks.begin()].task(isa, index - *first).run(nullptr);
  });
}

}  // namespace

void gemm(const GemmParams& params, int threads) {
  if (params.is_grouped() || params.is_k_grouped()) return run_groups(params, threads);
  run_dense(params, threads);
}

}  // namespace fulmen::kernels::cpu
