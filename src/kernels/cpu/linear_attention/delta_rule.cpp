// The gated delta rule as its recurrence. With a = exp(g), a token's step is
//
//   r = v - a S^T k        S' = a S + beta k r^T        out = S'^T q
//
// and its gradients, where D is that of S' with q dout^T added, are
//
//   w = D^T k     dv = beta w     dbeta = w.r     dq = S' dout     dk = beta D r - a S dv
//   E = D - k dv^T                dg = a <E, S>                    dS = a E
//
// A step can't be undone, as it forgets. So the backward pass keeps the state at the start of each
// segment, and replays one segment at a time.
#include <algorithm>
#include <vector>

#include "kernels/cpu/linear_attention/linear_attention.h"
#include "kernels/cpu/linear_attention/vectors.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kSegment = 32;

/// One sequence, as a task sees it. States are dense, and padded with zeros.
class Recurrence {
 public:
  Recurrence(const DeltaProblem& problem, int sequence, Scratch& scratch)
      : problem_(problem),
        sequence_(sequence),
        span_(problem.sequences.at(sequence)),
        q_(scratch.array<float>(key_size_)),
        k_(scratch.array<float>(key_size_)),
        sums_(scratch.array<float>(value_size_)),
        residual_(scratch.array<float>(value_size_)),
        scalar_(scratch.array<float>(kMaxLanes)) {}

  void forward(const DeltaForwardParams& params, int head, Scratch& scratch) {
    if (sequence_ >= problem_.sequences.count) return clear_rows(params.out, head, values_);
    float* state = scratch.array<float>(state_size_);
    load_state(problem_.initial, head, state);
    for (int row = span_.rows.begin; row < span_.rows.end; ++row) {
      step(row, head, state, state);
      read(state, q_);
      isa_.store(sums_, problem_.scale, at(params.out, row, head, values_));
    }
    store_state(state, head, params.final);
  }

  void backward(const DeltaBackwardParams& params, int key_head, Scratch& scratch) {
    const int group = problem_.group();
    const int first_head = key_head * group;
    if (sequence_ >= problem_.sequences.count) return clear_gradients(params.gradients, key_head);

    const int segments = ceil_div(span_.rows.size(), kSegment);
    std::vector<float> checkpoints(static_cast<std::size_t>(segments) * group * state_size_);
    const auto checkpoint = [&](int segment, int member) {
      return checkpoints.data() + (std::int64_t{segment} * group + member) * state_size_;
    };
    const auto rows_of = [&](int segment) {
      const int begin = span_.rows.begin + segment * kSegment;
      return Range{begin, min(begin + kSegment, span_.rows.end)};
    };
    const Tile states{scratch.array<float>(std::int64_t{kSegment + 1} * state_size_), state_size_};
    const Tile dstates{scratch.array<float>(std::int64_t{group} * state_size_), state_size_};
    const Tile dq = scratch.tile(kSegment, key_size_);
    const Tile dk = scratch.tile(kSegment, key_size_);
    float* dout = scratch.array<float>(value_size_);

    for (int member = 0; member < group; ++member) {
      load_state(params.dfinal, first_head + member, dstates.row(member));
      load_state(problem_.initial, first_head + member, states.data);
      for (int segment = 0; segment < segments; ++segment) {
        std::copy_n(states.data, state_size_, checkpoint(segment, member));
        const Range rows = rows_of(segment);
        for (int row = rows.begin; row < rows.end && segment + 1 < segments; ++row) {
          step(row, first_head + member, states.data, states.data);
        }
      }
    }
    for (int segment = segments - 1; segment >= 0; --segment) {
      const Range rows = rows_of(segment);
      std::fill_n(dq.data, kSegment * dq.stride, 0.0F);
      std::fill_n(dk.data, kSegment * dk.stride, 0.0F);
      for (int member = 0; member < group; ++member) {
        const int head = first_head + member;
        std::copy_n(checkpoint(segment, member), state_size_, states.data);
        for (int i = 0; i < rows.size(); ++i) {
          step(rows.begin + i, head, states.row(i), states.row(i + 1));
        }
        for (int i = rows.size() - 1; i >= 0; --i) {
          isa_.load(at(params.dout, rows.begin + i, head, values_), dout);
          step_back(
              params.gradients, rows.begin + i, head,
              {states.row(i), states.row(i + 1), dout, dstates.row(member), dq.row(i), dk.row(i)});
        }
      }
      for (int i = 0; i < rows.size(); ++i) {
        const int row = rows.begin + i;
        store_key_gradient(dq.row(i), problem_.inputs.q, params.gradients.q, row, key_head);
        store_key_gradient(dk.row(i), problem_.inputs.k, params.gradients.k, row, key_head);
      }
    }
    for (int member = 0; member < group; ++member) {
      store_state(dstates.row(member), first_head + member, params.dinitial);
    }
  }

 private:
  struct StepBack {
    const float* before;
    const float* after;
    float* dout;
    float* dstate;  ///< Of `after` on entry, and of `before` on return.
    float* dq;      ///< Added to. These two are of the normalised vectors.
    float* dk;
  };

  [[nodiscard]] Elements at(const HeadTensor& tensor, int row, int head, Range dims) const {
    return vector_at(tensor, span_.batch, row, head, dims);
  }

  void load_state(const StatePool& pool, int head, float* state) const {
    std::fill_n(state, state_size_, 0.0F);
    const int slot = pool.slot_of(sequence_);
    for (int d = 0; d < keys_.end && slot >= 0; ++d, state += value_size_) {
      isa_.load(vector_at(pool.tensor, slot, head, d, values_), state);
    }
  }

  void store_state(const float* state, int head, const StatePool& pool) const {
    const int slot = pool.slot_of(sequence_);
    for (int d = 0; d < keys_.end && slot >= 0; ++d, state += value_size_) {
      isa_.store(state, 1, vector_at(pool.tensor, slot, head, d, values_));
    }
  }

  float load_scalar(const HeadTensor& tensor, int row, int head) {
    isa_.load(at(tensor, row, head, {0, 1}), scalar_);
    return *scalar_;
  }

  void store_scalar(float value, const HeadTensor& tensor, int row, int head) {
    std::fill_n(scalar_, kMaxLanes, value);
    isa_.store(scalar_, 1, at(tensor, row, head, {0, 1}));
  }

  /// Returns what it has multiplied the vector by.
  float load_normalized(const HeadTensor& tensor, int row, int key_head, float* to) const {
    isa_.load(at(tensor, row, key_head, keys_), to);
    const float factor = problem_.inverse_norm(isa_.dot(to, to, key_size_));
    isa_.multiply_add(factor, to, nullptr, nullptr, key_size_, to);
    return factor;
  }

  /// sums_ = state^T key.
  void read(const float* state, float* key) const {
    isa_.multiply({.a = {key, key_size_},
                   .b = {const_cast<float*>(state), value_size_},
                   .c = {sums_, value_size_},
                   .rows = 1,
                   .columns = value_size_,
                   .depth = keys_.end});
  }

  /// state += key value^T.
  void write(float* key, float* value, float* state) const {
    isa_.multiply({.a = {key, 1},
                   .b = {value, value_size_},
                   .c = {state, value_size_},
                   .rows = keys_.end,
                   .columns = value_size_,
                   .depth = 1,
                   .accumulate = true});
  }

  /// Fills q_, k_, decay_, beta_ and residual_.
  void load_token(int row, int head, const float* state) {
    const DeltaTensors& inputs = problem_.inputs;
    load_normalized(inputs.q, row, head / problem_.group(), q_);
    load_normalized(inputs.k, row, head / problem_.group(), k_);
    const float g = load_scalar(inputs.g, row, head);
    const DeltaGate gate = problem_.gate(g, load_scalar(inputs.beta, row, head), head);
    decay_ = std::exp(gate.log_decay);
    beta_ = gate.beta;
    isa_.load(at(inputs.v, row, head, values_), residual_);
    read(state, k_);
    isa_.multiply_add(-decay_, sums_, nullptr, residual_, value_size_, residual_);
  }

  void step(int row, int head, const float* before, float* after) {
    load_token(row, head, before);
    isa_.multiply_add(decay_, before, nullptr, nullptr, state_size_, after);
    isa_.multiply_add(beta_, residual_, nullptr, nullptr, value_size_, sums_);
    write(k_, sums_, after);
  }

  void step_back(const DeltaTensors& gradients, int row, int head, const StepBack& s) {
    load_token(row, head, s.before);
    isa_.multiply_add(problem_.scale, s.dout, nullptr, nullptr, value_size_, s.dout);
    write(q_, s.dout, s.dstate);
    read(s.dstate, k_);
    store_scalar(isa_.dot(sums_, residual_, value_size_), gradients.beta, row, head);
    isa_.store(sums_, beta_, at(gradients.v, row, head, values_));
    for (int d = 0, i = 0; d < keys_.end; ++d, i += value_size_) {
      s.dq[d] += isa_.dot(s.after + i, s.dout, value_size_);
      s.dk[d] += beta_ * (isa_.dot(s.dstate + i, residual_, value_size_) -
                          decay_ * isa_.dot(s.before + i, sums_, value_size_));
    }
    isa_.multiply_add(-beta_, sums_, nullptr, nullptr, value_size_, sums_);
    write(k_, sums_, s.dstate);
    isa_.multiply_add(decay_, s.dstate, nullptr, nullptr, state_size_, s.dstate);
    store_scalar(isa_.dot(s.dstate, s.before, state_size_), gradients.g, row, head);
  }

  /// Takes a gradient back through the normalisation of `input`.
  void store_key_gradient(float* gradient, const HeadTensor& input, const HeadTensor& to, int row,
                          int key_head) const {
    const float factor = load_normalized(input, row, key_head, k_);
    if (problem_.normalize_qk) {
      const float along = isa_.dot(gradient, k_, key_size_);
      isa_.multiply_add(-along, k_, nullptr, gradient, key_size_, gradient);
    }
    isa_.store(gradient, factor, at(to, row, key_head, keys_));
  }

  void clear_rows(const HeadTensor& tensor, int head, Range dims) const {
    alignas(kCacheLine) static constexpr float kZeros[kMaxDeltaValueDim] = {};
    for (int row = span_.rows.begin; row < span_.rows.end; ++row) {
      isa_.store(kZeros, 1, at(tensor, row, head, dims));
    }
  }

  void clear_gradients(const DeltaTensors& gradients, int key_head) const {
    clear_rows(gradients.q, key_head, keys_);
    clear_rows(gradients.k, key_head, keys_);
    for (int head = key_head * problem_.group(); head < (key_head + 1) * problem_.group(); ++head) {
      clear_rows(gradients.v, head, values_);
      clear_rows(gradients.g, head, {0, 1});
      clear_rows(gradients.beta, head, {0, 1});
    }
  }

  const Isa& isa_ = current_isa();
  const DeltaProblem& problem_;
  int sequence_;
  Span span_;
  Range keys_{0, problem_.key_dim};
  Range values_{0, problem_.value_dim};
  int key_size_ = round_up(problem_.key_dim, isa_.lanes);
  int value_size_ = round_up(problem_.value_dim, isa_.lanes);
  int state_size_ = problem_.key_dim * value_size_;
  float *q_, *k_, *sums_, *residual_, *scalar_;
  float decay_ = 0;
  float beta_ = 0;
};

/// Calls `run(recurrence, head, scratch)` for `heads` heads of every span.
template <typename Run>
void for_each_head(const DeltaProblem& problem, int heads, int threads, const Run& run) {
  const Sequences& sequences = problem.sequences;
  const double states = static_cast<double>(sequences.batch()) * sequences.rows + sequences.count;
  const double cost = 4 * states * problem.heads * problem.key_dim * problem.value_dim;
  const auto task = [&](std::int64_t index) {
    [[maybe_unused]] const FlushDenormals mode;
    Scratch scratch;
    Recurrence recurrence(problem, static_cast<int>(index / heads), scratch);
    run(recurrence, static_cast<int>(index % heads), scratch);
  };
  parallel_for(std::int64_t{sequences.spans()} * heads, useful_threads(cost, threads), task);
}

}  // namespace

void delta_rule_forward(const DeltaForwardParams& params, int threads) {
  for_each_head(params.problem, params.problem.heads, threads,
                [&](Recurrence& recurrence, int head, Scratch& scratch) {
                  recurrence.forward(params, head, scratch);
                });
}

void delta_rule_backward(const DeltaBackwardParams& params, int threads) {
  for_each_head(params.problem, params.problem.key_heads, threads,
                [&](Recurrence& recurrence, int key_head, Scratch& scratch) {
                  recurrence.backward(params, key_head, scratch);
                });
}

}  // namespace fulmen::kernels::cpu
