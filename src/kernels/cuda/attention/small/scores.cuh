// From a warp's raw products to final scores, when each query may belong to another head.
//
// The tiles are too small to repay ScoreMod's staging of a bias or a mask, so each lane reads its
// own elements straight from memory.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/cuda/attention/score_mod/arithmetic.cuh"
#include "kernels/cuda/attention/small/slabs.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace fulmen::kernels::small {

/// What both passes know of a call.
struct Call {
  AttentionProblem problem;
  ScoreModParams mod_params;
  Vectors q, k, v;
  PackedRows rows;
  Sequence alike;  ///< Every sequence, unless each has a q_offset of its own.

  template <typename Params>
  Call(const Params& params, const ScoreModParams& mod)
      : problem(params.problem),
        mod_params(mod),
        q(params.q),
        k(params.k),
        v(params.v),
        rows(packed_rows(problem, mod)),
        alike(problem.q_offsets.data == nullptr ? sequence_at(problem, 0) : Sequence{}) {}

  FULMEN_DEVICE Sequence sequence(int batch) const {
    Sequence own{batch, 0, problem.q_rows, 0, problem.k_rows, alike.low, alike.high};
    if (problem.q_offsets.data != nullptr) {
      const Sequence shifted = sequence_at(problem, batch);
      own.low = cuda::uniform(shifted.low), own.high = cuda::uniform(shifted.high);
    }
    return own;
  }

  /// Starts the copy of `slabs` of keys from `first` on, and after them as many of values. Those
  /// outside `seen` become zeros.
  template <typename Copy>
  FULMEN_DEVICE void copy_keys(int batch, int kv_head, int first, int slabs, Range seen,
                               std::uint32_t target, int warp) const {
    Copy::for_own_rows(slabs * kSlabRows, warp, [&](int row, unsigned offset) {
      const bool present = first + row >= seen.begin && first + row < seen.end;
      Copy::copy(target + offset, k.at(batch, first + row, kv_head), problem.head_dim, present);
      Copy::copy(target + slabs * Copy::Tile::kBytes + offset, v.at(batch, first + row, kv_head),
                 mod_params.value_dim, present);
    });
  }
};

/// 16 rows by a step of keys, or when kTransposed 16 keys by a step of rows.
template <bool kTransposed>
class ScoreTile {
 public:
  using Scores = Accumulator<kStep>;
  using Dropped = cuda::DroppedScores<kStep, kTransposed>;

  /// A step's bias, or else its mask, as memory holds it.
  struct Fetched {
    std::uint32_t bits[Scores::kSize];
  };

  FULMEN_DEVICE ScoreTile(const Call& call, const Sequence& sequence, int kv_head, int row, int key)
      : call_(call),
        mod_params_(call.mod_params),
        sequence_(sequence),
        first_head_(kv_head * call.rows.group()),
        row_(row),
        key_(key) {}

  /// Comes before the wait for the step's operands, which then hides these loads too.
  FULMEN_DEVICE void fetch(Fetched& fetched) const {
    const ScoreTensor& bias = mod_params_.bias;
    if (!bias.present()) {
      if (mod_params_.mask.present()) load<std::uint8_t>(mod_params_.mask, fetched);
    } else if (bias.dtype == DType::kFloat32) {
      load<std::uint32_t>(bias, fetched);
    } else {
      load<std::uint16_t>(bias, fetched);
    }
  }

  /// Applies the scale and all score modifiers. A softcap's derivative goes to chain(i, factor).
  template <typename Chain>
  FULMEN_DEVICE void modify(Scores& scores, Fetched& fetched, const Chain& chain) const {
    float scale = call_.problem.scale;
    if (mod_params_.softcap > 0) {
      const float cap = cuda::bounded_softcap(mod_params_);
      cuda::take_tanh<false>(scores,
                             clamped(scale * cuda::fast_reciprocal(cap), -FLT_MAX, FLT_MAX));
      for_each([&](int i) { chain(i, cuda::tanh_slope(scores[i])); });
      scale = cap;
    }
    const auto add = [&](const auto& term) {
      for_each([&](int i) { scores[i] = fmaf(scores[i], scale, term(i)); });
      scale = 1.0F;
    };
    const ScoreTensor& bias = mod_params_.bias;
    if (bias.present()) {
      if (bias.dtype == DType::kFloat16) {
        add([&](int i) { return cuda::unpack_pair<__half>(fetched.bits[i]).x; });
      } else {
        const int shift = bias.dtype == DType::kFloat32 ? 0 : 16;
        add([&](int i) { return __uint_as_float(fetched.bits[i] << shift); });
      }
      if (mod_params_.mask.present()) load<std::uint8_t>(mod_params_.mask, fetched);
    }
    if (mod_params_.alibi_slopes.present()) {
      const HeadValues& slopes = mod_params_.alibi_slopes;
      const auto origin =
          AlibiOrigin::at(first_position(call_.problem, sequence_, sequence_.batch));
      add([&](int i) {
        const auto [token, member] = query_at(i);
        const float slope = -cuda::load_float(slopes.data, slopes.dtype,
                                              slopes.offset(sequence_.batch, first_head_ + member));
        const auto distance = static_cast<float>(abs(origin.near + token - key_at(i)));
        return fmaf(distance, slope, slope * origin.beyond);
      });
    }
    cuda::finalise_scores(scores, scale);
    if (mod_params_.mask.present()) {
      for_each([&](int i) { scores[i] = fetched.bits[i] != 0 ? scores[i] : -cuda::kInfinity; });
    }
  }

  /// After `modify`: whether the mask leaves nothing. Such keys and values may hold anything.
  FULMEN_DEVICE bool is_masked_out(const Fetched& fetched) const {
    if (!mod_params_.mask.present()) return false;
    std::uint32_t kept = 0;
#pragma unroll
    for (const std::uint32_t bits : fetched.bits) kept |= bits;
    return !cuda::any_lane(kept != 0);
  }

  /// Hides what causality, a window or the sequence's end hides.
  FULMEN_DEVICE void hide(Scores& scores) const {
    for_each([&](int i) {
      const int token = query_at(i).token;
      const int key = key_at(i);
      const Range seen = kTransposed ? sequence_.queries_seeing_any({key, key + 1})
                                     : sequence_.keys_seen_by_any({token, token + 1});
      const int size = kTransposed && key >= sequence_.k_len ? 0 : seen.size();
      const auto place = static_cast<unsigned>((kTransposed ? token : key) - seen.begin);
      scores[i] = place < static_cast<unsigned>(size) ? scores[i] : -cuda::kInfinity;
    });
  }

  /// Each eight lanes draw for one square of 16 by 16.
  FULMEN_DEVICE Dropped dropped() const {
    const int skipped = kTransposed ? cuda::lane_index() / 8 * kSlabRows : 0;
    const auto [token, member] = call_.rows.at(row_ + skipped);
    const DropoutPlan& dropout = mod_params_.dropout;
    const std::uint32_t cell =
        Dropped::own_cell(dropout.stream(sequence_.batch, first_head_ + member), dropout.threshold,
                          token - skipped, key_, 0);
    Dropped bits;
    bits.gather(0, [&](int lane) { return __shfl_sync(cuda::kWholeWarp, cell, lane); });
    return bits;
  }

 private:
  /// Transposed, a lane has eight queries, whose places are cheaper to work out again than to keep.
  template <typename Visit>
  FULMEN_DEVICE void for_each(const Visit& visit) const {
    lane_ = kTransposed ? static_cast<int>(cuda::fresh_lane()) : cuda::lane_index();
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) visit(i);
  }

  FULMEN_DEVICE int offset_of(int i, bool along_columns) const {
    return along_columns ? cuda::fragment_column(lane_, i)
                         : cuda::fragment_row(lane_, cuda::fragment_half(i));
  }

  /// Padding acts as the last token, so that it never needs the slow softmax by itself.
  FULMEN_DEVICE PackedRows::Place query_at(int i) const {
    const auto [token, member] = call_.rows.at(row_ + offset_of(i, kTransposed));
    return {min(token, sequence_.q_len - 1), member};
  }
  FULMEN_DEVICE int key_at(int i) const { return key_ + offset_of(i, !kTransposed); }

  template <typename Element>
  FULMEN_DEVICE void load(const ScoreTensor& tensor, Fetched& fetched) const {
    const Element* plane = static_cast<const Element*>(tensor.data) +
                           tensor.offset(sequence_.batch, first_head_, 0, 0);
    // Offsets in a plane are `narrow`.
    const auto head_stride = static_cast<int>(tensor.head_stride);
    const auto query_stride = static_cast<int>(tensor.query_stride);
    const auto key_stride = static_cast<int>(tensor.key_stride);
    for_each([&](int i) {
      const auto [token, member] = query_at(i);
      fetched.bits[i] = plane[member * head_stride + token * query_stride +
                              min(key_at(i), sequence_.k_len - 1) * key_stride];
    });
  }

  const Call& call_;
  const ScoreModParams& mod_params_;
  const Sequence& sequence_;
  int first_head_;
  int row_, key_;
  mutable int lane_;
};

}  // namespace fulmen::kernels::small
