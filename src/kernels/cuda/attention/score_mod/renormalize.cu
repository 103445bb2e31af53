// A block takes 64 queries of one head. Unless one has a coarse LSE, it only copies their dout.
#include "kernels/cuda/attention/score_mod/renormalize.h"

#include "kernels/coarse_lse.h"
#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/score_mod/panel_scores.cuh"
#include "kernels/cuda/attention/score_mod/score_mod.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::cuda {
namespace {

struct RenormalizeArguments {
  AttentionBackwardParams params;
  ScoreModParams mod_params;
  HeadTensor dout;
  RowTensor dlse;
};

template <typename T>
struct RenormalizeShared {
  ScoreMod<kPanelRows, false, ScoreClass::kAll, PanelScores<T>::kExact> mods[kPanelWarps];
  typename PanelScores<T>::Stages stages;
  float factors[kPanelRows];
};

/// Sets the factor of each of the tile's rows with a coarse LSE.
template <typename T>
FULMEN_DEVICE void find_factors(const RenormalizeArguments& arguments, const Sequence& sequence,
                                int head, int query, RenormalizeShared<T>& shared) {
  const auto& [params, mod_params, dout, dlse] = arguments;
  const AttentionProblem& problem = params.problem;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int own_query = query + 16 * warp;
  const float sink = sink_of(mod_params.sinks, problem, sequence.batch, head);
  RowValues lse;
  float sums[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(own_query + fragment_row(lane_index(), half), sequence.q_len - 1);
    lse.values[half] = params.lse.at(sequence.batch, row, head);
  }

  auto& mod = shared.mods[warp];
  mod.open(problem, mod_params, sequence, sequence.batch, head);
  PanelScores<T> gemm(shared.stages);
  const int kv_head = head / (problem.heads / problem.kv_heads);
  const auto queries = HeadRows<T>::template of<false>(params.q, sequence, head, problem.head_dim);
  const auto keys = HeadRows<T>::template of<true>(params.k, sequence, kv_head, problem.head_dim);
  const Range seen = sequence.keys_seen_by_any({query, min(query + kPanelRows, sequence.q_len)});
#pragma unroll 1
  for (int key = seen.begin / kPanelRows * kPanelRows; key < seen.end; key += kPanelRows) {
    const HeadRows<T> sides[] = {queries.from(query), keys.from(key)};
    const ScorePlace place{own_query, key,
                           mod_params.has_mask() ? StepMask::kBlocks : StepMask::kNone};
    gemm.start(sides);
    mod.fetch(mod_params, place);
    Accumulator<kPanelRows> probs[1] = {};
    gemm.template multiply<ScoreProduct<>>(probs, sides, [] {});
    mod.recompute(
        mod_params, probs[0], place, lse,
        [&](Accumulator<kPanelRows>& tile) { hide_unseen_keys(tile, sequence, own_query, key); },
        [](int, float) {});
    float parts[2];
    sum_rows(probs[0], parts);
    sums[0] += parts[0], sums[1] += parts[1];
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = quad_sum(sums[half]) + fast_exp2((sink - lse.values[half]) * kLog2E);
    if (is_rounding_error(sum, lse.values[half]) && lane_index() % 4 == 0) {
      shared.factors[16 * warp + fragment_row(lane_index(), half)] = 1.0F / sum;
    }
  }
}

template <typename T>
FULMEN_DEVICE uint4 scaled_chunk(uint4 chunk, float factor) {
  const auto scaled = [&](std::uint32_t word) {
    if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(__uint_as_float(word) * factor);
    } else {
      const float2 pair = unpack_pair<T>(word);
      return pack_pair<T>(pair.x * factor, pair.y * factor);
    }
  };
  return {scaled(chunk.x), scaled(chunk.y), scaled(chunk.z), scaled(chunk.w)};
}

template <typename T>
__global__ void __launch_bounds__(kPanelThreads, sizeof(T) == 2 ? 4 : 2)
    renormalize_kernel(const __grid_constant__ RenormalizeArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    pdl_trigger();
    pdl_wait();
    const AttentionBackwardParams& params = arguments.params;
    const AttentionProblem& problem = params.problem;
    auto& shared = dynamic_shared<RenormalizeShared<T>>();
    const int tiles = ceil_div(problem.q_rows, kPanelRows);
    const int head = static_cast<int>(blockIdx.x % problem.heads);
    const int tile = static_cast<int>(blockIdx.x / problem.heads);
    const int batch = tile / tiles;
    const int query = tile % tiles * kPanelRows;
    const int rows = min(problem.q_rows - query, int{kPanelRows});
    const auto own = static_cast<int>(threadIdx.x);

    const float lse = own < rows ? params.lse.at(batch, query + own, head) : 0.0F;
    if (own < rows) shared.factors[own] = 1.0F;
    if (__syncthreads_or(is_coarse(lse)) != 0) {
      find_factors<T>(arguments, sequence_at(problem, batch), head, query, shared);
      __syncthreads();
    }
    if (own < rows && params.dlse.data != nullptr) {
      arguments.dlse.at(batch, query + own, head) =
          params.dlse.at(batch, query + own, head) * shared.factors[own];
    }
    const int chunks = ceil_div<int>(arguments.mod_params.value_dim * sizeof(T), 16);
#pragma unroll 4
    for (int item = own; item < rows * chunks; item += kPanelThreads) {
      const int row = item / chunks;
      const auto* from =
          reinterpret_cast<const uint4*>(params.dout.at<T>(batch, query + row, head));
      auto* to = reinterpret_cast<uint4*>(arguments.dout.at<T>(batch, query + row, head));
      to[item % chunks] = scaled_chunk<T>(__ldg(from + item % chunks), shared.factors[row]);
    }
  }
}

template <typename T>
void launch_as(const RenormalizeArguments& arguments, const Launch& launch) {
  const AttentionProblem& problem = arguments.params.problem;
  const Grid grid{problem.batch * ceil_div(problem.q_rows, kPanelRows) * problem.heads,
                  kPanelThreads, sizeof(RenormalizeShared<T>)};
  launch_kernel<renormalize_kernel<T>>(arguments, grid, launch, "attention_backward");
}

std::size_t vectors_of(const AttentionProblem& problem) {
  return std::size_t{1} * problem.batch * problem.q_rows * problem.heads;
}

std::size_t dout_bytes(const AttentionBackwardParams& params, int value_dim) {
  return vectors_of(params.problem) *
         round_up(value_dim * size_of(params.q.dtype), kChunkAlignment);
}

}  // namespace

std::size_t renormalized_bytes(const AttentionBackwardParams& params, int value_dim) {
  return round_up<std::size_t>(
      dout_bytes(params, value_dim) + sizeof(float) * vectors_of(params.problem), 256);
}

AttentionBackwardParams renormalized(AttentionBackwardParams params, int value_dim, void* memory) {
  const AttentionProblem& problem = params.problem;
  const DType dtype = params.q.dtype;
  const std::int64_t heads = problem.heads;
  const std::int64_t dim = round_up(value_dim, kChunkAlignment / size_of(dtype));
  params.dout = {memory, problem.q_rows * heads * dim, heads * dim, dim, 1, dtype};
  if (params.dlse.data != nullptr) {
    void* floats = static_cast<char*>(memory) + dout_bytes(params, value_dim);
    params.dlse = {static_cast<float*>(floats), problem.q_rows * heads, heads, 1};
  }
  return params;
}

void renormalize(const AttentionBackwardParams& from, const AttentionBackwardParams& to,
                 const ScoreModParams& mod_params, const Launch& launch) {
  const RenormalizeArguments arguments{from, mod_params, to.dout, to.dlse};
  if (from.q.dtype == DType::kFloat32) return launch_as<float>(arguments, launch);
  if (from.q.dtype == DType::kFloat16) return launch_as<__half>(arguments, launch);
  launch_as<__nv_bfloat16>(arguments, launch);
}

}  // namespace fulmen::kernels::cuda
