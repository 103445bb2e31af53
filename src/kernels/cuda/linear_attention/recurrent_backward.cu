// The gated delta rule's gradients token by token in fp32, for whatever the chunked kernels don't
// take. The CPU's delta_rule.cpp has the formulas.
//
// A block takes one head of one sequence at a time. It runs forwards and keeps the state at each
// chunk's start, then replays each chunk and walks back through it. States lie in the workspace,
// where an element is only ever touched by one thread. A second kernel adds up dq and dk over the
// heads that share a key head, and takes them back through the normalisation.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/linear_attention/chunks.h"
#include "kernels/cuda/linear_attention/recurrent.h"
#include "kernels/cuda/linear_attention/tokens.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
static_assert(kThreads >= kMaxDeltaValueDim, "a thread has at most one column");

/// Counts floats.
struct Layout {
  Layout(const DeltaProblem& problem, const Launch& launch)
      : blocks(min(problem.sequences.count * problem.heads, launch.multiprocessors)),
        state(problem.key_dim * problem.value_dim),
        block_states(min(problem.sequences.rows, kChunkRows) + 2),
        checkpoints(std::int64_t{blocks} * block_states * state),
        key_gradients(checkpoints +
                      std::int64_t{chunk_count(problem.sequences)} * problem.heads * state),
        size(key_gradients + std::int64_t{problem.sequences.batch()} * problem.sequences.rows *
                                 problem.heads * 2 * problem.key_dim) {}

  int blocks;
  int state;
  int block_states;            ///< Its gradient, then the states before and after each token.
  std::int64_t checkpoints;    ///< [chunk, head, state]
  std::int64_t key_gradients;  ///< [token, head, dq or dk, D]
  std::int64_t size;
};

struct Arguments : DeltaBackwardParams {
  Layout layout;

  [[nodiscard]] FULMEN_DEVICE float* floats(std::int64_t offset) const {
    return static_cast<float*>(workspace) + offset;
  }
  [[nodiscard]] FULMEN_DEVICE float* key_gradients(Token token) const {
    const std::int64_t row = std::int64_t{token.batch} * problem.sequences.rows + token.row;
    return floats(layout.key_gradients + (row * problem.heads + token.head) * 2 * problem.key_dim);
  }
};

struct Shared {
  float q[kMaxDeltaKeyDim], k[kMaxDeltaKeyDim];
  float residual[kMaxDeltaValueDim], dout[kMaxDeltaValueDim], dv[kMaxDeltaValueDim];
  float column_parts[kWarps][kMaxDeltaValueDim];
  float parts[kWarps];
};

FULMEN_DEVICE float warp_sum(float x) { return warp_fold(x, plus<float>); }

/// For a whole warp.
FULMEN_DEVICE float inverse_norm(const DeltaProblem& problem, const HeadTensor& tensor, Token key) {
  float squares = 0;
  for (int d = lane_index(); d < problem.key_dim; d += 32) {
    squares += key.load(tensor, d) * key.load(tensor, d);
  }
  return problem.inverse_norm(warp_sum(squares));
}

/// A warp has every kWarps-th row of a state, and a lane every 32nd column.
class Recurrence {
 public:
  FULMEN_DEVICE Recurrence(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  FULMEN_DEVICE void run(int sequence, int head) {
    const Layout& layout = arguments_.layout;
    const Span span = problem_.sequences.at(sequence);
    const int chunks = ceil_div(span.rows.size(), kChunkRows);
    float* dstate =
        arguments_.floats(std::int64_t{blockIdx.x} * layout.block_states * layout.state);
    const auto state = [&](int i) { return dstate + (i + 1) * layout.state; };
    const auto checkpoint = [&](int chunk) {
      const std::int64_t number = first_chunk(problem_.sequences, sequence) + chunk;
      return arguments_.floats(layout.checkpoints +
                               (number * problem_.heads + head) * layout.state);
    };
    load(problem_.initial, sequence, head, state(0));
    load(arguments_.dfinal, sequence, head, dstate);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      copy(state(0), checkpoint(chunk));
      const Range rows = chunk_of(span, chunk).rows;
      for (int row = rows.begin; row < rows.end && chunk + 1 < chunks; ++row) {
        step({span.batch, row, head}, state(0), state(0));
      }
    }
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      copy(checkpoint(chunk), state(0));
      const Range rows = chunk_of(span, chunk).rows;
      for (int i = 0; i < rows.size(); ++i) {
        step({span.batch, rows.begin + i, head}, state(i), state(i + 1));
      }
      for (int i = rows.size() - 1; i >= 0; --i) {
        step_back({span.batch, rows.begin + i, head}, state(i), state(i + 1), dstate);
      }
    }
    if (const int slot = arguments_.dinitial.slot_of(sequence); slot >= 0) {
      for_each([&](int d, int c, int i) {
        Token{slot, head, d}.store(arguments_.dinitial.tensor, c, dstate[i]);
      });
    }
  }

 private:
  template <typename Visit>
  FULMEN_DEVICE void for_each(Visit visit) const {
    for (int d = warp_; d < problem_.key_dim; d += kWarps) {
      for (int c = lane_index(); c < problem_.value_dim; c += 32) {
        visit(d, c, d * problem_.value_dim + c);
      }
    }
  }

  FULMEN_DEVICE void copy(const float* from, float* to) const {
    for_each([&](int, int, int i) { to[i] = from[i]; });
  }

  FULMEN_DEVICE void load(const StatePool& pool, int sequence, int head, float* to) const {
    const int slot = pool.slot_of(sequence);
    for_each([&](int d, int c, int i) {
      to[i] = slot >= 0 ? Token{slot, head, d}.load(pool.tensor, c) : 0;
    });
  }

  /// The thread's column of state^T k. The caller puts a barrier between two calls.
  FULMEN_DEVICE float read(const float* state) const {
    for (int c = lane_index(); c < problem_.value_dim; c += 32) {
      float sum = 0;
      for (int d = warp_; d < problem_.key_dim; d += kWarps) {
        sum += shared_.k[d] * state[d * problem_.value_dim + c];
      }
      shared_.column_parts[warp_][c] = sum;
    }
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < kWarps && has_column_; ++warp) {
      sum += shared_.column_parts[warp][column_];
    }
    return sum;
  }

  /// Also a barrier for what was written before it.
  FULMEN_DEVICE float block_sum(float x) const {
    x = warp_sum(x);
    __syncthreads();
    if (lane_index() == 0) shared_.parts[warp_] = x;
    __syncthreads();
    return warp_sum(lane_index() < kWarps ? shared_.parts[lane_index()] : 0);
  }

  /// Fills q, k and residual, and decay_ and beta_.
  FULMEN_DEVICE void load_token(Token token, const float* state) {
    const DeltaTensors& inputs = problem_.inputs;
    const DeltaGate gate = token.gate(problem_);
    decay_ = expf(gate.log_decay);
    beta_ = gate.beta;
    const float value = has_column_ ? token.load(inputs.v, column_) : 0;
    __syncthreads();
    if (warp_ < 2) {
      const HeadTensor& source = warp_ == 0 ? inputs.q : inputs.k;
      const Token key{token.batch, token.row, token.head / problem_.group()};
      const float factor = inverse_norm(problem_, source, key);
      for (int d = lane_index(); d < problem_.key_dim; d += 32) {
        (warp_ == 0 ? shared_.q : shared_.k)[d] = factor * key.load(source, d);
      }
    }
    __syncthreads();
    shared_.residual[column_] = value - decay_ * read(state);
    __syncthreads();
  }

  FULMEN_DEVICE void step(Token token, const float* before, float* after) {
    load_token(token, before);
    for_each([&](int d, int c, int i) {
      after[i] = decay_ * before[i] + shared_.k[d] * (beta_ * shared_.residual[c]);
    });
  }

  FULMEN_DEVICE void step_back(Token token, const float* before, const float* after,
                               float* dstate) {
    const DeltaTensors& gradients = arguments_.gradients;
    // The last token's readers have passed the barriers of its last block_sum.
    if (has_column_) shared_.dout[column_] = problem_.scale * token.load(arguments_.dout, column_);
    load_token(token, before);
    for_each([&](int d, int c, int i) { dstate[i] += shared_.q[d] * shared_.dout[c]; });
    const float dupdate = read(dstate);
    shared_.dv[column_] = beta_ * dupdate;
    if (has_column_) token.store(gradients.v, column_, beta_ * dupdate);
    const float dbeta = block_sum(has_column_ ? dupdate * shared_.residual[column_] : 0);

    float* key_gradients = arguments_.key_gradients(token);
    float dg = 0;
    for (int d = warp_; d < problem_.key_dim; d += kWarps) {
      float dq = 0;
      float dk = 0;
      for (int c = lane_index(); c < problem_.value_dim; c += 32) {
        const int i = d * problem_.value_dim + c;
        dq += after[i] * shared_.dout[c];
        dk += dstate[i] * beta_ * shared_.residual[c] - decay_ * before[i] * shared_.dv[c];
        dstate[i] = decay_ * (dstate[i] - shared_.k[d] * shared_.dv[c]);
        dg += dstate[i] * before[i];
      }
      dq = warp_sum(dq);
      dk = warp_sum(dk);
      if (lane_index() == 0) key_gradients[d] = dq, key_gradients[problem_.key_dim + d] = dk;
    }
    dg = block_sum(dg);
    if (threadIdx.x == 0) token.store(gradients.g, 0, dg), token.store(gradients.beta, 0, dbeta);
  }

  const Arguments& arguments_;
  const DeltaProblem& problem_;
  Shared& shared_;
  int column_ = static_cast<int>(threadIdx.x);
  int warp_ = column_ / 32;
  bool has_column_ = column_ < problem_.value_dim;
  float decay_ = 0;
  float beta_ = 0;
};

__global__ void __launch_bounds__(kThreads, 1)
    recurrent_backward_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared shared;
  const DeltaProblem& problem = arguments.problem;
  pdl_wait();
  Recurrence recurrence(arguments, shared);
  for (int job = blockIdx.x; job < problem.sequences.count * problem.heads; job += gridDim.x) {
    recurrence.run(job / problem.heads, job % problem.heads);
  }
}

/// A block for each token, and a warp for each of its vectors of q and k in turn.
__global__ void __launch_bounds__(kThreads)
    key_gradients_kernel(const __grid_constant__ Arguments arguments) {
  const DeltaProblem& problem = arguments.problem;
  const int batch = static_cast<int>(blockIdx.x) / problem.sequences.rows;
  const int row = static_cast<int>(blockIdx.x) % problem.sequences.rows;
  pdl_wait();
  for (int job = threadIdx.x / 32; job < 2 * problem.key_heads; job += kWarps) {
    const Token key{batch, row, job / 2};
    const HeadTensor& input = job % 2 == 0 ? problem.inputs.q : problem.inputs.k;
    const float factor = inverse_norm(problem, input, key);
    const auto gradient = [&](int d) {
      float sum = 0;
      for (int head = key.head * problem.group(); head < (key.head + 1) * problem.group(); ++head) {
        sum += arguments.key_gradients({batch, row, head})[job % 2 * problem.key_dim + d];
      }
      return factor * sum;
    };
    float along = 0;
    for (int d = lane_index(); d < problem.key_dim && problem.normalize_qk; d += 32) {
      along += gradient(d) * key.load(input, d);
    }
    along = warp_sum(along) * factor * factor;
    for (int d = lane_index(); d < problem.key_dim; d += 32) {
      key.store(job % 2 == 0 ? arguments.gradients.q : arguments.gradients.k, d,
                gradient(d) - along * key.load(input, d));
    }
  }
}

/// The blocks take the rows before the first sequence and after the last in turns.
__global__ void __launch_bounds__(kThreads)
    clear_spare_kernel(const __grid_constant__ DeltaBackwardParams params) {
  const DeltaProblem& problem = params.problem;
  pdl_wait();
  for (int span = problem.sequences.count; span < problem.sequences.spans(); ++span) {
    const Range rows = problem.sequences.at(span).rows;
    for (int row = rows.begin + blockIdx.x; row < rows.end; row += gridDim.x) {
      const auto clear = [&](const HeadTensor& tensor, int heads, int dim) {
        for (int i = threadIdx.x; i < heads * dim; i += kThreads) {
          Token{0, row, i / dim}.store(tensor, i % dim, 0);
        }
      };
      clear(params.gradients.q, problem.key_heads, problem.key_dim);
      clear(params.gradients.k, problem.key_heads, problem.key_dim);
      clear(params.gradients.v, problem.heads, problem.value_dim);
      clear(params.gradients.g, problem.heads, 1);
      clear(params.gradients.beta, problem.heads, 1);
    }
  }
}

}  // namespace

std::size_t recurrent_backward_workspace(const DeltaProblem& problem, const Launch& launch) {
  return static_cast<std::size_t>(Layout(problem, launch).size) * sizeof(float);
}

void recurrent_backward(const DeltaBackwardParams& params, const Launch& launch) {
  const Arguments arguments{params, Layout(params.problem, launch)};
  if (arguments.layout.blocks == 0) return;
  launch_kernel<recurrent_backward_kernel>(arguments, {arguments.layout.blocks, kThreads}, launch,
                                           "launching the recurrent delta rule's backward pass");
  const int tokens = params.problem.sequences.batch() * params.problem.sequences.rows;
  if (tokens == 0) return;
  launch_kernel<key_gradients_kernel>(arguments, {tokens, kThreads}, launch,
                                      "launching the sum of the delta rule's dq and dk");
}

void clear_spare_gradients(const DeltaBackwardParams& params, const Launch& launch) {
  if (!params.problem.sequences.packed()) return;
  launch_kernel<clear_spare_kernel>(params, {launch.multiprocessors, kThreads}, launch,
                                    "launching the clearing of spare rows");
}

}  // namespace fulmen::kernels::cuda
