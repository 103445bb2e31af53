// A block takes one key head of one chunk. It multiplies Q K^T and K K^T once, and from them makes
// the terms of each head in the group. A warp has one slab of 16 rows.
//
// T = (I + N)^-1 is found by blocks. Those on the diagonal come from forward substitution in fp32.
// The others follow from T (I + N) = I, leftwards along each row, so no warp waits for another:
//
//   T[i, j] = -(sum over j < m <= i of T[i, m] N[m, j]) T[j, j]
//
// Those products are in fp16 whatever the inputs are: N and T lie near 1, and want its precision.
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/linear_attention/chunked/tiles.cuh"
#include "kernels/cuda/linear_attention/tokens.cuh"

namespace fulmen::kernels::cuda::chunked {
namespace {

constexpr int kThreads = 32 * kSlabs;
/// A decay this strong leaves nothing in fp32. A stronger one would only cost G its precision.
constexpr float kLeastLog2Decay = -48;

template <typename T>
struct Shared {
  KeyTile<T> q, k;
  Triangle system;  ///< N below the diagonal, and T on it.
  alignas(16) float diagonal[kSlabs][16][20];
  alignas(16) float q_squares[kChunkRows], k_squares[kChunkRows];
  /// Of as many heads as there are warps. Strengths are beta with k's norm.
  alignas(16) float log2_decays[kSlabs][kChunkRows], strengths[kSlabs][kChunkRows];
};

/// One head's gates in a warp, two tokens to a lane. Past the chunk's end they change nothing.
struct Gates {
  DeltaGate tokens[2];

  FULMEN_DEVICE void load(const DeltaProblem& problem, const ChunkJob& job, int member) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Token token{job.chunk.batch, job.chunk.rows.begin + 2 * lane_index() + i,
                        job.first_head + member};
      const bool present = member < problem.group() && token.row < job.chunk.rows.end;
      tokens[i] = present ? token.gate(problem) : DeltaGate{};
    }
  }

  template <typename T>
  FULMEN_DEVICE void publish(const Arguments<DeltaProblem>& problem, std::int64_t record,
                             Shared<T>& shared) const {
    const auto in_base_2 = [](const DeltaGate& gate) {
      const float value = kLog2E * gate.log_decay;
      return value < kLeastLog2Decay ? kLeastLog2Decay : value;
    };
    const float second = in_base_2(tokens[1]);
    const float sum = warp_scan(in_base_2(tokens[0]) + second, plus<float>);
    const float end = __shfl_sync(kWholeWarp, sum, 31);
    ScanTerms& terms = problem.work.scan_terms[record];
    if (lane_index() == 0) terms.decay = fast_exp2(end);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const float log2_decay = i == 0 ? sum - second : sum;
      const float q_factor = problem.inverse_norm(shared.q_squares[token]);
      const float k_factor = problem.inverse_norm(shared.k_squares[token]);
      const float strength = tokens[i].beta * k_factor;
      shared.log2_decays[threadIdx.x / 32][token] = log2_decay;
      shared.strengths[threadIdx.x / 32][token] = strength;
      // The large factor of a vector of zeros could overflow fp16, and then meet those zeros.
      const float q_decay = shared.q_squares[token] == 0 ? 0 : fast_exp2(log2_decay);
      const bool no_key = shared.k_squares[token] == 0;
      terms.query_reads[token] = q_decay * q_factor * problem.scale;
      terms.key_reads[token] = no_key ? 0 : -fast_exp2(log2_decay) * k_factor;
      terms.writes[token] = no_key ? 0 : fast_exp2(end - log2_decay) * strength;
      if (problem.work.gradient_terms == nullptr) continue;
      GradientTerms& kept = problem.work.gradient_terms[record];
      kept.log2_decays[token] = log2_decay;
      kept.betas[token] = tokens[i].beta;
      kept.q_factors[token] = q_factor;
      kept.k_factors[token] = k_factor;
    }
  }
};

/// Writes the diagonal of a 16 x 16 accumulator.
FULMEN_DEVICE void store_diagonal(const float (&block)[8], float* to) {
  const int row = lane_index() / 4;
  if (lane_index() % 4 != row / 2) return;
  to[row] = row % 2 == 0 ? block[0] : block[1];
  to[row + 8] = row % 2 == 0 ? block[6] : block[7];
}

/// Replaces N, which is 0 from the diagonal on, with (I + N)^-1. A lane solves for one column.
FULMEN_DEVICE void invert(float (&matrix)[16][20]) {
  const int own = lane_index() % 16;
  float column[16];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    column[i] = i == own ? 1 : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) column[i] -= matrix[i][j] * column[j];
  }
  __syncwarp();
  if (lane_index() < 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i) matrix[i][own] = column[i];
  }
  __syncwarp();
}

FULMEN_DEVICE float& element(float (&matrix)[16][20], int i) {
  return matrix[fragment_row(lane_index(), fragment_half(i))][fragment_column(lane_index(), i)];
}

/// Writes the slab's row of T. `diagonal` is its last block.
template <typename T>
FULMEN_DEVICE void finish_inverse(Triangle& system, const float (&diagonal)[8], int slab,
                                  Triangle& inverse) {
  Fragment row[kSlabs];
#pragma unroll
  for (int j = kSlabs - 1; j >= 0; --j) {
    row[j] = rounded<__half>(diagonal);
    if (j >= slab) continue;
    float sum[8] = {};
#pragma unroll
    for (int m = j + 1; m < kSlabs; ++m) {
      if (m <= slab) mma<__half>(sum, row[m], as_right(system.at(m, j)));
    }
    float block[8] = {};
#pragma unroll
    for (float& value : sum) value = -value;
    mma<__half>(block, rounded<__half>(sum), as_right(system.at(j, j)));
    row[j] = rounded<__half>(block);
    store(inverse.at(slab, j), rounded<T>(block));
  }
  store(inverse.at(slab, slab), rounded<T>(diagonal));
}

template <typename T>
FULMEN_DEVICE void prepare_chunk(const Arguments<DeltaProblem>& problem, const ChunkJob& job) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  // Later slabs have more work, so blocks give them to different quarters of a multiprocessor.
  const int slab = (warp + static_cast<int>(blockIdx.x)) % kSlabs;
  copy_rows<kThreads>(shared.q, problem.inputs.q, job.chunk, job.key_head, problem.key_dim);
  copy_rows<kThreads>(shared.k, problem.inputs.k, job.chunk, job.key_head, problem.key_dim);
  Gates gates;
  gates.load(problem, job, warp);
  wait_for_all_chunks();
  __syncthreads();

  Accumulator<kChunkRows> qk{}, kk{};
  float q_squares[8] = {}, k_squares[8] = {};
#pragma unroll
  for (int step = 0; step < kKeyDim / 16; ++step) {
    const Fragment q = rows_of(shared.q, 16 * slab).left(0, step);
    const Fragment k = rows_of(shared.k, 16 * slab).left(0, step);
    mma<T>(q_squares, q, flipped(q));
    mma<T>(k_squares, k, flipped(k));
#pragma unroll
    for (int j = 0; j < kSlabs; ++j) {
      if (j > slab) continue;
      const Fragment keys = rows_of(shared.k).right(j, step);
      mma<T>(&qk[8 * j], q, keys);
      mma<T>(&kk[8 * j], k, keys);
    }
  }
  store_diagonal(q_squares, shared.q_squares + 16 * slab);
  store_diagonal(k_squares, shared.k_squares + 16 * slab);
  __syncwarp();
  const int rows[2] = {16 * slab + lane_index() / 4, 16 * slab + lane_index() / 4 + 8};
  qk.scale_rows({problem.scale * problem.inverse_norm(shared.q_squares[rows[0]]),
                 problem.scale * problem.inverse_norm(shared.q_squares[rows[1]])});
  kk.scale_rows({problem.inverse_norm(shared.k_squares[rows[0]]),
                 problem.inverse_norm(shared.k_squares[rows[1]])});

#pragma unroll 1
  for (int member = 0; member < problem.group(); ++member) {
    const std::int64_t record = job.first_record + member;
    if (member % kSlabs == 0) {
      if (member > 0) gates.load(problem, job, member + warp);
      __syncthreads();
      if (member + warp < problem.group()) gates.publish(problem, record + warp, shared);
    }
    __syncthreads();
    const float* log2_decays = shared.log2_decays[member % kSlabs];
    const float* strengths = shared.strengths[member % kSlabs];
    const float own_decays[2] = {log2_decays[rows[0]], log2_decays[rows[1]]};
    ScanTerms& terms = problem.work.scan_terms[record];
#pragma unroll
    for (int j = 0; j < kSlabs; ++j) {
      if (j > slab) continue;
      float scores[8], system[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = 8 * j + i;
        const int distance = rows[fragment_half(i)] - fragment_column(lane_index(), at);
        const float factor = of_column(strengths, at) *
                             fast_exp2(own_decays[fragment_half(i)] - of_column(log2_decays, at));
        scores[i] = distance >= 0 ? factor * qk[at] : 0;
        system[i] = distance > 0 ? factor * kk[at] : 0;
        if (j == slab) element(shared.diagonal[slab], i) = system[i];
      }
      store(terms.scores.at(slab, j), rounded<T>(scores));
      if (j < slab) store(shared.system.at(slab, j), rounded<__half>(system));
    }
    invert(shared.diagonal[slab]);
    float diagonal[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) diagonal[i] = element(shared.diagonal[slab], i);
    store(shared.system.at(slab, slab), rounded<__half>(diagonal));
    __syncthreads();
    finish_inverse<T>(shared.system, diagonal, slab, terms.inverse);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    chunk_terms_kernel(const __grid_constant__ Arguments<DeltaProblem> problem) {
  if (kCompiled) {
    pdl_wait();
    const ChunkJob job(problem, problem.work);
    if (!job.chunk.rows.empty()) prepare_chunk<T>(problem, job);
  }
}

template <typename T>
void launch_prepare(const Arguments<DeltaProblem>& problem, const Launch& launch) {
  const int blocks = chunk_count(problem.sequences) * problem.key_heads;
  launch_kernel<chunk_terms_kernel<T>>(problem, {blocks, kThreads, sizeof(Shared<T>)}, launch,
                                       "launching the preparation of the delta rule's chunks");
}

}  // namespace

void prepare(const Arguments<DeltaProblem>& arguments, const Launch& launch) {
  const bool half = arguments.inputs.q.dtype == DType::kFloat16;
  (half ? launch_prepare<__half> : launch_prepare<__nv_bfloat16>)(arguments, launch);
}

}  // namespace fulmen::kernels::cuda::chunked
