// dq, dk, dg and dbeta of one chunk, from what the scans have kept. With D the gradient of S', and
//
//   E[i, j] =  exp(G_i - G_j) dout_i.r_j  for j <= i
//   F[i, j] = -exp(G_i - G_j) dv_i.r_j    for j < i,        X = E * Q K^T + F * K K^T by elements:
//
//   dQ    = exp(G) dOut S^T + E beta K
//   dK    = -exp(G) dV S^T + F beta K + W R D^T + beta (E^T Q + F^T K)
//   dbeta = X's column sums + exp(G_end - G) k.(D r)
//
// g_t scales whatever passes from before token t to it or beyond: the pairs j < t <= i of X beta,
// what the tokens from t on read of S, what those before t write to S', and S itself. Leaving out
// X's diagonal, which would cancel, keeps dg accurate under strong decay.
//
// A block takes one key head, and adds up dQ and dK over its group in registers. A warp has a slab
// of 16 tokens and a side: half of the key dim, and one of E and F. The value dim arrives in
// slices.
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/linear_attention/chunked/tiles.cuh"
#include "kernels/cuda/linear_attention/tokens.cuh"

namespace fulmen::kernels::cuda::chunked {
namespace {

constexpr int kWarps = 2 * kSlabs;
constexpr int kThreads = 32 * kWarps;
constexpr int kSideDims = kKeyDim / 2;
constexpr int kSideGroups = kSideDims / 16;
constexpr int kSliceSteps = kSliceColumns / 16;

struct StateSlices {
  StateSlab state[kSliceSteps], dstate[kSliceSteps];
};

template <typename T>
struct Stage {
  sm80::SharedTile<T, kChunkRows, kSliceColumns> dout, dv, residuals;
  union {
    StateSlices slices;
    Triangle mixes[2];  ///< After a head's last slice: E beta and F beta, with the norms.
  };
  GradientTerms terms;
};

/// Sums for each token, in parts that different warps write.
struct TokenSums {
  float reads[2][kChunkRows];
  float writes[2][kChunkRows];
  float columns[2][kSlabs][kChunkRows];
  float diagonal[kChunkRows];
  float carried[kWarps];  ///< <S, D>
};

template <typename T>
struct Shared {
  KeyTile<T> q, k;
  Stage<T> stages[2];
  TokenSums sums;
  float along[2][2][kChunkRows];  ///< [q or k, side]
};

using SideSums = Accumulator<kSideDims>;

/// One head's products over the value dim.
struct HeadSums {
  SideSums dout_state, dv_state, residual_dstate;
  Accumulator<kChunkRows> mix;
  float carried;
};

template <typename T>
class Gradients {
 public:
  FULMEN_DEVICE Gradients(const Arguments<DeltaBackwardParams>& arguments, const ChunkJob& job)
      : arguments_(arguments), problem_(arguments.problem), job_(job) {}

  FULMEN_DEVICE void run() {
    const int slices = problem_.value_dim / kSliceColumns;
    copy_rows<kThreads>(shared().q, problem_.inputs.q, job_.chunk, job_.key_head, problem_.key_dim);
    copy_rows<kThreads>(shared().k, problem_.inputs.k, job_.chunk, job_.key_head, problem_.key_dim);
    fetch(shared().stages[0], 0, 0);
    int current = 1;
#pragma unroll 1
    for (int member = 0; member < problem_.group(); ++member) {
      HeadSums sums{};
#pragma unroll 1
      for (int slice = 0; slice < slices; ++slice) {
        current ^= 1;
        wait_for_all_chunks();
        __syncthreads();
        const bool last = slice + 1 == slices;
        if (!last || member + 1 < problem_.group()) {
          fetch(shared().stages[current ^ 1], last ? member + 1 : member, last ? 0 : slice + 1);
        }
        add_slice(shared().stages[current], sums);
      }
      Stage<T>& stage = shared().stages[current];
      float reads[2];
      add_state_terms(stage.terms, sums, reads);
      __syncthreads();
      make_mix(stage, sums.mix, reads);
      __syncthreads();
      add_mixes(stage.mixes);
      if (warp_ == kWarps - 1) store_gate_gradients(stage.terms, job_.first_head + member);
    }

    const GradientTerms& terms = shared().stages[current].terms;
    store_along(dq_, shared().q, shared().along[0][side_]);
    store_along(dk_, shared().k, shared().along[1][side_]);
    __syncthreads();
    store_gradient(dq_, shared().q, shared().along[0], terms.q_factors, arguments_.gradients.q);
    store_gradient(dk_, shared().k, shared().along[1], terms.k_factors, arguments_.gradients.k);
  }

 private:
  static FULMEN_DEVICE Shared<T>& shared() { return dynamic_shared<Shared<T>>(); }

  [[nodiscard]] FULMEN_DEVICE int row(int half) const {
    return 16 * slab_ + fragment_row(lane_index(), half);
  }

  FULMEN_DEVICE void fetch(Stage<T>& stage, int member, int slice) const {
    const Work& work = arguments_.work;
    const auto copy = [&](auto& tile, const HeadTensor& tensor) {
      copy_rows<kThreads>(tile, tensor, job_.chunk, job_.first_head + member, problem_.value_dim,
                          slice * kSliceColumns);
    };
    const std::int64_t record = job_.first_record + member;
    const std::int64_t slab = record * (problem_.value_dim / 16) + slice * kSliceSteps;
    copy_object<kThreads>(stage.slices.state, work.states + slab);
    copy_object<kThreads>(stage.slices.dstate, work.dstates + slab);
    copy(stage.dout, arguments_.dout);
    copy(stage.dv, arguments_.gradients.v);
    copy(stage.residuals, work.residuals);
    copy_object<kThreads>(stage.terms, work.gradient_terms + record);
  }

  FULMEN_DEVICE void add_slice(const Stage<T>& stage, HeadSums& sums) const {
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step) {
      const Fragment dout = rows_of(stage.dout, 16 * slab_).left(0, step);
      const Fragment dv = rows_of(stage.dv, 16 * slab_).left(0, step);
      const Fragment residual = rows_of(stage.residuals, 16 * slab_).left(0, step);
#pragma unroll
      for (int i = 0; i < kSideGroups; ++i) {
        const Fragment state = as_right(stage.slices.state[step].blocks[kSideGroups * side_ + i]);
        const Fragment dstate = as_right(stage.slices.dstate[step].blocks[kSideGroups * side_ + i]);
        mma<T>(&sums.dout_state[8 * i], dout, state);
        mma<T>(&sums.dv_state[8 * i], dv, state);
        mma<T>(&sums.residual_dstate[8 * i], residual, dstate);
      }
      const Fragment own = rows_of(side_ == 0 ? stage.dout : stage.dv, 16 * slab_).left(0, step);
      add_earlier_rows(sums.mix, own, stage.residuals, step);

      const auto* states = reinterpret_cast<const uint4*>(&stage.slices.state[step]);
      const auto* dstates = reinterpret_cast<const uint4*>(&stage.slices.dstate[step]);
      static_assert(sizeof(StateSlab) == kThreads * sizeof(uint4));
      const uint4 a = states[threadIdx.x];
      const uint4 b = dstates[threadIdx.x];
      sums.carried += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
    }
  }

  static FULMEN_DEVICE float dot(std::uint32_t first, std::uint32_t second) {
    const float2 a = unpack_pair<T>(first);
    const float2 b = unpack_pair<T>(second);
    return a.x * b.x + a.y * b.y;
  }

  /// One step of sums += left tile^T, for the tile's slabs up to the warp's own.
  template <typename Tile>
  FULMEN_DEVICE void add_earlier_rows(Accumulator<kChunkRows>& sums, const Fragment& left,
                                      const Tile& tile, int step) const {
#pragma unroll
    for (int j = 0; j < kSlabs; ++j) {
      if (j <= slab_) mma<T>(&sums[8 * j], left, rows_of(tile).right(j, step));
    }
  }

  /// Calls `visit(i, value)` with the tile's element for each register of a SideSums.
  template <typename Visit>
  FULMEN_DEVICE void for_each_element(const KeyTile<T>& tile, Visit visit) const {
#pragma unroll
    for (int step = 0; step < kSideGroups; ++step) {
      const Fragment fragment = rows_of(tile, 16 * slab_, kSideDims * side_).left(0, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(fragment.words[i]);
        visit(8 * step + 2 * i, pair.x), visit(8 * step + 2 * i + 1, pair.y);
      }
    }
  }

  /// The terms in S and D. `reads` gets the lane's part of what its rows read of S, for dg.
  FULMEN_DEVICE void add_state_terms(const GradientTerms& terms, const HeadSums& sums,
                                     float (&reads)[2]) {
    float query_reads[2], key_reads[2], left[2], writes[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float log2_decay = terms.log2_decays[row(half)];
      const float k_factor = terms.k_factors[row(half)];
      query_reads[half] = fast_exp2(log2_decay) * terms.q_factors[row(half)] * problem_.scale;
      key_reads[half] = -fast_exp2(log2_decay) * k_factor;
      left[half] = fast_exp2(terms.log2_decays[kChunkRows - 1] - log2_decay) * k_factor;
      writes[half] = left[half] * terms.betas[row(half)];
      reads[half] = 0;
    }
    for_each_element(shared().q, [&](int i, float q) {
      const float term = query_reads[fragment_half(i)] * sums.dout_state[i];
      reads[fragment_half(i)] += q * term;
      dq_[i] += term;
    });
    float written[2] = {};
    for_each_element(shared().k, [&](int i, float k) {
      const float term = key_reads[fragment_half(i)] * sums.dv_state[i];
      reads[fragment_half(i)] += k * term;
      written[fragment_half(i)] += k * sums.residual_dstate[i];
      dk_[i] += term + writes[fragment_half(i)] * sums.residual_dstate[i];
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row_sum(left[half] * written[half], half, shared().sums.writes[side_]);
    }
    const float carried = warp_fold(sums.carried, plus<float>);
    if (lane_index() == 0) shared().sums.carried[warp_] = carried;
  }

  FULMEN_DEVICE void store_row_sum(float part, int half, float* to) const {
    const float sum = quad_sum(part);
    if (lane_index() % 4 == 0) to[row(half)] = sum;
  }

  /// Writes the warp's rows of E beta or F beta, and its sums of X.
  FULMEN_DEVICE void make_mix(Stage<T>& stage, const Accumulator<kChunkRows>& mix,
                              float (&reads)[2]) const {
    const GradientTerms& terms = stage.terms;
    TokenSums& sums = shared().sums;
    const KeyTile<T>& readers = side_ == 0 ? shared().q : shared().k;
    Accumulator<kChunkRows> products{};
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      add_earlier_rows(products, rows_of(readers, 16 * slab_).left(0, step), shared().k, step);
    }
    float own_decays[2], own_factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_decays[half] = terms.log2_decays[row(half)];
      own_factors[half] =
          side_ == 0 ? problem_.scale * terms.q_factors[row(half)] : -terms.k_factors[row(half)];
    }
#pragma unroll
    for (int j = 0; j < kSlabs; ++j) {
      if (j > slab_) continue;
      float block[8], columns[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = 8 * j + i;
        const int half = fragment_half(i);
        const int distance = row(half) - fragment_column(lane_index(), at);
        const float value = mix[at] * own_factors[half] * of_column(terms.k_factors, at) *
                            fast_exp2(own_decays[half] - of_column(terms.log2_decays, at));
        const float beta = of_column(terms.betas, at);
        block[i] = distance >= side_ ? value * beta : 0;  // Only E has a diagonal.
        const float x = distance > 0 ? value * products[at] : 0;
        reads[half] += x * beta;
        columns[fragment_slot(i)] += x;
        if (distance == 0 && side_ == 0) sums.diagonal[row(half)] = value * products[at];
      }
      store(stage.mixes[side_].at(slab_, j), rounded<T>(block));
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) {
          columns[slot] += __shfl_xor_sync(kWholeWarp, columns[slot], distance);
        }
        const int column = 16 * j + slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
        if (lane_index() < 4) sums.columns[side_][slab_][column] = columns[slot];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row_sum(reads[half], half, sums.reads[side_]);
  }

  FULMEN_DEVICE void add_mixes(Triangle (&mixes)[2]) {
    const auto add = [&](SideSums& sums, const Fragment& left, const KeyTile<T>& tile, int slab) {
#pragma unroll
      for (int i = 0; i < kSideGroups; ++i) {
        mma<T>(&sums[8 * i], left, columns_of(tile, 16 * slab, kSideDims * side_).right(i, 0));
      }
    };
#pragma unroll 1
    for (int j = 0; j <= slab_; ++j) {
      add(dq_, as_left(mixes[0].at(slab_, j)), shared().k, j);
      add(dk_, as_left(mixes[1].at(slab_, j)), shared().k, j);
    }
#pragma unroll 1
    for (int i = slab_; i < kSlabs; ++i) {
      add(dk_, flipped(as_right(mixes[0].at(i, slab_))), shared().q, i);
      add(dk_, flipped(as_right(mixes[1].at(i, slab_))), shared().k, i);
    }
  }

  /// For one warp, two tokens to a lane.
  FULMEN_DEVICE void store_gate_gradients(const GradientTerms& terms, int head) const {
    const TokenSums& sums = shared().sums;
    const int lane = lane_index();
    float reads[2], writes[2], dbeta[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      float column = 0;
      for (int slab = token / 16; slab < kSlabs; ++slab) {
        column += sums.columns[0][slab][token] + sums.columns[1][slab][token];
      }
      const float written = sums.writes[0][token] + sums.writes[1][token];
      dbeta[i] = column + sums.diagonal[token] + written;
      reads[i] = sums.reads[0][token] + sums.reads[1][token] - terms.betas[token] * column;
      writes[i] = terms.betas[token] * written;
    }
    const float carried = warp_fold(lane < kWarps ? sums.carried[lane] : 0, plus<float>) *
                          fast_exp2(terms.log2_decays[kChunkRows - 1]);
    const auto mirrored = [&](float x) { return __shfl_sync(kWholeWarp, x, 31 - lane); };
    const float later = mirrored(warp_scan(mirrored(reads[0] + reads[1]), plus<float>));
    const float earlier =
        __shfl_up_sync(kWholeWarp, warp_scan(writes[0] + writes[1], plus<float>), 1);
    float dg = carried + later + (lane > 0 ? earlier : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Token token{job_.chunk.batch, job_.chunk.rows.begin + 2 * lane + i, head};
      if (token.row >= job_.chunk.rows.end) break;
      token.store(arguments_.gradients.g, 0, dg);
      token.store(arguments_.gradients.beta, 0, dbeta[i]);
      dg += writes[i] - reads[i];
    }
  }

  /// The side's part of each gradient's product with its vector.
  FULMEN_DEVICE void store_along(const SideSums& gradient, const KeyTile<T>& tile,
                                 float* to) const {
    float along[2] = {};
    for_each_element(tile, [&](int i, float x) { along[fragment_half(i)] += x * gradient[i]; });
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row_sum(along[half], half, to);
  }

  /// Normalisation removes the part along the vector. It leaves through the warp's part of `tile`.
  FULMEN_DEVICE void store_gradient(SideSums& gradient, KeyTile<T>& tile,
                                    const float (&along)[2][kChunkRows], const float* factors,
                                    const HeadTensor& to) const {
    if (problem_.normalize_qk) {
      float shares[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = row(half);
        shares[half] = (along[0][token] + along[1][token]) * factors[token] * factors[token];
      }
      for_each_element(tile, [&](int i, float x) { gradient[i] -= shares[fragment_half(i)] * x; });
    }
    Operand<T, kSideDims> narrow;
    narrow.round_from(gradient);
    __syncwarp();
    tile.write(16 * slab_, kSideDims * side_, narrow);
    __syncwarp();
    const int dim = kSideDims * side_ + lane_index() % 8 * 8;
#pragma unroll
    for (int down = 0; down < 16; down += 4) {
      const int token = 16 * slab_ + down + lane_index() / 8;
      if (token >= job_.chunk.rows.size() || dim >= problem_.key_dim) continue;
      T* target = to.at<T>(job_.chunk.batch, job_.chunk.rows.begin + token, job_.key_head) + dim;
      *reinterpret_cast<uint4*>(target) = *static_cast<const uint4*>(tile.chunk(token, dim / 8));
    }
  }

  const Arguments<DeltaBackwardParams>& arguments_;
  const DeltaProblem& problem_;
  const ChunkJob& job_;
  int warp_ = uniform(static_cast<int>(threadIdx.x) / 32);
  int side_ = warp_ / kSlabs;
  /// Later slabs have more work, so each shares its quarter of a multiprocessor with an early one.
  int slab_ = side_ == 0 ? warp_ : kWarps - 1 - warp_;
  SideSums dq_{}, dk_{};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    gradients_kernel(const __grid_constant__ Arguments<DeltaBackwardParams> arguments) {
  if (kCompiled) {
    pdl_wait();
    const ChunkJob job(arguments.problem, arguments.work);
    if (!job.chunk.rows.empty()) Gradients<T>(arguments, job).run();
  }
}

template <typename T>
void launch_gradients(const Arguments<DeltaBackwardParams>& arguments, const Launch& launch) {
  static_assert(sizeof(Shared<T>) <= kSharedBytes);
  const int blocks = chunk_count(arguments.problem.sequences) * arguments.problem.key_heads;
  launch_kernel<gradients_kernel<T>>(arguments, {blocks, kThreads, sizeof(Shared<T>)}, launch,
                                     "launching the delta rule's gradients");
}

}  // namespace

void gradients(const Arguments<DeltaBackwardParams>& arguments, const Launch& launch) {
  const bool half = arguments.problem.inputs.q.dtype == DType::kFloat16;
  (half ? launch_gradients<__half> : launch_gradients<__nv_bfloat16>)(arguments, launch);
}

}  // namespace fulmen::kernels::cuda::chunked
