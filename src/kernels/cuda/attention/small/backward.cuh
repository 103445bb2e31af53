// Attention backward for tiny sequences, few queries or few keys, with mma.sync on any GPU.
//
// These are bound by memory, so one kernel computes delta and all three gradients, and moves each
// tensor once. Its results have the same bits on every run.
//
// Algorithm. A block holds a tile of keys of one key/value head, 16 for each warp, and steps
// through its packed rows (rows.h) 32 at a time:
//
//   S^T = K Q^T and dP^T = V dO^T  ->  P^T and dS^T  ->  dV += P^T dO,  dK += dS^T Q,  dQ = dS K
//
// Above head dim 128 a warp has room for one gradient, so 16 keys have a warp for dk and one for
// dv. When one tile has all the keys, a step's dQ is final. Otherwise a block takes a run of tiles,
// and sums their dQ in fp32 memory of its own. Blocks may also split the rows, and then write parts
// of dk and dv. attention/combine.h adds the parts.
//
// Shared memory. K and V; a step's Q, dO, O, dS^T, LSEs and deltas. The next step's rows come
// during the GEMM for dQ: a second stage costs more blocks than it gains.
//
// Barriers. The block's, twice for each step: when its rows and their statistics are there, and
// when dS^T is written.
#pragma once

#include "kernels/cuda/attention/backward_softmax.cuh"
#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/small/launchers.h"
#include "kernels/cuda/attention/small/scores.cuh"

namespace fulmen::kernels::small {

struct BackwardArguments : Call {
  BackwardPlan plan;
  Divisor kv_heads, row_splits, key_splits;
  Vectors out, dout;
  RowTensor lse, dlse;
  Vectors dq, dk, dv;  ///< Or their parts, with a head for each.
};

template <typename T, int kHeadDim, bool kScoreMod>
class BackwardBlock {
 public:
  FULMEN_DEVICE explicit BackwardBlock(const BackwardArguments& call)
      : call_(call), plan_(call.plan), warp_(cuda::uniform(static_cast<int>(threadIdx.x / 32))) {
    const auto item = static_cast<int>(blockIdx.x);
    const int row_split = item / call.kv_heads;
    const int key_split = row_split / call.row_splits;
    kv_head_ = item % call.kv_heads;
    row_split_ = row_split % call.row_splits;
    key_split_ = key_split % call.key_splits;
    sequence_ = call.sequence(key_split / call.key_splits);
  }

  FULMEN_DEVICE void run() {
    const Range tiles = cuda::split_of(plan_.tiles, key_split_, call_.key_splits);
    const Range steps =
        cuda::split_of(ceil_div(call_.rows.count(), kStep), row_split_, call_.row_splits);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      key_ = tile * plan_.slabs * kSlabRows;
      if (tile > tiles.begin) __syncthreads();
      call_.copy_keys<Copy>(sequence_.batch, kv_head_, key_, plan_.slabs,
                            sequence_.keys_seen_by_any({0, sequence_.q_len}), keys()->address(),
                            warp_);
      load_rows(steps.begin * kStep);
#pragma unroll
      for (auto& gradient : gradients_) sm80::clear(gradient);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        take_step(step * kStep, step + 1 < steps.end, tile == tiles.begin);
      }
      store_gradients();
    }
  }

 private:
  using Rows = Slab<T, kHeadDim>;
  using Square = Slab<T, kStep>;
  using Copy = Copier<T, kHeadDim>;
  using Tile = ScoreTile<true>;
  using Scores = Accumulator<kStep>;
  static constexpr bool kPaired = warps_per_slab(kHeadDim) == 2;
  static constexpr int kDqColumns = 32;

  static FULMEN_DEVICE Rows* keys() { return &cuda::dynamic_shared<Rows>(); }
  FULMEN_DEVICE Rows* values() const { return keys() + plan_.slabs; }
  FULMEN_DEVICE Rows* queries() const { return keys() + 2 * plan_.slabs; }
  FULMEN_DEVICE Rows* douts() const { return queries() + plan_.step_slabs; }
  FULMEN_DEVICE Rows* outs() const { return douts() + plan_.step_slabs; }
  FULMEN_DEVICE Square* dscores() const {
    return reinterpret_cast<Square*>(outs() + plan_.step_slabs);
  }
  FULMEN_DEVICE float* lses() const { return reinterpret_cast<float*>(dscores() + plan_.slabs); }
  FULMEN_DEVICE float* deltas() const { return lses() + kStep; }
  /// For each slab of keys: whether a mask hides it from the whole step.
  FULMEN_DEVICE bool* masked_out() const { return reinterpret_cast<bool*>(deltas() + kStep); }

  FULMEN_DEVICE int own_slab() const { return kPaired ? warp_ / 2 : warp_; }
  FULMEN_DEVICE bool sums_dk() const { return !kPaired || warp_ % 2 == 0; }
  FULMEN_DEVICE int head_of(int member) const { return kv_head_ * call_.rows.group() + member; }

  /// Starts the copies. Lane i of every warp also reads the LSE of row i.
  FULMEN_DEVICE void load_rows(int first) {
    const int batch = sequence_.batch;
    Copy::for_own_rows(plan_.step_slabs * kSlabRows, warp_, [&](int row, unsigned offset) {
      const auto [token, member] = call_.rows.at(first + row);
      const int head = head_of(member);
      const bool present = token < sequence_.q_len;
      const int value_dim = call_.mod_params.value_dim;
      Copy::copy(queries()->address() + offset, call_.q.at(batch, token, head),
                 call_.problem.head_dim, present);
      Copy::copy(douts()->address() + offset, call_.dout.at(batch, token, head), value_dim,
                 present);
      Copy::copy(outs()->address() + offset, call_.out.at(batch, token, head), value_dim, present);
    });
    const auto [token, member] = call_.rows.at(first + cuda::lane_index());
    lse_ = -cuda::kInfinity;
    dlse_ = 0.0F;
    if (token < sequence_.q_len && !sequence_.keys_seen_by_any({token, token + 1}).empty()) {
      lse_ = call_.lse.at(batch, token, head_of(member));
      if (call_.dlse.data != nullptr) dlse_ = call_.dlse.at(batch, token, head_of(member));
    }
  }

  /// A thread multiplies the very chunks of O and dO that it copied, so this needs no barrier. A
  /// row with no probabilities may hold anything, and is cleared.
  FULMEN_DEVICE void write_statistics() const {
    const unsigned empty_rows = __ballot_sync(cuda::kWholeWarp, lse_ == -cuda::kInfinity);
    if (warp_ == 0) {
      const int place = cuda::lane_order(cuda::lane_index());
      lses()[place] = lse_ == -cuda::kInfinity ? cuda::kInfinity : lse_;
      if (cuda::lane_index() >= plan_.step_slabs * kSlabRows) deltas()[place] = 0.0F;
    }
    Copy::for_own_rows(plan_.step_slabs * kSlabRows, warp_, [&](int row, unsigned offset) {
      const bool empty = (empty_rows >> row & 1) != 0;
      float delta = 0.0F;
#pragma unroll
      for (int panel = 0; panel < Copy::kPanels; ++panel) {
        uint4& dout = Copy::chunk(douts(), offset, panel);
        if (empty) {
          dout = Copy::chunk(queries(), offset, panel) = {};
        } else {
          delta += cuda::dot_of_chunks<T>(Copy::chunk(outs(), offset, panel), dout);
        }
      }
      delta = cuda::quad_sum(delta);
      if (Copy::kLanes == 8) delta += __shfl_xor_sync(cuda::kWholeWarp, delta, 4);
      delta -= __shfl_sync(cuda::kWholeWarp, dlse_, row);
      if (threadIdx.x % Copy::kLanes == 0) deltas()[cuda::lane_order(row)] = empty ? 0.0F : delta;
    });
  }

  FULMEN_DEVICE void take_step(int row, bool more, bool first_tile) {
    const Range tokens = call_.rows.tokens_of(row, kStep);
    const Range seen = sequence_.keys_seen_by_any(tokens);
    const Range slabs{
        max(seen.begin - key_, 0) / kSlabRows,
        seen.empty() ? 0 : min(ceil_div(max(seen.end - key_, 0), kSlabRows), plan_.slabs)};
    const int own_key = key_ + own_slab() * kSlabRows;
    const bool takes_part = own_slab() >= slabs.begin && own_slab() < slabs.end;
    const Tile tile(call_, sequence_, kv_head_, row, own_key);
    typename Tile::Fetched fetched;
    if (kScoreMod && takes_part) tile.fetch(fetched);

    cuda::wait_for_all_chunks();
    write_statistics();
    __syncthreads();
    if (takes_part) {
      const Range by_all = sequence_.keys_seen_by_all(tokens);
      differentiate(tile, fetched, own_key >= by_all.begin && own_key + kSlabRows <= by_all.end);
    }
    __syncthreads();
    if (more) load_rows(row + kStep);
    if (first_tile || !slabs.empty()) compute_dq(row, slabs, first_tile);
  }

  FULMEN_DEVICE void differentiate(const Tile& tile, typename Tile::Fetched& fetched, bool whole) {
    using ByRows = StepOperand<Rows, false>;
    using ByColumns = StepOperand<Rows, true>;
    const int step_slabs = plan_.step_slabs;
    Scores products[2][1] = {};
    sm80::multiply<kHeadDim>(products[0], sm80::rows_of(keys()[own_slab()]),
                             ByRows(queries()->address(), step_slabs));
    if (sums_dk()) {
      sm80::multiply<kHeadDim>(products[1], sm80::rows_of(values()[own_slab()]),
                               ByRows(douts()->address(), step_slabs));
    }
    Scores &scores = products[0][0], &dprobs = products[1][0];

    const DropoutPlan& dropout = call_.mod_params.dropout;
    const bool drops = kScoreMod && dropout.threshold.drops;
    typename Tile::Dropped dropped;
    if (drops) {
      dropped = tile.dropped();
      dropped.clear_in(dprobs);
    }
    const cuda::ColumnValues delta{deltas()};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      dprobs[i] = fmaf(dprobs[i], kScoreMod ? dropout.factor : 1.0F, -delta(i));
    }
    if constexpr (kScoreMod) {
      tile.modify(scores, fetched, [&](int i, float slope) { dprobs[i] *= slope; });
      const bool is_masked_out = tile.is_masked_out(fetched);
      if (sums_dk() && cuda::lane_index() == 0) masked_out()[own_slab()] = is_masked_out;
      if (is_masked_out) return;
    } else {
      cuda::finalise_scores(scores, call_.problem.scale);
    }
    if (!whole) tile.hide(scores);
    cuda::recompute_final_probs(scores, cuda::ColumnValues{lses()});

    sm80::HeldRows<T, 1, kStep> probs, gradient;
    cuda::round_each(gradient.slabs[0], [&](int i) { return scores[i] * dprobs[i]; });
    probs.slabs[0].round_from(scores);
    if (drops) dropped.clear_in(probs.slabs[0]);
    if (sums_dk()) dscores()[own_slab()].write(0, 0, gradient.slabs[0]);
    if constexpr (kPaired) {
      if (!sums_dk()) gradient = probs;
    } else {
      sm80::multiply<kStep>(gradients_[1], probs, ByColumns(douts()->address(), step_slabs));
    }
    sm80::multiply<kStep>(gradients_[0], gradient,
                          ByColumns((sums_dk() ? queries() : douts())->address(), step_slabs));
  }

  /// Warps share the step's dQ in units of 16 rows by 32 columns. An element stays with one thread
  /// from tile to tile, so its additions keep their order.
  FULMEN_DEVICE void compute_dq(int row, Range slabs, bool first_tile) const {
    const int dim = call_.problem.head_dim;
    const int shift = plan_.step_slabs - 1;
#pragma unroll 1
    for (int unit = warp_; (unit >> shift) * kDqColumns < dim; unit += blockDim.x / 32) {
      const int first = (unit & shift) * kSlabRows;
      const int column = (unit >> shift) * kDqColumns;
      Accumulator<kDqColumns> dq[1] = {};
#pragma unroll 2
      for (int slab = slabs.begin; slab < slabs.end; ++slab) {
        if (kScoreMod && cuda::any_lane(masked_out()[slab])) continue;
        sm80::multiply<kSlabRows>(dq, sm80::columns_of(dscores()[slab], 0, first),
                                  sm80::columns_of(keys()[slab], 0, column));
      }
      dq[0].scale_rows({call_.problem.scale, call_.problem.scale});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto [token, member] =
            call_.rows.at(row + first + cuda::fragment_row(cuda::lane_index(), half));
        char* vector =
            call_.dq.at(sequence_.batch, token, head_of(member) * call_.key_splits + key_split_);
        const int end = token < sequence_.q_len ? dim : 0;
        if (first_tile) {
          call_.dq.store<T>(dq[0], half, vector, column, end);
        } else {
          add_row(dq[0], half, reinterpret_cast<float*>(vector) + column, end - column);
        }
      }
    }
  }

  static FULMEN_DEVICE void add_row(const Accumulator<kDqColumns>& tile, int half, float* row,
                                    int columns) {
#pragma unroll
    for (int i = 2 * half; i < tile.kSize; i += 4) {
      if (2 * (i - 2 * half) >= columns) break;
      float* pair = row + cuda::fragment_column(cuda::lane_index(), i);
#if __CUDA_ARCH__ >= 900
      atomicAdd(reinterpret_cast<float2*>(pair), float2{tile[i], tile[i + 1]});
#else
      atomicAdd(pair, tile[i]);
      atomicAdd(pair + 1, tile[i + 1]);
#endif
    }
  }

  FULMEN_DEVICE void store_gradients() {
#pragma unroll
    for (int i = 0; i < (kPaired ? 1 : 2); ++i) {
      const bool is_dk = kPaired ? sums_dk() : i == 0;
      const float factor = is_dk ? call_.problem.scale : call_.mod_params.dropout.factor;
      const Vectors& target = is_dk ? call_.dk : call_.dv;
      const int dim = is_dk ? call_.problem.head_dim : call_.mod_params.value_dim;
      if (kScoreMod || is_dk) gradients_[i][0].scale_rows({factor, factor});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key =
            key_ + own_slab() * kSlabRows + cuda::fragment_row(cuda::lane_index(), half);
        char* vector = target.at(sequence_.batch, key, kv_head_ * call_.row_splits + row_split_);
        target.store<T>(gradients_[i][0], half, vector, 0, key < sequence_.k_len ? dim : 0);
      }
    }
  }

  const BackwardArguments& call_;
  const BackwardPlan& plan_;
  int warp_;
  int kv_head_, row_split_, key_split_;
  Sequence sequence_;
  int key_;           ///< The tile's first.
  float lse_, dlse_;  ///< Of the lane's row in the step that was loaded last.

  Accumulator<kHeadDim> gradients_[kPaired ? 1 : 2][1];  ///< dk and dv, or one of them.
};

template <typename T, int kHeadDim, bool kScoreMod>
__global__ void __maxnreg__(backward_registers(kHeadDim, kScoreMod))
    small_backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    cuda::pdl_trigger();
    cuda::pdl_wait();
    BackwardBlock<T, kHeadDim, kScoreMod>(arguments).run();
  }
}

template <typename T, int kHeadDim>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const BackwardPlan& plan, const cuda::Launch& launch) {
  constexpr const char* kWhat = "attention_backward";
  const AttentionProblem& problem = params.problem;
  const cuda::GradientParts parts(params, mod_params.value_dim, plan.dq_parts(), plan.dkv_parts());
  const BackwardArguments arguments{{params, mod_params},
                                    plan,
                                    Divisor(problem.kv_heads),
                                    Divisor(plan.row_splits),
                                    Divisor(plan.key_splits),
                                    Vectors(params.out),
                                    Vectors(params.dout),
                                    params.lse,
                                    params.dlse,
                                    Vectors(parts.dq(params.workspace)),
                                    Vectors(parts.dk(params.workspace)),
                                    Vectors(parts.dv(params.workspace))};
  const cuda::Grid grid{problem.batch * problem.kv_heads * plan.row_splits * plan.key_splits,
                        32 * plan.slabs * warps_per_slab(kHeadDim), plan.shared_bytes(kHeadDim)};
  if (mod_params.reshapes_probs()) {
    cuda::launch_kernel<small_backward_kernel<T, kHeadDim, true>>(arguments, grid, launch, kWhat);
  } else {
    cuda::launch_kernel<small_backward_kernel<T, kHeadDim, false>>(arguments, grid, launch, kWhat);
  }
  parts.add(params.workspace, launch);
}

}  // namespace fulmen::kernels::small
