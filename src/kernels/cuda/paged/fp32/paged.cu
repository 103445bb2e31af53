// Attention over a paged cache in fp32.
//
// Algorithm. Blocks work through work items (paged/split_kv.h), and through each once for every
// slice of the output's columns. attention/fp32/mainloop.cuh has the products, the shared memory
// and the barriers.
#include "kernels/cuda/attention/fp32/mainloop.cuh"
#include "kernels/cuda/attention/fp32/softmax.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/work_loop.cuh"

namespace fulmen::kernels::fp32 {
namespace {

constexpr Config kConfig{1, kWideColumns, 2};
constexpr int kKeyShift = 5;
static_assert(1 << kKeyShift == kStepRows);

struct PagedArguments {
  cuda::PagedCall call;
  bool resident;  ///< From the SharedPlan.
};

/// Rows that lie anywhere, in fp32 or FP8. start_of(row) is null for a row of zeros.
template <typename StartOf>
struct GatheredRows {
  const cuda::RowSource& source;
  int dim;
  StartOf start_of;
};

template <int kRows, typename StartOf>
FULMEN_DEVICE void copy_panel(Panel to, const GatheredRows<StartOf>& from, int first_row,
                              int first_column) {
  const cuda::PanelShare<float> share;
  const cuda::RowSource& source = from.source;
  const int column = first_column + share.column;
#pragma unroll 4
  for (int row = share.row; row < kRows; row += share.kRowStep) {
    const char* start = from.start_of(first_row + row);
    const int count = start == nullptr ? 0 : clamped(from.dim - column, 0, 4);
    if (source.chunked && source.element_bytes == 4) {
      cuda::copy_chunk_padded(to.at(row, share.column), start + 4 * column, 4 * count);
      continue;
    }
    const auto word = [&](int i) {
      const std::int64_t index = (column + i) * source.tensor.dim_stride;
      return i < count ? __float_as_uint(cuda::load_number(start, source.tensor.dtype, index)) : 0;
    };
    cuda::store_chunk(to.at(row, share.column), {word(0), word(1), word(2), word(3)});
  }
}

class PagedBlock {
 public:
  FULMEN_DEVICE PagedBlock(const PagedArguments& arguments, const cuda::WorkItem& item)
      : call_(arguments.call),
        item_(item),
        mainloop_(sizeof(cuda::WorkLoop), arguments.resident),
        row_(mainloop_.warp_row()),
        scale_(call_.score_scale(item.kv_head)),
        seen_(call_.seen_by(item, row_, 16)) {}

  FULMEN_DEVICE void run() {
    mainloop_.keep_own_rows(factors());
    const int end = item_.blocks.end * kStepRows;
#pragma unroll 1
    for (int column = 0; column < call_.out.head_dim; column += kConfig.width) {
      Sums<kConfig.width> folded = {};
      cuda::RowProbs probs[2];
#pragma unroll 1
      for (int key = item_.blocks.begin * kStepRows, slot = item_.slot; key < end;) {
        const Range keys{key, call_.plan.end_of_split(key, end)};
        Mainloop<kConfig>::Results sums = {};
        Softmax softmax;
        sum_split(keys, column, sums, softmax);
        key = keys.end;
        const cuda::RowProbs own[] = {softmax.row(0), softmax.row(1)};
        if (item_.slot >= 0) {
          store_partial(sums[0], own, slot++, column);
          continue;
        }
        const cuda::RowProbs::Blend blends[] = {probs[0].merge(own[0], scale_),
                                                probs[1].merge(own[1], scale_)};
#pragma unroll
        for (int i = 0; i < folded.kSize; ++i)
          folded[i] = blends[cuda::fragment_half(i)](folded[i], sums[0][i]);
      }
      if (item_.slot < 0) finish(folded, probs, column);
    }
  }

 private:
  struct QueryStart {
    const PagedBlock& block;

    FULMEN_DEVICE const char* operator()(int row) const {
      const cuda::TileRows& rows = block.item_.rows;
      if (row >= rows.count) return nullptr;
      const cuda::TokenHead place = block.call_.place_of(rows, row, block.item_.kv_head);
      return block.call_.q.at(rows.batch, place.token, place.head);
    }
  };

  struct SlotStart {
    const PagedBlock& block;
    const cuda::RowSource& pool;

    FULMEN_DEVICE const char* operator()(int key) const {
      const cuda::WorkItem& item = block.item_;
      const cuda::PagedPlan& plan = block.call_.plan;
      if (key < item.keys.begin || key >= item.keys.end) return nullptr;
      const int page = clamped(*plan.entry_of(item.index, key), 0, plan.table.pages - 1);
      return pool.at(page, key % plan.page_size, item.kv_head);
    }
  };

  FULMEN_DEVICE Factors<GatheredRows<QueryStart>, GatheredRows<SlotStart>> factors() const {
    const int dim = call_.plan.problem.head_dim;
    return {{call_.q, dim, {*this}}, {call_.k, dim, {*this, call_.k}}, 0};
  }

  FULMEN_DEVICE void sum_split(Range keys, int column, Mainloop<kConfig>::Results& sums,
                               Softmax& softmax) {
    const GatheredRows<SlotStart> values{call_.v, call_.out.head_dim, {*this, call_.v}};
    mainloop_.start_multiply(factors(), keys.begin);
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kStepRows) {
      const bool active = seen_.meets(key, kStepRows);
      Mainloop<kConfig>::Scores scores;
      Mainloop<kConfig>::RowFactors rescales;
      mainloop_.multiply<cuda::ScoreProduct<>>(
          scores, factors(), key, active, [&] { mainloop_.start_accumulate(values, key, column); });
      if (active) {
        call_.modify_and_mask<true>(scores[0], item_, seen_, row_, key, scale_);
        scores[0].scale_rows({scale_.sign, scale_.sign});
        softmax.to_probs(scores[0], scale_, rescales[0]);
      }
      mainloop_.accumulate(sums, rescales, scores, values, key, column, active, [&] {
        if (key + kStepRows < keys.end) mainloop_.start_multiply(factors(), key + kStepRows);
      });
    }
  }

  FULMEN_DEVICE int own_row(int half) const {
    return row_ + cuda::fragment_row(cuda::lane_index(), half);
  }

  FULMEN_DEVICE void store_partial(const Sums<kConfig.width>& sums,
                                   const cuda::RowProbs (&probs)[2], int slot, int column) const {
    const int columns = call_.partials.columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= item_.rows.count) continue;
      float* target = call_.partials.at(slot, item_.kv_head, own_row(half));
      sums.store_row(half, 1.0F, target + column, 1, columns - column);
      if (column == 0 && cuda::lane_index() % 4 == 0) {
        *reinterpret_cast<cuda::RowProbs*>(target + columns) = probs[half];
      }
    }
  }

  FULMEN_DEVICE void finish(const Sums<kConfig.width>& sums, const cuda::RowProbs (&probs)[2],
                            int column) const {
    const cuda::TileRows& rows = item_.rows;
    const HeadTensor& out = call_.out.tensor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= rows.count) continue;
      const cuda::TokenHead place = call_.place_of(rows, own_row(half), item_.kv_head);
      const cuda::RowEnd end = call_.end_of(rows, place.head, item_.kv_head, probs[half]);
      sums.store_row(half, end.factor,
                     out.at<float>(rows.batch, place.token, place.head) + column * out.dim_stride,
                     out.dim_stride, call_.out.head_dim - column);
      if (call_.lse.data != nullptr && column == 0 && cuda::lane_index() % 4 == 0) {
        call_.lse.at(rows.batch, place.token, place.head) = end.lse;
      }
    }
  }

  const cuda::PagedCall& call_;
  const cuda::WorkItem& item_;
  Mainloop<kConfig> mainloop_;
  int row_;  ///< The warp's first.
  cuda::ScoreScale scale_;
  cuda::Seen seen_;
};

__global__ void __launch_bounds__(kPanelThreads, kConfig.blocks)
    paged_kernel(const __grid_constant__ PagedArguments arguments) {
  if constexpr (cuda::has_products<float>()) {
    cuda::dynamic_shared<cuda::WorkLoop>().run(
        arguments.call, [&](const cuda::WorkItem& item) { PagedBlock(arguments, item).run(); });
  }
}

cuda::PagedPlan plan_of(const PagedAttentionParams& params, const cuda::Launch& launch) {
  return {params, kKeyShift, kConfig.blocks * launch.multiprocessors, {kConfig.own_rows()}};
}

cuda::PagedWorkspace workspace_of(const cuda::PagedPlan& plan, const ScoreModParams& mod_params) {
  return {plan, round_up(mod_params.value_dim, 4)};
}

std::size_t workspace_bytes(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                            const cuda::Launch& launch) {
  return workspace_of(plan_of(params, launch), mod_params).bytes;
}

void run(const PagedAttentionParams& params, const ScoreModParams& mod_params,
         const cuda::Launch& launch) {
  const cuda::PagedPlan plan = plan_of(params, launch);
  const auto shared =
      SharedPlan::of(kConfig, panels_of(params.problem.head_dim), sizeof(cuda::WorkLoop), launch);
  const PagedArguments arguments{{params, mod_params, plan, workspace_of(plan, mod_params)},
                                 shared.resident};
  cuda::launch_items<paged_kernel>(arguments, kPanelThreads, shared.bytes, launch);
}

}  // namespace

cuda::PagedKernel paged_kernels() { return {workspace_bytes, run}; }

}  // namespace fulmen::kernels::fp32
