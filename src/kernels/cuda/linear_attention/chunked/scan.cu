// Carries a state through the chunks of a sequence.
//
// The columns of a state never meet, so a warp keeps 16 of them in its accumulators and needs
// nothing from the other warps. Everything is transposed, with those columns as the rows: then each
// product's result is the next one's left factor, and stays in its registers. The right factors are
// the same for all warps, and arrive in shared memory one chunk ahead. Where there are too
// few blocks for a multiprocessor to have two, a second set of warps takes over those copies, and
// the output too, which the next chunk doesn't wait for.
//
// Backwards, with D the gradient of S', the products are those of the forward pass transposed:
//
//   dV = (I + N)^-T (P^T dOut + W K D)        dS = exp(G_end) D + Q^T exp(G) dOut - K^T exp(G) dV
#include <bit>

#include "kernels/cuda/linear_attention/chunked/tiles.cuh"

namespace fulmen::kernels::cuda::chunked {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

enum class Pass {
  kForward,
  kRelay,   ///< The same, where a warp hands its state and residuals to another for the output.
  kReplay,  ///< Forwards, for the states and the residuals in the place of the output.
  kReverse,
};

template <typename T>
struct Stage {
  KeyTile<T> q, k;
  ScanTerms terms;
};

template <typename T>
struct Shared {
  Stage<T> stages[2];
};

/// Left factors, each lane's own.
struct Handover {
  uint4 state[kKeyDim / 16][32];
  uint4 residuals[kSlabs][32];
};

template <typename T>
struct RelayShared : Shared<T> {
  Handover warps[kWarps];
};

/// What a pass reads and writes.
struct Ends {
  const HeadTensor& in;
  const HeadTensor& out;
  const StatePool& first_state;
  const StatePool& last_state;
  StateSlab* kept_states;
};

using Sums = Accumulator<kChunkRows>;

FULMEN_DEVICE std::uint32_t transpose_8x8(std::uint32_t pair) {
#if __CUDA_ARCH__ >= 800
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
#endif
  return pair;
}

FULMEN_DEVICE void scale_columns(Sums& sums, const float* factors) {
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) sums[i] *= of_column(factors, i);
}

template <typename T>
class Scan {
 public:
  FULMEN_DEVICE Scan(const DeltaProblem& problem, const Work& work, int job, bool relays = false)
      : problem_(problem), work_(work) {
    const int warps = work.scan_warps;
    const int parts = ceil_div(problem.value_dim, 16 * warps);
    const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
    is_partner_ = relays && warp >= 2 * kWarps - warps;
    place_ = is_partner_ ? 2 * kWarps - 1 - warp : warp;
    column_ = place_ < warps ? 16 * (job % parts * warps + place_) : problem.value_dim;
    copies_ = warp >= kWarps || blockDim.x == kThreads;
    head_ = job / parts % problem.heads;
    sequence_ = job / parts / problem.heads;
  }

  template <Pass kPass>
  FULMEN_DEVICE void run(const Ends& ends) {
    const Span span = problem_.sequences.at(sequence_);
    if (span.rows.size() < work_.shortest) return;
    const bool has_columns = column_ < problem_.value_dim && !is_partner_;
    const int chunks = ceil_div(span.rows.size(), kChunkRows);
    const int key_head = head_ / problem_.group();
    const std::int64_t first = first_chunk(problem_.sequences, sequence_);
    const auto index_at = [&](int turn) {
      return kPass == Pass::kReverse ? chunks - 1 - turn : turn;
    };
    const auto record_at = [&](int turn) {
      return (first + index_at(turn)) * problem_.heads + head_;
    };
    Stage<T>* stages = dynamic_shared<Shared<T>>().stages;
    uint2 ahead[kChunkRows / 8];
    const auto fetch = [&](int turn) {
      const Span chunk = chunk_of(span, index_at(turn));
      Stage<T>& stage = stages[turn % 2];
      if (has_columns) load_tokens(ends.in, chunk, ahead);
      if (!copies_) return;
      copy_rows<kThreads>(stage.k, problem_.inputs.k, chunk, key_head, problem_.key_dim);
      if constexpr (kPass != Pass::kReplay) {
        copy_rows<kThreads>(stage.q, problem_.inputs.q, chunk, key_head, problem_.key_dim);
      }
      copy_object<kThreads>(stage.terms, work_.scan_terms + record_at(turn));
    };

    if (chunks > 0) fetch(0);
    state_.clear();
    if (has_columns)
      for_each_stored(ends.first_state, [](float& own, float& stored) { own = stored; });
#pragma unroll 1
    for (int turn = 0; turn < chunks; ++turn) {
      Tokens tokens;
#pragma unroll
      for (int i = 0; i < kChunkRows / 8 && has_columns; ++i) {
        tokens.pairs[2 * i] = transpose_8x8(ahead[i].x);
        tokens.pairs[2 * i + 1] = transpose_8x8(ahead[i].y);
      }
      if (kPass == Pass::kRelay && has_columns) hand_over(handover().state, state_.values);
      wait_for_all_chunks();
      __syncthreads();
      if (turn + 1 < chunks) fetch(turn + 1);
      const Span chunk = chunk_of(span, index_at(turn));
      if (kPass == Pass::kRelay && is_partner_ && column_ < problem_.value_dim)
        write_output(stages[turn % 2], ends.out, chunk);
      if (!has_columns) continue;

      if constexpr (kPass == Pass::kReplay || kPass == Pass::kReverse) {
        keep_state(ends.kept_states[record_at(turn) * (problem_.value_dim / 16) + column_ / 16]);
      }
      if constexpr (kPass == Pass::kReverse) {
        step_back(stages[turn % 2], tokens, ends.out, chunk);
      } else {
        step<kPass>(stages[turn % 2], tokens, ends.out, chunk);
      }
    }
    if (has_columns)
      for_each_stored(ends.last_state, [](float& own, float& stored) { stored = own; });
  }

 private:
  /// The warp's columns by a chunk's tokens.
  using Tokens = Operand<T, kChunkRows>;

  /// Which of the warp's columns is a row of its accumulators. In this order, two transposes give a
  /// lane four neighbouring columns of one token.
  static FULMEN_DEVICE int column_of(int half) {
    return lane_index() / 8 * 4 + lane_index() / 4 % 2 + 2 * half;
  }

  /// Calls `visit(i, run)` for the lane's four columns of every eighth token of the chunk.
  template <typename Visit>
  FULMEN_DEVICE void for_each_run(const HeadTensor& tensor, const Span& chunk, Visit visit) const {
    const int row = chunk.rows.begin + lane_index() / 4;
    T* run = tensor.at<T>(chunk.batch, row, head_) + column_ + lane_index() % 4 * 4;
#pragma unroll
    for (int i = 0; i < kChunkRows / 8; ++i, run += 8 * tensor.row_stride) {
      visit(i, reinterpret_cast<uint2*>(run), row + 8 * i < chunk.rows.end);
    }
  }

  FULMEN_DEVICE void load_tokens(const HeadTensor& tensor, const Span& chunk, uint2* runs) const {
    for_each_run(tensor, chunk, [&](int i, const uint2* run, bool present) {
      runs[i] = present ? *run : uint2{};
    });
  }

  FULMEN_DEVICE void store_tokens(const Tokens& tokens, const HeadTensor& tensor,
                                  const Span& chunk) const {
    for_each_run(tensor, chunk, [&](int i, uint2* run, bool present) {
      const uint2 four{transpose_8x8(tokens.pairs[2 * i]), transpose_8x8(tokens.pairs[2 * i + 1])};
      if (present) *run = four;
    });
  }

  template <typename Visit>
  FULMEN_DEVICE void for_each_stored(const StatePool& pool, Visit visit) {
    const int slot = pool.slot_of(sequence_);
    if (slot < 0) return;
    const HeadTensor& tensor = pool.tensor;
    float* rows = tensor.at<float>(slot, head_, fragment_column(lane_index(), 0)) +
                  (column_ + column_of(0)) * tensor.dim_stride;
#pragma unroll
    for (int d = 0; d < kKeyDim; d += 8, rows += 8 * tensor.head_stride) {
#pragma unroll
      for (int i = 0; i < 4 && d < problem_.key_dim; ++i) {
        visit(state_[d / 2 + i], rows[i % 2 * tensor.head_stride + i / 2 * 2 * tensor.dim_stride]);
      }
    }
  }

  /// With its columns in their true order.
  FULMEN_DEVICE void keep_state(StateSlab& slab) const {
#pragma unroll
    for (int i = 0; i < kKeyDim / 4; ++i) {
      slab.blocks[i / 4].words[i / 2 % 2 * 64 + column_of(i % 2) * 4 + lane_index() % 4] =
          pack_pair<T>(state_[2 * i], state_[2 * i + 1]);
    }
  }

  /// (keys S)^T, with a factor for each token.
  template <bool kHandedOver = false>
  FULMEN_DEVICE Sums read(const KeyTile<T>& keys, const float* factors) const {
    Sums sums{};
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      const Fragment left = kHandedOver
                                ? std::bit_cast<Fragment>(handover().state[step][lane_index()])
                                : rounded<T>(&state_.values[8 * step]);
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) mma<T>(&sums[8 * i], left, rows_of(keys).right(i, step));
    }
    scale_columns(sums, factors);
    return sums;
  }

  /// S += keys^T values, with a factor for each token.
  FULMEN_DEVICE void write(const KeyTile<T>& keys, const float* factors, Sums values) {
    scale_columns(values, factors);
#pragma unroll
    for (int step = 0; step < kSlabs; ++step) {
      const Fragment left = rounded<T>(&values[8 * step]);
#pragma unroll
      for (int i = 0; i < kKeyDim / 16; ++i) {
        mma<T>(&state_[8 * i], left, columns_of(keys).right(i, step));
      }
    }
  }

  FULMEN_DEVICE void decay(float factor) { state_.scale_rows({factor, factor}); }

  /// sums += (M tokens)^T, or with kTransposed (M^T tokens)^T.
  template <bool kTransposed>
  static FULMEN_DEVICE void mix(Sums& sums, Triangle& matrix, const Tokens& tokens) {
#pragma unroll
    for (int from = 0; from < kSlabs; ++from) {
#pragma unroll
      for (int to = 0; to < kSlabs; ++to) {
        if (kTransposed ? to > from : to < from) continue;
        mma<T>(&sums[8 * to], fragment_of(tokens, from),
               kTransposed ? as_right(matrix.at(from, to)) : flipped(as_left(matrix.at(to, from))));
      }
    }
  }

  static FULMEN_DEVICE Tokens narrowed(const Sums& sums) {
    Tokens tokens;
    tokens.round_from(sums);
    return tokens;
  }

  static FULMEN_DEVICE Sums widened(const Tokens& tokens) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < Tokens::kSize; ++i) {
      const float2 pair = unpack_pair<T>(tokens.pairs[i]);
      sums[2 * i] = pair.x, sums[2 * i + 1] = pair.y;
    }
    return sums;
  }

  template <Pass kPass>
  FULMEN_DEVICE void step(Stage<T>& stage, const Tokens& v, const HeadTensor& to,
                          const Span& chunk) {
    ScanTerms& terms = stage.terms;
    Sums unsolved = read(stage.k, terms.key_reads);
    Sums out;
    if constexpr (kPass == Pass::kForward) out = read(stage.q, terms.query_reads);
    const Sums values = widened(v);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) unsolved[i] += values[i];
    Sums residuals{};
    mix<false>(residuals, terms.inverse, narrowed(unsolved));
    if constexpr (kPass == Pass::kRelay) {
      hand_over(handover().residuals, residuals.values);
      meet_partner();
    }
    decay(terms.decay);
    if constexpr (kPass == Pass::kForward) mix<false>(out, terms.scores, narrowed(residuals));
    write(stage.k, terms.writes, residuals);
    if constexpr (kPass != Pass::kRelay)
      store_tokens(narrowed(kPass == Pass::kForward ? out : residuals), to, chunk);
  }

  FULMEN_DEVICE Handover& handover() const {
    return dynamic_shared<RelayShared<T>>().warps[place_];
  }

  template <int kSteps>
  static FULMEN_DEVICE void hand_over(uint4 (&to)[kSteps][32], const float* values) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      to[step][lane_index()] = std::bit_cast<uint4>(rounded<T>(values + 8 * step));
  }

  /// When the residuals are written, and the state has been read.
  FULMEN_DEVICE void meet_partner() const {
    asm volatile("bar.sync %0, 64;" ::"r"(1 + place_) : "memory");
  }

  FULMEN_DEVICE void write_output(Stage<T>& stage, const HeadTensor& to, const Span& chunk) const {
    Sums out = read<true>(stage.q, stage.terms.query_reads);
    meet_partner();
    Tokens residuals;
#pragma unroll
    for (int step = 0; step < kSlabs; ++step) {
      const uint4 words = handover().residuals[step][lane_index()];
      memcpy(&residuals.pairs[4 * step], &words, sizeof words);
    }
    mix<false>(out, stage.terms.scores, residuals);
    store_tokens(narrowed(out), to, chunk);
  }

  FULMEN_DEVICE void step_back(Stage<T>& stage, const Tokens& dout, const HeadTensor& to,
                               const Span& chunk) {
    ScanTerms& terms = stage.terms;
    Sums dresiduals = read(stage.k, terms.writes);
    decay(terms.decay);
    mix<true>(dresiduals, terms.scores, dout);
    write(stage.q, terms.query_reads, widened(dout));
    Sums dv{};
    mix<true>(dv, terms.inverse, narrowed(dresiduals));
    store_tokens(narrowed(dv), to, chunk);
    write(stage.k, terms.key_reads, dv);
  }

  const DeltaProblem& problem_;
  const Work& work_;
  int sequence_, head_, column_;
  int place_;  ///< Among the warps that have columns, or among their partners.
  bool copies_, is_partner_;
  Accumulator<kKeyDim> state_;
};

template <typename T, Pass kPass>
__global__ void __launch_bounds__(2 * kThreads, 1)
    scan_kernel(const __grid_constant__ Arguments<DeltaForwardParams> arguments) {
  if (kCompiled) {
    const DeltaProblem& problem = arguments.problem;
    Scan<T> scan(problem, arguments.work, static_cast<int>(blockIdx.x), kPass == Pass::kRelay);
    pdl_wait();
    scan.template run<kPass>(
        {problem.inputs.v, arguments.out, problem.initial, arguments.final, nullptr});
  }
}

/// Neither way needs the other, and one long sequence leaves multiprocessors for both.
template <typename T>
__global__ void __launch_bounds__(2 * kThreads, 1)
    scan_both_ways_kernel(const __grid_constant__ Arguments<DeltaBackwardParams> arguments) {
  if (kCompiled) {
    const DeltaProblem& problem = arguments.problem;
    const Work& work = arguments.work;
    Scan<T> scan(problem, work, static_cast<int>(blockIdx.x % (gridDim.x / 2)));
    pdl_wait();
    if (blockIdx.x < gridDim.x / 2) {
      scan.template run<Pass::kReverse>({arguments.dout, arguments.gradients.v, arguments.dfinal,
                                         arguments.dinitial, work.dstates});
    } else {
      scan.template run<Pass::kReplay>(
          {problem.inputs.v, work.residuals, problem.initial, StatePool{}, work.states});
    }
  }
}

/// Also sets the work's `scan_warps`.
Grid plan_scan(const DeltaProblem& problem, Work& work, int ways, const Launch& launch) {
  static_assert(sizeof(Shared<__half>) <= kSharedBytes);
  const auto blocks_with = [&](int warps) {
    return ways * problem.sequences.count * problem.heads * ceil_div(problem.value_dim, 16 * warps);
  };
  // Each warp reads all of a stage, and shared memory's speed bounds a block. So the warps spread
  // over idle multiprocessors, down to two, below which L2 would bound the copies.
  int warps = kWarps;
  while (warps > 2 && blocks_with(warps - 1) <= launch.multiprocessors) --warps;
  work.scan_warps = warps;
  const bool alone = blocks_with(warps) <= launch.multiprocessors ||
                     launch.shared_bytes < 2 * static_cast<int>(sizeof(Shared<__half>));
  return {blocks_with(warps), alone ? 2 * kThreads : kThreads, sizeof(Shared<__half>)};
}

template <auto kHalf, auto kBFloat16, typename Params>
void launch_scan(const Arguments<Params>& arguments, Grid grid, const Launch& launch) {
  const char* what = "launching the delta rule's scan";
  if (arguments.problem.inputs.q.dtype == DType::kFloat16) {
    launch_kernel<kHalf>(arguments, grid, launch, what);
  } else {
    launch_kernel<kBFloat16>(arguments, grid, launch, what);
  }
}

template <Pass kPass>
constexpr auto launch_forward =
    launch_scan<scan_kernel<__half, kPass>, scan_kernel<__nv_bfloat16, kPass>, DeltaForwardParams>;

}  // namespace

void scan(const Arguments<DeltaForwardParams>& given, const Launch& launch) {
  constexpr int kRelayBytes = sizeof(RelayShared<__half>);
  Arguments<DeltaForwardParams> arguments = given;
  const Grid grid = plan_scan(arguments.problem, arguments.work, 1, launch);
  if (grid.threads == kThreads || launch.shared_bytes < kRelayBytes)
    return launch_forward<Pass::kForward>(arguments, grid, launch);
  launch_forward<Pass::kRelay>(arguments, {grid.blocks, grid.threads, kRelayBytes}, launch);
}

void scan_both_ways(const Arguments<DeltaBackwardParams>& given, const Launch& launch) {
  Arguments<DeltaBackwardParams> arguments = given;
  const Grid grid = plan_scan(arguments.problem, arguments.work, 2, launch);
  launch_scan<scan_both_ways_kernel<__half>, scan_both_ways_kernel<__nv_bfloat16>>(arguments, grid,
                                                                                   launch);
}

}  // namespace fulmen::kernels::cuda::chunked
