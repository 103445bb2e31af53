// Attention backward, in five products for each tile and with the same bits for any thread count.
//
// A task owns a block of keys of one head group, and sums their dk and dv by itself. It takes the
// query rows that see them a strip at a time, last strip first:
//   p = exp(scale q kᵀ - lse)     dv += pᵀ dout
//   ds = scale p (dout vᵀ - delta)     dk += dsᵀ q     dq += ds k
//
// Key blocks add to a row of dq in rising order: each waits until the block before it has passed
// that strip. Blocks of one head therefore run together as a pipeline, one strip apart. So do the
// heads and batch entries that add to one gradient of a bias.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/coarse_lse.h"
#include "kernels/cpu/attention/forward.h"
#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/attention/score_mod.h"
#include "kernels/cpu/attention/score_mod_gradients.h"
#include "kernels/cpu/attention/turn.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kStripRows = 48;
constexpr int kBlockKeys = kMaxScoreKeys;

/// What all key blocks share for each query row: a factor for dout and dlse (coarse_lse.h), delta =
/// dout·out - dlse, and dq's sum in fp32.
class QueryState {
 public:
  QueryState(const Isa& isa, const AttentionBackwardParams& params, int value_dim)
      : isa_(isa),
        params_(params),
        value_dim_(value_dim),
        shape_{params.problem.tensor_batch(), params.problem.q_rows, params.problem.heads,
               params.problem.head_dim},
        dq_(params.dq) {
    const std::int64_t batch_stride = std::int64_t{shape_.rows} * shape_.heads;
    const std::int64_t count = shape_.batch * batch_stride;
    const std::int64_t dim = params.dq.dtype == DType::kFloat32 ? 0 : shape_.head_dim;
    memory_ = std::make_unique_for_overwrite<Floats>(static_cast<std::size_t>(count * (2 + dim)));
    delta_ = {memory_.get(), batch_stride, shape_.heads, 1};
    factors_ = {memory_.get() + count, batch_stride, shape_.heads, 1};
    if (dim > 0) dq_ = {memory_.get() + 2 * count, batch_stride * dim, shape_.heads * dim, dim};
  }

  [[nodiscard]] int value_dim() const { return value_dim_; }
  [[nodiscard]] const RowTensor& delta() const { return delta_; }
  [[nodiscard]] const RowTensor& factors() const { return factors_; }
  [[nodiscard]] const HeadTensor& dq() const { return dq_; }

  void prepare(const ScoreModParams& mod_params, int threads) const {
    std::atomic<bool> any_coarse = false;
    for_each_vector(shape_, threads, [&](int batch, int row, int head) {
      static constexpr HeadVector kZeros{};
      HeadVector out;
      HeadVector dout;
      isa_.load(vector_at(params_.out, batch, row, head, value_dim_), out.data());
      isa_.load(vector_at(params_.dout, batch, row, head, value_dim_), dout.data());
      const float dlse = params_.dlse.data == nullptr ? 0 : params_.dlse.at(batch, row, head);
      delta_.at(batch, row, head) = isa_.dot(out.data(), dout.data(), value_dim_) - dlse;
      isa_.store(kZeros.data(), 1, vector_at(dq_, batch, row, head, shape_.head_dim));
      factors_.at(batch, row, head) = 1;
      if (is_coarse(params_.lse.at(batch, row, head))) any_coarse = true;
    });
    if (!any_coarse) return;
    repair_coarse_rows(params_, mod_params, factors_, threads);
    for_each_vector(shape_, 1, [this](int batch, int row, int head) {
      delta_.at(batch, row, head) *= factors_.at(batch, row, head);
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
  int value_dim_;
  HeadShape shape_;
  std::unique_ptr<Floats> memory_;
  RowTensor delta_, factors_;
  HeadTensor dq_;  ///< The caller's dq if that is fp32.
};

class BackwardTask {
 public:
  BackwardTask(const Isa& isa, const AttentionBackwardParams& params, const QueryState& state,
               const HeadGroup& group, const ScoreMod& mod, Range block)
      : isa_(isa), params_(params), state_(state), group_(group), score_mod_(mod), block_(block) {}

  void run(Turn& turn, BiasGradient& dbias) {
    std::fill(dk_.row(0), dk_.row(block_.size()), 0.0F);
    std::fill(dv_.row(0), dv_.row(block_.size()), 0.0F);
    const Range queries = group_.queries_seeing(block_);
    if (!queries.empty()) {
      load_block();
      const std::int64_t first_row = group_.first_row_of(queries.begin);
      for (std::int64_t end = group_.first_row_of(queries.end); end > first_row;) {
        const std::int64_t begin = max(first_row, (end - 1) / kStripRows * kStripRows);
        choose_strip(begin, static_cast<int>(end - begin));
        if (row_count_ > 0) {
          load_strip();
          differentiate_strip();
        }
        turn.wait_for(begin);
        add_to_dq();
        if (dbias.wanted()) add_to_dbias(dbias);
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
    values_.load_keys_transposed(isa_, params_.v, block_, v_transposed_);
  }

  /// Takes as much of these rows and of the block as the masks keep, which may be nothing.
  void choose_strip(std::int64_t first_row, int count) {
    group_.list_rows(first_row, count, rows_.data(), visible_.data());
    const Range seen = overlap({visible_[0].begin, visible_[count - 1].end}, block_);
    const Patch kept = score_mod_.kept(rows_.data(), visible_.data(), count, seen);
    std::shift_left(rows_.begin(), rows_.end(), kept.rows.begin);
    std::shift_left(visible_.begin(), visible_.end(), kept.rows.begin);
    row_count_ = kept.rows.size();
    seen_ = kept.keys;
  }

  void load_strip() {
    group_.load_queries(isa_, params_.q, rows_.data(), row_count_, q_);
    values_.load_queries(isa_, params_.dout, rows_.data(), row_count_, dout_);
    for (int i = 0; i < row_count_; ++i) {
      // From here on dout stands for the gradient of the product with the stored values.
      const float factor = value_scale_ * group_.at(state_.factors(), rows_[i]);
      if (factor != 1) {
        isa_.multiply_add(factor, dout_.row(i), nullptr, nullptr, value_dim_, dout_.row(i));
      }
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
    std::fill_n(dout_.row(i), value_dim_, 0.0F);
  }

  /// The tiles of scores start at a vector, this many columns before the keys that are seen.
  [[nodiscard]] int lead() const { return seen_.begin % isa_.lanes; }

  void differentiate_strip() {
    const Range keys{seen_.begin - lead(), seen_.end};
    const int column = keys.begin - block_.begin;
    multiply_by_keys(q_, k_transposed_.from(0, column), head_dim_, keys.size(), p_);
    multiply_by_keys(dout_, v_transposed_.from(0, column), value_dim_, keys.size(), ds_);
    const Tile dproducts = differentiate_softmax(keys).from(0, lead());

    const int key = seen_.begin - block_.begin;
    sum_over_rows(p_.from(0, lead()), dout_, value_dim_, dv_.from(key));
    sum_over_rows(dproducts, q_, head_dim_, dk_.from(key));
    isa_.multiply({.a = dproducts,
                   .b = k_.from(key),
                   .c = dq_,
                   .rows = row_count_,
                   .columns = head_dim_,
                   .depth = seen_.size()});
  }

  /// Leaves the probabilities after dropout in `p_`, and returns the gradient of q·k. If the scores
  /// are altered, `ds_` keeps theirs.
  Tile differentiate_softmax(Range keys) {
    const auto multiply = [&](float* row, const float* factors) {
      isa_.multiply_add(1, row, factors, nullptr, keys.size(), row);
    };
    const int dropped_rows = score_mod_.drops_probs() ? row_count_ : 0;
    std::array<const float*, kStripRows> factors;
    for (int i = 0; i < dropped_rows; ++i) {
      factors[i] = score_mod_.draw_factors(rows_[i], keys, dropout_.row(i));
      multiply(ds_.row(i), factors[i]);
    }
    const ScoreTile products{p_, row_count_, keys, visible_.data(), params_.problem.scale};
    isa_.softmax_backward(score_mod_.apply(products, rows_.data(), slopes_),
                          {lse_.data(), delta_.data(), ds_});
    for (int i = 0; i < dropped_rows; ++i) multiply(p_.row(i), factors[i]);
    if (!score_mod_.alters_scores()) return ds_;
    for (int i = 0; i < row_count_; ++i) multiply(slopes_.row(i), ds_.row(i));
    return slopes_;
  }

  /// [rows, keys] = [rows, dim] [dim, keys]
  void multiply_by_keys(Tile a, Tile b, int dim, int keys, Tile c) const {
    isa_.multiply({.a = a, .b = b, .c = c, .rows = row_count_, .columns = keys, .depth = dim});
  }

  /// [seen keys, dim] += [rows, seen keys]ᵀ [rows, dim]
  void sum_over_rows(Tile a, Tile b, int dim, Tile c) const {
    isa_.multiply({.a = a,
                   .b = b,
                   .c = c,
                   .rows = seen_.size(),
                   .columns = dim,
                   .depth = row_count_,
                   .transpose_a = true,
                   .accumulate = true});
  }

  void add_to_dbias(BiasGradient& dbias) const {
    for (int i = 0; i < row_count_; ++i) {
      dbias.add(group_.batch(), rows_[i], seen_, ds_.row(i) + lead());
    }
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
      isa_.store(dv_.row(key - block_.begin), 1, values_.at_key(params_.dv, key));
    }
  }

  const Isa& isa_;
  const AttentionBackwardParams& params_;
  const QueryState& state_;
  const HeadGroup& group_;
  const ScoreMod& score_mod_;
  Range block_;
  int head_dim_ = params_.problem.head_dim;
  int value_dim_ = state_.value_dim();
  HeadGroup values_ = group_.with_dim(value_dim_);
  float value_scale_ = score_mod_.value_scale(group_.kv_head());

  Scratch scratch_;
  Tile k_ = scratch_.tile(block_.size(), head_dim_);
  Tile k_transposed_ = scratch_.tile(round_up(head_dim_, 4), block_.size());
  Tile v_transposed_ = scratch_.tile(round_up(value_dim_, 4), block_.size());
  Tile dk_ = scratch_.tile(block_.size(), head_dim_);
  Tile dv_ = scratch_.tile(block_.size(), value_dim_);

  // The current strip.
  int row_count_ = 0;
  Range seen_;
  std::array<HeadGroup::Row, kStripRows> rows_{};
  std::array<Range, kStripRows> visible_{};
  std::array<float, kStripRows> lse_{};
  std::array<float, kStripRows> delta_{};
  Tile q_ = scratch_.tile(kStripRows, head_dim_);
  Tile dout_ = scratch_.tile(kStripRows, value_dim_);
  Tile dq_ = scratch_.tile(kStripRows, head_dim_);
  Tile p_ = scratch_.tile(kStripRows, block_.size());
  Tile ds_ = scratch_.tile(kStripRows, block_.size());
  Tile slopes_ = scratch_.tile(score_mod_.alters_scores() ? kStripRows : 0, block_.size());
  Tile dropout_ = scratch_.tile(score_mod_.drops_probs() ? kStripRows : 0, kMaxScoreKeys);
};

/// Numbers a sequence's tasks. Heads advance in teams of one for each thread: enough that blocks
/// seldom wait for their turn, and few enough that the team's queries stay in the cache.
struct TaskOrder {
  struct Place {
    int head;
    int block;
  };

  int heads;
  std::int64_t blocks;
  int threads;

  [[nodiscard]] Place place_of(std::int64_t index) const {
    const int first_head = static_cast<int>(index / (threads * blocks)) * threads;
    const int width = min(threads, heads - first_head);
    const std::int64_t within = index - first_head * blocks;
    return {first_head + static_cast<int>(within % width), static_cast<int>(within / width)};
  }

  [[nodiscard]] std::int64_t index_of(int head, int block) const {
    const int first_head = head / threads * threads;
    const std::int64_t width = min(threads, heads - first_head);
    return first_head * blocks + block * width + (head - first_head);
  }

  /// The last earlier task that adds to the same part of `dbias`, if any. One in the batch entry
  /// before has a negative index.
  [[nodiscard]] std::optional<std::int64_t> bias_sharer(const BiasGradient& dbias, int batch,
                                                        Place place) const {
    if (dbias.shared_by_heads() && place.head > 0) return index_of(place.head - 1, place.block);
    if (!dbias.shared_by_batch() || batch == 0) return std::nullopt;
    return index_of(dbias.shared_by_heads() ? heads - 1 : place.head, place.block) - heads * blocks;
  }
};

}  // namespace

void attention_backward(const AttentionBackwardParams& params, int threads,
                        const ScoreModParams& mod_params, const ScoreModGradients& gradients) {
  const AttentionProblem& problem = params.problem;
  const Isa& isa = current_isa();
  const QueryState state(isa, params, mod_params.value_dim_of(problem));
  BiasGradient dbias(problem, gradients);
  const auto blocks_in = [](const Sequence& s) -> std::int64_t {
    return ceil_div(s.k_len, kBlockKeys);
  };
  const TaskList tasks(problem, [&](const Sequence& s) { return blocks_in(s) * problem.kv_heads; });
  std::vector<Progress> progress(static_cast<std::size_t>(tasks.size()));
  threads = useful_threads(5 * product_cost(problem), threads);

  state.prepare(mod_params, threads);
  parallel_for(tasks.size(), threads, [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const auto [sequence, sequence_index, index] = tasks[task];
    const TaskOrder order{problem.kv_heads, blocks_in(sequence), threads};
    const TaskOrder::Place place = order.place_of(index);
    const Progress* first = &progress[task - index];
    const auto sharer = order.bias_sharer(dbias, sequence.batch, place);
    Turn turn(place.block == 0 ? nullptr : first + order.index_of(place.head, place.block - 1),
              sharer ? first + *sharer : nullptr, problem.heads / problem.kv_heads, progress[task]);

    const HeadGroup group(problem, sequence, place.head);
    const ScoreMod mod(isa, problem, mod_params, sequence, sequence_index);
    const int key = place.block * kBlockKeys;
    const Range block{key, min(key + kBlockKeys, sequence.k_len)};
    BackwardTask(isa, params, state, group, mod, block).run(turn, dbias);
  });
  state.round_dq(threads);
  dbias.store(isa, threads);
  if (gradients.dsinks.present()) {
    store_sink_gradients(isa, params, mod_params.sinks, state.delta(), gradients.dsinks, threads);
  }
}

}  // namespace fulmen::kernels::cpu
