// What the forward kernel's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/attention/sm90/forward/config.h"
#include "kernels/cuda/attention/sm90/mod_kv_block_iterator.cuh"

namespace fulmen::kernels::sm90 {

template <ScoreClass kClass>
struct ForwardArguments {
  CUtensorMap q, k, v, out_map;
  QueryWorkFor<kClass> work;
  HeadValues sinks;
  cuda::RowSink out;
  RowTensor lse;
  bool out_by_tma;
  cuda::SingleOption sole;
};

template <typename T, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kWarps = 4 * kConfig.groups;
  using Block = SharedTile<T, kConfig.keys, kConfig.head_dim>;

  GroupBuffers<SharedTile<T, kGroupRows, kConfig.head_dim>, kConfig.groups, kConfig.q_stages> q;
  Block k[kConfig.k_stages];
  Block v[kConfig.v_stages];
  SharedTile<T, 16, kConfig.staged_columns()> out[kWarps][kConfig.staging_buffers];
  Optional<has_score_mod(kConfig.scores),
           cuda::ScoreMod<kConfig.keys, false, kConfig.scores>[kWarps]>
      mod;

  QueryQueue queue;
  Pipeline<kConfig.q_stages> q_pipelines[kConfig.groups];
  Pipeline<kConfig.k_stages> k_pipeline;
  Pipeline<kConfig.v_stages> v_pipeline;
};

}  // namespace fulmen::kernels::sm90
