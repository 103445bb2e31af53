#include "kernels/cpu/attention/score_mod_gradients.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/thread_pool.h"
#include "kernels/cpu/attention/score_mod.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {

BiasGradient::BiasGradient(const AttentionProblem& problem, const ScoreModGradients& gradients)
    : result_(gradients.dbias),
      result_extents_{gradients.batch, gradients.heads, gradients.queries, gradients.keys},
      extents_(result_extents_) {
  if (!wanted()) return;
  auto& [batch, heads, queries, keys] = extents_;
  if (queries == 1 || keys == 1) {
    batch = max(batch, problem.batch);
    heads = max(heads, problem.heads);
    if (keys == 1) queries = max(queries, problem.q_rows);
  }
  std::int64_t size = 1;
  const auto next_stride = [&size](int extent) {
    const std::int64_t stride = extent == 1 ? 0 : size;
    size *= extent;
    return stride;
  };
  layout_.key_stride = next_stride(keys);
  layout_.query_stride = next_stride(queries);
  layout_.head_stride = next_stride(heads);
  layout_.batch_stride = next_stride(batch);
  sums_.resize(static_cast<std::size_t>(size));
}

void BiasGradient::add(int batch, HeadGroup::Row row, Range keys, const float* gradients) {
  float* to = sums_.data() + layout_.offset(batch, row.head, row.token, keys.begin);
  const int count = keys.size();
  if (layout_.key_stride == 0) {
    *to += static_cast<float>(std::accumulate(gradients, gradients + count, 0.0));
    return;
  }
  for (int j = 0; j < count; ++j) to[j] += gradients[j];
}

void BiasGradient::store_part(const Isa& isa, int batch, int head, int query, Range keys) const {
  const auto sources = [this](int axis, int index) {
    return result_extents_[axis] == 1 ? Range{0, extents_[axis]} : Range{index, index + 1};
  };
  const Range batches = sources(0, batch);
  const Range heads = sources(1, head);
  const Range queries = sources(2, query);
  const int count = keys.size();
  HeadVector total;
  std::fill_n(total.data(), round_up(count, kMaxLanes), 0.0F);
  for (int b = batches.begin; b < batches.end; ++b) {
    for (int h = heads.begin; h < heads.end; ++h) {
      for (int i = queries.begin; i < queries.end; ++i) {
        const float* from = sums_.data() + layout_.offset(b, h, i, keys.begin);
        for (int j = 0; j < count; ++j) total[j] += from[j];
      }
    }
  }
  isa.store(total.data(), 1, elements_at(result_, batch, head, query, keys));
}

void BiasGradient::store(const Isa& isa, int threads) const {
  if (!wanted()) return;
  const int keys = result_extents_[3];
  const HeadShape rows{result_extents_[0], result_extents_[1], result_extents_[2], keys};
  for_each_vector(rows, threads, [&](int batch, int head, int query) {
    for (int key = 0; key < keys; key += kMaxWideHeadDim) {
      store_part(isa, batch, head, query, {key, min(key + kMaxWideHeadDim, keys)});
    }
  });
}

void store_sink_gradients(const Isa& isa, const AttentionBackwardParams& params,
                          const HeadValues& sinks, const RowTensor& delta, const HeadValues& dsinks,
                          int threads) {
  const AttentionProblem& problem = params.problem;
  parallel_for(problem.heads, threads, [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const auto head = static_cast<int>(task);
    double sum = 0;
    for (int index = 0; index < problem.batch; ++index) {
      const Sequence sequence = sequence_at(problem, index);
      const float sink = value_at(isa, sinks, index, head);
      for (int row = sequence.q_start; row < sequence.q_start + sequence.q_len; ++row) {
        const float lse = params.lse.at(sequence.batch, row, head);
        if (lse != -kInfinity) sum -= std::exp(sink - lse) * delta.at(sequence.batch, row, head);
      }
    }
    alignas(kCacheLine) const std::array<float, kMaxLanes> lanes{static_cast<float>(sum)};
    isa.store(lanes.data(), 1, element_at(dsinks, 0, head));
  });
}

}  // namespace fulmen::kernels::cpu
