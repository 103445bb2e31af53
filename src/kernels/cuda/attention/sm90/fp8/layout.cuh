// What the FP8 forward kernel's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/attention/sm90/fp8/config.h"
#include "kernels/cuda/attention/sm90/fp8/probabilities.cuh"
#include "kernels/cuda/attention/sm90/fp8/promoted_accumulator.cuh"
#include "kernels/cuda/attention/sm90/fp8/value_panels.h"
#include "kernels/cuda/attention/sm90/kv_block_iterator.cuh"

namespace fulmen::kernels::sm90::fp8 {

struct Arguments {
  CUtensorMap q, k, out_map;
  QueryWork work;
  ValuePanels panels;
  const std::byte* values;
  HeadValues q_scale, k_scale, v_scale, sinks;
  cuda::RowSink out;
  RowTensor lse;
  bool out_by_tma;
};

/// The numbers of a tile's head.
struct HeadNumbers {
  float score_scale = 0.0F;
  float value_scale = 0.0F;
  float sink = -cuda::kInfinity;
};

template <Config kConfig>
struct Shared {
  static constexpr int kWarps = 4 * kConfig.groups;
  using ValueBlock = SharedTile<__nv_fp8_e4m3, kConfig.head_dim, kConfig.keys / 2, kPanelKeys / 2>;
  static_assert(ValueBlock::kPanels <= ValuePanels::kZeroPanels);

  GroupBuffers<Fp8Tile<kGroupRows, kConfig.head_dim>, kConfig.groups, kConfig.q_stages> q;
  Fp8Tile<kConfig.keys, kConfig.head_dim> k[kConfig.k_stages];
  ValueBlock v[kConfig.v_stages];
  typename PromotedAccumulator<kConfig.head_dim>::Buffer out[kWarps];

  QueryQueue queue;
  HeadNumbers heads[QueryQueue::kStages];  ///< Come and go with the queue's tiles.
  Pipeline<kConfig.q_stages> q_pipelines[kConfig.groups];
  Pipeline<kConfig.k_stages> k_pipeline;
  Pipeline<kConfig.v_stages> v_pipeline;
};

}  // namespace fulmen::kernels::sm90::fp8
