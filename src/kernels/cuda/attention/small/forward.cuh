// Attention forward for tiny sequences and for few queries, with mma.sync on any GPU.
//
// Both are bound by memory, so what counts is that no byte is read twice and that many are in
// flight. Blocks are as small as the problem, down to one warp, and a multiprocessor runs many.
//
// Algorithm. A block takes a tile of the packed rows (rows.h) of one key/value head, 16 for each
// warp, and steps through their keys 32 at a time. With split-KV it takes only a part of the keys,
// and attention/combine.h merges the parts.
//
// Shared memory. A slab of Q for each warp; a ring of stages, each with a step's K and V.
//
// Barriers. The block's, once for each step: its stage has landed, and the one before is free.
#pragma once

#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/masking.cuh"
#include "kernels/cuda/attention/small/launchers.h"
#include "kernels/cuda/attention/small/scores.cuh"
#include "kernels/cuda/device/sm80/ring.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace fulmen::kernels::small {

struct ForwardArguments : Call {
  ForwardPlan plan;
  Divisor kv_heads, tiles, splits;
  cuda::ForwardResults results;
  Vectors out{results.out};
};

template <typename T, int kHeadDim, bool kScoreMod>
class ForwardBlock {
 public:
  /// Neighbouring blocks take neighbouring heads, which usually lie side by side in memory.
  FULMEN_DEVICE explicit ForwardBlock(const ForwardArguments& call)
      : call_(call), plan_(call.plan), warp_(cuda::uniform(static_cast<int>(threadIdx.x / 32))) {
    const auto item = static_cast<int>(blockIdx.x);
    const int tile = item / call.kv_heads;
    const int split = tile / call.tiles;
    kv_head_ = item % call.kv_heads;
    first_row_ = tile % call.tiles * plan_.warps * kSlabRows;
    split_ = split % call.splits;
    sequence_ = call.sequence(split / call.splits);
    keys_ = sequence_.keys_seen_by_any(call.rows.tokens_of(first_row_, plan_.warps * kSlabRows));
  }

  FULMEN_DEVICE void run() {
    // Steps start where dropout's draws do.
    const int lowest = keys_.begin / kSlabRows * kSlabRows;
    const Range steps = cuda::split_of(keys_.empty() ? 0 : ceil_div(keys_.end - lowest, kStep),
                                       split_, call_.splits);
    int end = lowest + steps.end * kStep;
    int key = lowest + steps.begin * kStep;

    load_queries();
    if constexpr (kScoreMod) skip_padding(key, end);
#pragma unroll 1
    for (int stage = 0; stage < plan_.stages; ++stage) load_step(key + stage * kStep, end, stage);
    const cuda::HeldView<false> view(sequence_, call_.rows.tokens_of(own_row(), kSlabRows));
    sm80::clear(output_);

#pragma unroll 1
    for (int stage = 0, before = -1; key < end; key += kStep) {
      const Tile tile(call_, sequence_, kv_head_, own_row(), key);
      const bool seen = view.meets(key, kStep);
      typename Tile::Fetched fetched;
      if (kScoreMod && seen) tile.fetch(fetched);
      sm80::wait_for_oldest(before < 0 ? plan_.stages : plan_.stages - 1);
      __syncthreads();
      if (before >= 0) {
        load_step(key + (plan_.stages - 1) * kStep, end, before);
      } else if constexpr (kHoldsQueries) {
        queries_.read(own_queries());
      }
      if (seen) attend(tile, fetched, stage, view.meets_all(key, kStep));
      before = stage;
      stage = stage + 1 < plan_.stages ? stage + 1 : 0;
    }
    // A block with no step must not end while its queries are on their way.
    cuda::wait_chunks<0>();
    store();
  }

 private:
  using Rows = Slab<T, kHeadDim>;
  using Copy = Copier<T, kHeadDim>;
  using Tile = ScoreTile<false>;
  static constexpr bool kHoldsQueries = kHeadDim <= 96 && !kScoreMod;

  FULMEN_DEVICE std::uint32_t slab(int index) const { return shared_ + index * Rows::kBytes; }
  FULMEN_DEVICE sm80::Factor<Rows, false> own_queries() const { return {slab(warp_), 0}; }
  FULMEN_DEVICE std::uint32_t keys_in(int stage) const {
    return slab(plan_.warps + 2 * plan_.step_slabs * stage);
  }
  FULMEN_DEVICE std::uint32_t values_in(int stage) const {
    return keys_in(stage) + plan_.step_slabs * Rows::kBytes;
  }
  FULMEN_DEVICE int own_row() const { return first_row_ + warp_ * kSlabRows; }
  FULMEN_DEVICE int head_of(int member) const { return kv_head_ * call_.rows.group() + member; }

  /// Leaves out the keys at either end that a mask hides from all rows alike, such as the unfilled
  /// part of a static cache. Every warp finds the same.
  FULMEN_DEVICE void skip_padding(int& key, int& end) const {
    constexpr int kLeastSteps = 4;  // Fewer don't repay the wait for the mask.
    const ScoreTensor& mask = call_.mod_params.mask;
    if (!mask.present() || end - key < kLeastSteps * kStep) return;
    if (mask.query_stride != 0 && sequence_.q_len > 1) return;
    if (mask.head_stride != 0 && call_.rows.group() > 1) return;
    const auto* row = static_cast<const std::uint8_t*>(mask.data) +
                      mask.offset(sequence_.batch, head_of(0), 0, 0);
    const int stop = min(end, keys_.end);
    Range kept{end, key};
#pragma unroll 8
    for (int own = key + cuda::lane_index(); own < stop; own += 32) {
      if (row[own * mask.key_stride] != 0) kept = {min(kept.begin, own), own + 1};
    }
    kept.begin = cuda::warp_fold(kept.begin, [](int a, int b) { return min(a, b); });
    kept.end = cuda::warp_fold(kept.end, [](int a, int b) { return max(a, b); });
    key += (cuda::uniform(kept.begin) - key) / kStep * kStep;
    end = cuda::uniform(kept.end);
  }

  FULMEN_DEVICE void load_queries() const {
    Copy::for_own_rows(plan_.warps * kSlabRows, warp_, [&](int row, unsigned offset) {
      const auto [token, member] = call_.rows.at(first_row_ + row);
      Copy::copy(slab(0) + offset, call_.q.at(sequence_.batch, token, head_of(member)),
                 call_.problem.head_dim, token < sequence_.q_len);
    });
  }

  FULMEN_DEVICE void load_step(int key, int end, int stage) const {
    if (key < end) {
      call_.copy_keys<Copy>(sequence_.batch, kv_head_, key, plan_.step_slabs, keys_, keys_in(stage),
                            warp_);
    }
    cuda::commit_chunks();
  }

  FULMEN_DEVICE void attend(const Tile& tile, typename Tile::Fetched& fetched, int stage,
                            bool whole) {
    Accumulator<kStep> scores[1] = {};
    const StepOperand<Rows, false> keys(keys_in(stage), plan_.step_slabs);
    if constexpr (kHoldsQueries) {
      sm80::multiply<kHeadDim>(scores, queries_, keys);
    } else {
      sm80::multiply<kHeadDim>(scores, own_queries(), keys);
    }

    float scale = call_.problem.scale;
    if (kScoreMod || !whole) {
      if constexpr (kScoreMod) {
        tile.modify(scores[0], fetched, [](int, float) {});
        if (tile.is_masked_out(fetched)) return;
      } else {
        cuda::finalise_scores(scores[0], scale);
      }
      if (!whole) tile.hide(scores[0]);
      scale = 1.0F;
    }
    sm80::HeldRows<T, 1, kStep> probs;
    if (!started_ || !softmax_.try_probs(scores[0], scale * cuda::kLog2E, probs.slabs[0])) {
      cuda::finalise_scores(scores[0], scale);
      softmax_.rebase(scores[0], probs.slabs[0], output_[0]);
      started_ = true;
    }
    if (kScoreMod && call_.mod_params.dropout.threshold.drops) {
      tile.dropped().clear_in(probs.slabs[0]);
    }
    sm80::multiply<kStep>(output_, probs,
                          StepOperand<Rows, true>(values_in(stage), plan_.step_slabs));
  }

  FULMEN_DEVICE void store() {
    const cuda::ForwardResults& results = call_.results;
    const int batch = sequence_.batch;
    const int row = own_row() + cuda::fragment_row(cuda::lane_index(), 0);
    const PackedRows::Place places[] = {call_.rows.at(row), call_.rows.at(row + 8)};
    const auto result_head = [&](int member) { return head_of(member) * call_.splits + split_; };
    float factor[2], lse[2];
    softmax_.finish(factor, lse);
    if (results.sinks.present()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = head_of(places[half].member);
        cuda::add_sink(cuda::sink_of(results.sinks, call_.problem, batch, head), factor[half],
                       lse[half]);
      }
    }
    if (results.is_split()) lse[0] = softmax_.reference(0), lse[1] = softmax_.reference(1);
    if (results.lse.data != nullptr) {
      // One lane of each quad writes its first row, and another its second.
      const int half = cuda::lane_index() % 4;
      const auto [token, member] = call_.rows.at(row + 8 * half);
      const float own_lse = pick(lse, half), own_factor = pick(factor, half);
      if (half < 2 && token < sequence_.q_len) {
        results.lse.at(batch, token, result_head(member)) = own_lse;
        if (results.is_split()) results.factors.at(batch, token, result_head(member)) = own_factor;
      }
    }
    const float kept = kScoreMod ? call_.mod_params.dropout.factor : 1.0F;
    output_[0].scale_rows({factor[0] * kept, factor[1] * kept});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [token, member] = places[half];
      call_.out.store<T>(output_[0], half, call_.out.at(batch, token, result_head(member)), 0,
                         token < sequence_.q_len ? call_.mod_params.value_dim : 0);
    }
  }

  /// An index that the compiler doesn't know would move the whole object to local memory.
  static FULMEN_DEVICE float pick(const float (&values)[2], int half) {
    const float first = values[0], second = values[1];
    return half == 0 ? first : second;
  }

  const ForwardArguments& call_;
  const ForwardPlan& plan_;
  int warp_;
  std::uint32_t shared_ = cuda::dynamic_shared<Rows>().address();
  int kv_head_, first_row_, split_;
  Sequence sequence_;
  Range keys_;  ///< That any of the tile's rows sees.

  cuda::Optional<kHoldsQueries, sm80::HeldRows<T, 1, kHeadDim>> queries_;
  Accumulator<kHeadDim> output_[1];
  cuda::OnlineSoftmax softmax_;
  bool started_ = false;  ///< Whether the softmax has a reference.
};

template <typename T, int kHeadDim, bool kScoreMod>
__global__ void __maxnreg__(forward_registers(kHeadDim, kScoreMod))
    small_forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  if constexpr (cuda::has_products<T>()) {
    cuda::pdl_trigger();
    cuda::pdl_wait();
    ForwardBlock<T, kHeadDim, kScoreMod>(arguments).run();
  }
}

template <typename T, int kHeadDim>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const ForwardPlan& plan, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const cuda::SplitKv split_kv(params, mod_params, plan.splits);
  const ForwardArguments arguments{{params, mod_params},      plan,
                                   Divisor(problem.kv_heads), Divisor(plan.tiles),
                                   Divisor(plan.splits),      split_kv.results(params.workspace)};
  const cuda::Grid grid{problem.batch * problem.kv_heads * plan.tiles * plan.splits,
                        32 * plan.warps, plan.shared_bytes(kHeadDim)};
  if (mod_params.reshapes_probs()) {
    cuda::launch_kernel<small_forward_kernel<T, kHeadDim, true>>(arguments, grid, launch,
                                                                 "attention");
  } else {
    cuda::launch_kernel<small_forward_kernel<T, kHeadDim, false>>(arguments, grid, launch,
                                                                  "attention");
  }
  split_kv.combine(params.workspace, launch);
}

}  // namespace fulmen::kernels::small
