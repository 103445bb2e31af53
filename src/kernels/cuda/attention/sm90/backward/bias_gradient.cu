// The sum of attention/score_mod/bias_sums.h with wgmma.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of 128 x 128, of which
// each consumer warpgroup holds 64 rows in registers. For each term it computes S and then dP
// again, 64 columns of the head at a time, and adds dS.
//
// Shared memory. A ring of panels of Q and K, or of dO and V; each warp's score modifier; a ring of
// tasks.
//
// Barriers. Both rings are Pipelines, which one thread fills.
#include "kernels/cuda/attention/sm90/backward/bias_gradient.h"

#include "kernels/cuda/attention/score_mod/bias_term.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/device/sm90/tma.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kTile = 2 * cuda::kBiasTile;
constexpr int kPanelColumns = 64;
constexpr int kStages = 5;
constexpr int kWarps = 8;

using Term = cuda::BiasTerm<kTile, false>;
using Scores = Term::Scores;

struct Arguments {
  CUtensorMap q, k, dout, v;
  cuda::BiasArguments sums;  ///< Its tiles are this kernel's.
  cuda::RowSink target;      ///< The parts lie along its batch.
};

struct Task {
  enum class Kind : int { kAdd, kStore, kEnd };
  Kind kind;
  int batch, head, query, key;
};

template <typename T>
struct Shared {
  struct Stage {
    SharedTile<T, kTile, kPanelColumns> left, right;
  };

  Stage stages[kStages];
  Term::Mod mods[kWarps];
  TileQueue<Task> queue;
  Pipeline<kStages> pipeline;
};

/// One thread's whole job.
template <typename T>
FULMEN_DEVICE void schedule_and_load(const Arguments& arguments, Shared<T>& shared) {
  const cuda::BiasArguments& sums = arguments.sums;
  const AttentionProblem& problem = sums.problem;
  Cursor ring(shared.pipeline);
  const auto load = [&](const Task& task, const CUtensorMap& left, const CUtensorMap& right,
                        int dim) {
    const int kv_head = task.head / (problem.heads / problem.kv_heads);
#pragma unroll 1
    for (int column = 0; column < dim; column += kPanelColumns, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      ring.wait_empty();
      ring.full().arrive_expecting(sizeof stage);
      load_tile(stage.left, left, {task.query, task.head, task.batch}, ring.full(), Reuse::kNormal,
                0, column);
      load_tile(stage.right, right, {task.key, kv_head, task.batch}, ring.full(), Reuse::kNormal, 0,
                column);
    }
  };

  int step = 0;
  const auto terms = static_cast<int>(sums.terms.count());
  const auto items = static_cast<int>(sums.tiles.count()) * sums.parts;
#pragma unroll 1
  for (auto item = static_cast<int>(blockIdx.x); item < items;
       item += static_cast<int>(gridDim.x)) {
    const cuda::ScoreAxes tile = sums.tiles.at(item / sums.parts);
    const int part = item % sums.parts;
    const int query = tile.queries * kTile;
    const int key = tile.keys * kTile;
#pragma unroll 1
    for (int number = part; number < terms; number += sums.parts) {
      const cuda::ScoreAxes term = sums.terms.at(number);
      const Task task{Task::Kind::kAdd, tile.batch + term.batch, tile.heads + term.heads, query,
                      key};
      if (!Term::exists(sequence_at(problem, task.batch), query, key)) continue;
      shared.queue.push(step++, task);
      load(task, arguments.q, arguments.k, problem.head_dim);
      load(task, arguments.dout, arguments.v, sums.mod_params.value_dim);
    }
    shared.queue.push(
        step++, {Task::Kind::kStore, part * sums.tiles.batch + tile.batch, tile.heads, query, key});
  }
  shared.queue.push(step, {Task::Kind::kEnd});
}

/// A consumer warp's whole job.
template <typename T>
FULMEN_DEVICE void sum_terms(const Arguments& arguments, Shared<T>& shared, int warp) {
  const cuda::BiasArguments& call = arguments.sums;
  Cursor ring(shared.pipeline);
  const auto product = [&](int dim) {
    Scores result;
    result.clear();  // Left undefined, it would hold its registers all round the loop of tasks.
#pragma unroll 1
    for (int column = 0; column < dim; column += kPanelColumns) {
      const auto& stage = shared.stages[ring.stage()];
      ring.wait_full();
      wgmma_fence(result);
      multiply(result, rows_of(stage.left, warp / 4 * 64), rows_of(stage.right), Sum::kAdd);
      wgmma_commit();
      wgmma_wait<0>(result);
      ring.release();
    }
    return result;
  };

  Scores sums;
  sums.clear();
  for (TileQueue<Task>::Reader tasks(shared.queue.pipeline);; tasks.release()) {
    const Task& task = shared.queue.wait(tasks);
    const auto kind = static_cast<Task::Kind>(cuda::uniform(static_cast<int>(task.kind)));
    if (kind == Task::Kind::kEnd) return;
    const int query = cuda::uniform(task.query) + 16 * warp;
    const int key = cuda::uniform(task.key);
    if (kind == Task::Kind::kStore) {
      cuda::store_rows<T>(sums, arguments.target,
                          {task.batch, query, task.head, call.queries - query, key});
      sums.clear();
      continue;
    }
    Term term(call, shared.mods[warp], cuda::uniform(task.batch), cuda::uniform(task.head), query,
              key);
    Scores probs = product(call.problem.head_dim);
    term.to_probs(probs);
    hold(probs);
    Scores dprobs = product(call.mod_params.value_dim);
    term.add_to(sums, probs, dprobs);
  }
}

template <typename T>
__global__ void __launch_bounds__(block_threads(2), 1)
    bias_gradient_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = dynamic_shared<Shared<T>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) {
    shared.queue.pipeline.init(1, arrivals_of(kWarps));
    shared.pipeline.init(1, arrivals_of(kWarps));
  }
  publish_barriers(false);
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (warp < 4) {
    give_registers<producer_registers(2)>();
    if (warp == 0 && elect_one()) schedule_and_load(arguments, shared);
  } else {
    take_registers<consumer_registers(2)>();
    sum_terms(arguments, shared, warp - 4);
  }
}

template <typename T>
void launch_as(const Arguments& arguments, const cuda::Launch& launch) {
  static_assert(sizeof(Shared<T>) <= kSharedMemoryLimit);
  const int items = static_cast<int>(arguments.sums.tiles.count()) * arguments.sums.parts;
  launch_kernel<bias_gradient_kernel<T>>(
      arguments, {min(items, launch.multiprocessors), block_threads(2), sizeof(Shared<T>)}, launch,
      "attention_backward");
}

}  // namespace

bool try_bias_gradient(const cuda::BiasArguments& sums, const cuda::Launch& launch) {
  const ScoreTensor& target = sums.target;
  const DType dtype = sums.q.dtype;
  if (size_of(dtype) != 2 || (target.dtype != dtype && target.dtype != DType::kFloat32) ||
      sums.queries == 1 || sums.keys == 1 || sums.terms.count() == 0 ||
      max(sums.terms.count(), sums.tiles.count() * sums.parts) > kMaxExtent) {
    return false;
  }
  const AttentionProblem& problem = sums.problem;
  if (problem.q_rows == 0 || problem.k_rows == 0) return false;  // TMA takes no empty tensor.
  constexpr Box kBox{kTile, kPanelColumns};
  Arguments arguments{.q = query_map(problem, sums.q, kBox),
                      .k = key_map(problem, sums.k, kBox),
                      .dout = query_map(problem, sums.dout, kBox, sums.mod_params.value_dim),
                      .v = key_map(problem, sums.v, kBox, sums.mod_params.value_dim),
                      .sums = sums,
                      .target = {{target.data, target.batch_stride, target.query_stride,
                                  target.head_stride, target.key_stride, target.dtype},
                                 sums.keys}};
  arguments.sums.tiles.queries = ceil_div(sums.queries, kTile);
  arguments.sums.tiles.keys = ceil_div(sums.keys, kTile);
  (dtype == DType::kFloat16 ? launch_as<__half> : launch_as<__nv_bfloat16>)(arguments, launch);
  return true;
}

}  // namespace fulmen::kernels::sm90
