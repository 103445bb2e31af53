// Attention backward, in five products for each tile and with the same bits for any thread count.
//
// A task owns a block of keys of one head group, and sums their dk and dv by itself. It takes the
// query rows that see them a strip at a time, last strip first:
//   p = exp(scale q kᵀ - lse)     dv += pᵀ dout
//   ds = scale p (dout vᵀ - delta)     dk += dsᵀ q     dq += ds k
//
// Key blocks add to a row of dq in rising order: each waits until the block before it has passed
// that strip. Blocks of one head therefore run together as a pipeline, one strip apart.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/head_group.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kStripRows = 48;
constexpr int kBlockKeys = 256;

/// A key block will add nothing more to dq from this row on.
struct Progress {
  std::atomic<std::int64_t> row = std::numeric_limits<std::int64_t>::max();
};

/// A key block's place in the order of additions to dq.
class Turn {
 public:
  /// `previous` is null for a head's first block.
  Turn(const Progress* previous, Progress& own) : previous_(previous), own_(own) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  /// Frees the next block, even if this one throws. Rows that this block never touched are safe to
  /// free too: the seeing queries rise with the keys, so no row is seen by an earlier and a later
  /// block alone.
  ~Turn() { pass(0); }

  void wait_for(std::int64_t row) const {
    if (previous_ == nullptr) return;
    for (std::int64_t at = previous_->row; at > row; at = previous_->row) previous_->row.wait(at);
  }

  void pass(std::int64_t row) {
    own_.row = row;
    own_.row.notify_all();
  }

 private:
  const Progress* previous_;
  Progress& own_;
};

/// What all key blocks share for each query row: delta = dout·out - dlse, and dq's sum in fp32.
class QueryState {
 public:
  QueryState(const Isa& isa, const AttentionBackwardParams& params)
      : isa_(isa),
        params_(params),
        shape_{params.problem.tensor_batch(), params.problem.q_rows, params.problem.heads,
               params.problem.head_dim},
        dq_(params.dq) {
    const std::int64_t batch_stride = std::int64_t{shape_.rows} * shape_.heads;
    const std::int64_t count = shape_.batch * batch_stride;
    const std::int64_t dim = params.dq.dtype == DType::kFloat32 ? 0 : shape_.head_dim;
    memory_ = std::make_unique_for_overwrite<Floats>(static_cast<std::size_t>(count * (1 + dim)));
    delta_ = {memory_.get(), batch_stride, shape_.heads, 1};
    if (dim > 0) dq_ = {memory_.get() + count, batch_stride * dim, shape_.heads * dim, dim};
  }

  [[nodiscard]] const RowTensor& delta() const { return delta_; }
  [[nodiscard]] const HeadTensor& dq() const { return dq_; }

  void prepare(int threads) const {
    for_each_vector(shape_, threads, [this](int batch, int row, int head) {
      static constexpr HeadVector kZeros{};
      HeadVector out;
      HeadVector dout;
      isa_.load(vector_at(params_.out, batch, row, head, shape_.head_dim), out.data());
      isa_.load(vector_at(params_.dout, batch, row, head, shape_.head_dim), dout.data());
      const float dlse = params_.dlse.data == nullptr ? 0 : params_.dlse.at(batch, row, head);
      delta_.at(batch, row, head) = isa_.dot(out.data(), dout.data(), shape_.head_dim) - dlse;
      isa_.store(kZeros.data(), 1, vector_at(dq_, batch, row, head, shape_.head_dim));
    });
  }

  void round_dq(int threads) const {
    if (params_.dq.dtype == DType::kFloat32) return;
    for_each_vector(shape_, threads, [this](int batch, int row, int head) {
      HeadVector sum;
      isa_.load(vector_at(dq_, batch, row, head, shape_.head_dim), sum.data());
      isa_.store(sum.data(), 1, vector_at(params_.dq, batch, row, head, shape_.head_dim));
    });
  }

 private:
  using Floats = float[];  // A std::vector would clear it, on one thread.

  const Isa& isa_;
  const AttentionBackwardParams& params_;
  HeadShape shape_;
  std::unique_ptr<Floats> memory_;
  RowTensor delta_;
  HeadTensor dq_;  ///< The caller's dq if that is fp32.
};

class BackwardTask {
 public:
  BackwardTask(const Isa& isa, const AttentionBackwardParams& params, const QueryState& state,
               const HeadGroup& group, Range block)
      : isa_(isa), params_(params), state_(state), group_(group), block_(block) {}

  void run(Turn& turn) {
    std::fill(dk_.row(0), dk_.row(block_.size()), 0.0F);
    std::fill(dv_.row(0), dv_.row(block_.size()), 0.0F);
    const Range queries = group_.queries_seeing(block_);
    if (!queries.empty()) {
      load_block();
      const std::int64_t first_row = group_.first_row_of(queries.begin);
      for (std::int64_t end = group_.first_row_of(queries.end); end > first_row;) {
        const std::int64_t begin = greater(first_row, (end - 1) / kStripRows * kStripRows);
        load_strip(begin, static_cast<int>(end - begin));
        differentiate_strip();
        turn.wait_for(begin);
        add_to_dq();
        turn.pass(begin);
        end = begin;
      }
    }
    store_block();
  }

 private:
  void load_block() {
    group_.load_keys(isa_, params_.k, block_, k_);
    group_.load_keys_transposed(isa_, params_.k, block_, k_transposed_);
    group_.load_keys_transposed(isa_, params_.v, block_, v_transposed_);
  }

  void load_strip(std::int64_t first_row, int row_count) {
    row_count_ = row_count;
    group_.list_rows(first_row, row_count, rows_.data(), visible_.data());
    group_.load_queries(isa_, params_.q, rows_.data(), row_count, q_);
    group_.load_queries(isa_, params_.dout, rows_.data(), row_count, dout_);
    for (int i = 0; i < row_count; ++i) {
      lse_[i] = group_.at(params_.lse, rows_[i]);
      delta_[i] = group_.at(state_.delta(), rows_[i]);
      if (lse_[i] == -kInfinity) silence_row(i);
    }
  }

  /// Makes the row's p and ds 0, whatever its tensors hold.
  void silence_row(int i) {
    lse_[i] = kInfinity;
    delta_[i] = 0;
    std::fill_n(q_.row(i), head_dim_, 0.0F);
    std::fill_n(dout_.row(i), head_dim_, 0.0F);
  }

  void differentiate_strip() {
    const Range seen = overlap({visible_[0].begin, visible_[row_count_ - 1].end}, block_);
    const Range keys{seen.begin / isa_.lanes * isa_.lanes, seen.end};
    const int column = keys.begin - block_.begin;
    multiply_by_keys(q_, k_transposed_.from(0, column), keys.size(), p_);
    multiply_by_keys(dout_, v_transposed_.from(0, column), keys.size(), ds_);
    isa_.softmax_backward({p_, row_count_, keys, visible_.data(), params_.problem.scale},
                          {lse_.data(), delta_.data(), ds_});

    const int skipped = seen.begin - keys.begin;
    const int key = seen.begin - block_.begin;
    sum_over_rows(p_.from(0, skipped), dout_, seen.size(), dv_.from(key));
    sum_over_rows(ds_.from(0, skipped), q_, seen.size(), dk_.from(key));
    isa_.multiply({.a = ds_.from(0, skipped),
                   .b = k_.from(key),
                   .c = dq_,
                   .rows = row_count_,
                   .columns = head_dim_,
                   .depth = seen.size()});
  }

  /// [rows, keys] = [rows, head_dim] [head_dim, keys]
  void multiply_by_keys(Tile a, Tile b, int keys, Tile c) const {
    isa_.multiply(
        {.a = a, .b = b, .c = c, .rows = row_count_, .columns = keys, .depth = head_dim_});
  }

  /// [keys, head_dim] += [rows, keys]ᵀ [rows, head_dim]
  void sum_over_rows(Tile a, Tile b, int keys, Tile c) const {
    isa_.multiply({.a = a,
                   .b = b,
                   .c = c,
                   .rows = keys,
                   .columns = head_dim_,
                   .depth = row_count_,
                   .transpose_a = true,
                   .accumulate = true});
  }

  void add_to_dq() const {
    for (int i = 0; i < row_count_; ++i) {
      const int ahead = i + kPrefetchDistance;
      if (ahead < row_count_) prefetch(group_.at(state_.dq(), rows_[ahead]));
      isa_.add(dq_.row(i), group_.at(state_.dq(), rows_[i]));
    }
  }

  void store_block() const {
    for (int key = block_.begin; key < block_.end; ++key) {
      isa_.store(dk_.row(key - block_.begin), 1, group_.at_key(params_.dk, key));
      isa_.store(dv_.row(key - block_.begin), 1, group_.at_key(params_.dv, key));
    }
  }

  const Isa& isa_;
  const AttentionBackwardParams& params_;
  const QueryState& state_;
  const HeadGroup& group_;
  Range block_;
  int head_dim_ = params_.problem.head_dim;

  Scratch scratch_;
  Tile k_ = scratch_.tile(block_.size(), head_dim_);
  Tile k_transposed_ = scratch_.tile(round_up(head_dim_, 4), block_.size());
  Tile v_transposed_ = scratch_.tile(round_up(head_dim_, 4), block_.size());
  Tile dk_ = scratch_.tile(block_.size(), head_dim_);
  Tile dv_ = scratch_.tile(block_.size(), head_dim_);

  // The current strip.
  int row_count_ = 0;
  std::array<HeadGroup::Row, kStripRows> rows_{};
  std::array<Range, kStripRows> visible_{};
  std::array<float, kStripRows> lse_{};
  std::array<float, kStripRows> delta_{};
  Tile q_ = scratch_.tile(kStripRows, head_dim_);
  Tile dout_ = scratch_.tile(kStripRows, head_dim_);
  Tile dq_ = scratch_.tile(kStripRows, head_dim_);
  Tile p_ = scratch_.tile(kStripRows, block_.size());
  Tile ds_ = scratch_.tile(kStripRows, block_.size());
};

}  // namespace

void attention_backward(const AttentionBackwardParams& params, int threads) {
  const AttentionProblem& problem = params.problem;
  const Isa& isa = current_isa();
  const QueryState state(isa, params);
  const auto blocks_in = [](const Sequence& s) -> std::int64_t {
    return ceil_div(s.k_len, kBlockKeys);
  };
  const TaskList tasks(problem, [&](const Sequence& s) { return blocks_in(s) * problem.kv_heads; });
  std::vector<Progress> progress(static_cast<std::size_t>(tasks.size()));
  threads = useful_threads(5 * product_cost(problem), threads);

  state.prepare(threads);
  parallel_for(tasks.size(), threads, [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const auto [sequence, index] = tasks[task];
    // Heads advance in teams of one for each thread: enough that blocks seldom wait for their turn,
    // and few enough that the team's queries stay in the cache.
    const std::int64_t team_tasks = threads * blocks_in(sequence);
    const int first_head = static_cast<int>(index / team_tasks) * threads;
    const int team = lesser(threads, problem.kv_heads - first_head);
    const int head = first_head + static_cast<int>(index % team_tasks % team);
    const int key = static_cast<int>(index % team_tasks / team) * kBlockKeys;

    Turn turn(key == 0 ? nullptr : &progress[task - team], progress[task]);
    const HeadGroup group(problem, sequence, head);
    const Range block{key, lesser(key + kBlockKeys, sequence.k_len)};
    BackwardTask(isa, params, state, group, block).run(turn);
  });
  state.round_dq(threads);
}

}  // namespace fulmen::kernels::cpu
