// Adds up the sums of a small-M kernel's cluster, and finishes and stores them.
//
// A lane has four columns, and a warp one row at a time. Nothing hides this work, so all that
// doesn't need the sums is done before they are there.
#pragma once

#include "kernels/cuda/gemm/sm90/small_m/layout.cuh"

namespace fulmen::kernels::sm90 {

template <typename Shared>
class SmallMEpilogue {
 public:
  FULMEN_DEVICE SmallMEpilogue(const SmallMArguments& arguments, Shared& shared,
                               const SmallMWork& work, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        tile_(work.tile),
        first_token_(warp * arguments.splits + work.split) {
    // With kSwiglu the upper half of the warp has what the gates of the lower half multiply.
    const int lane = cuda::lane_index();
    const int row = panel_row(params_, tile_.column, lane / 16, 2) + lane % 16 * 4;
    column_ = gates() && lane >= 16 ? params_.n : row;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scale_bias_[i] = cuda::ScaleBias::of(params_, tile_.group, min(row + i, params_.n - 1));
    }
  }

  FULMEN_DEVICE void run() const {
    const int first_row = tile_.rows.begin;
    const int tokens = min(tile_.rows.end - first_row, int{Shared::kTokens});
    const int count = params_.out_columns() - column_;
    if (Shared::kTokens > 16 && is_plain()) {
      if (params_.out.dtype == DType::kBFloat16) return run_plain<__nv_bfloat16>(tokens, count);
      if (params_.out.dtype == DType::kFloat16) return run_plain<__half>(tokens, count);
    }
#pragma unroll 1
    for (int token = first_token_; token < tokens; token += 8 * arguments_.splits) {
      const int row = first_row + token;
      const float factor = cuda::row_scale(params_, tile_.group, row);
      const Four<Value> sums = add_up(token);
      if (std::is_integral_v<Value> && params_.out.dtype == DType::kInt32) {
        store(sums, row, count);
        continue;
      }
      Four<float> x = with_scale_bias(sums, factor);
      if (params_.activation != Activation::kNone) activate(x);
      if (params_.c.data != nullptr) add_c(x, row, count);
      if (params_.out.dtype == DType::kBFloat16) {
        store(x.template as<__nv_bfloat16>(), row, count);
      } else if (params_.out.dtype == DType::kFloat16) {
        store(x.template as<__half>(), row, count);
      } else {
        store(x, row, count);
      }
    }
  }

 private:
  using Value = typename Shared::Value;

  template <typename Element>
  struct alignas(4 * sizeof(Element)) Four {
    Element at[4];

    template <typename Other>
    FULMEN_DEVICE Four<Other> as() const {
      return {{Other(at[0]), Other(at[1]), Other(at[2]), Other(at[3])}};
    }
  };

  FULMEN_DEVICE bool gates() const { return params_.activation == Activation::kSwiglu; }

  FULMEN_DEVICE bool is_plain() const {
    return arguments_.out_in_fours && params_.activation == Activation::kNone &&
           params_.c.data == nullptr && params_.a_scale.values == nullptr;
  }

  /// The same with no branch on an option, which is most of the time of a row.
  template <typename Element>
  FULMEN_DEVICE void run_plain(int tokens, int count) const {
    const Matrix& out = params_.out;
    const float factor = cuda::row_scale(params_, 0, 0);
    const int step = 8 * arguments_.splits;
    Element* target = static_cast<Element*>(out.data) +
                      out.offset(tile_.group, tile_.rows.begin + first_token_, column_);
#pragma unroll 1
    for (int token = first_token_; token < tokens; token += step, target += step * out.row_stride) {
      const Four<Element> x = with_scale_bias(add_up(token), factor).template as<Element>();
      if (count > 0) *reinterpret_cast<Four<Element>*>(target) = x;
    }
  }

  FULMEN_DEVICE Four<float> with_scale_bias(const Four<Value>& sums, float factor) const {
    Four<float> x;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x.at[i] = scale_bias_[i].apply(static_cast<float>(sums.at[i]), factor);
    return x;
  }

  FULMEN_DEVICE Four<Value> add_up(int token) const {
    const Value* own = &shared_.sums[token][4 * cuda::lane_index()];
    if (arguments_.splits == 1) return *reinterpret_cast<const Four<Value>*>(own);
    Four<Value> total{};
#pragma unroll 1
    for (int first = 0; first < arguments_.splits; first += 4) {
      uint4 parts[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        parts[i] = load_from_block(own, first + i, first + i < arguments_.splits);
#pragma unroll
      for (int i = 0; i < 16; ++i) total.at[i % 4] += reinterpret_cast<const Value*>(parts)[i];
    }
    return total;
  }

  FULMEN_DEVICE void activate(Four<float>& x) const {
    if (Shared::kDequantizes && !params_.gate.is_plain()) {
      for (float& value : x.at) {
        float up = value;
        params_.gate.prepare(value, up);
        if (cuda::lane_index() >= 16) value = up;
      }
    }
    const Four<float> plain = x;
    cuda::activate(params_.activation, x.at);
    if (!gates()) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x.at[i] = __fmul_rn(x.at[i], __shfl_xor_sync(cuda::kWholeWarp, plain.at[i], 16));
    }
  }

  FULMEN_DEVICE void add_c(Four<float>& x, int row, int count) const {
    if (count <= 0) return;
    const Matrix& c = params_.c;
    const auto add = [&]<typename Element>(const Element* data) {
      data += c.offset(tile_.group, row, column_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Element value = data[min(i, count - 1) * c.column_stride];
        x.at[i] = fmaf(params_.beta, static_cast<float>(value), x.at[i]);
      }
    };
    if (c.dtype == DType::kFloat32) return add(static_cast<const float*>(c.data));
    if (c.dtype == DType::kFloat16) return add(static_cast<const __half*>(c.data));
    add(static_cast<const __nv_bfloat16*>(c.data));
  }

  template <typename Element>
  FULMEN_DEVICE void store(const Four<Element>& x, int row, int count) const {
    const Matrix& out = params_.out;
    Element* target = static_cast<Element*>(out.data) + out.offset(tile_.group, row, column_);
    if (arguments_.out_in_fours) {
      if (count > 0) *reinterpret_cast<Four<Element>*>(target) = x;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) target[i * out.column_stride] = x.at[i];
    }
  }

  const SmallMArguments& arguments_;
  const WeightGemmParams& params_;
  Shared& shared_;
  cuda::GroupTile tile_;
  int first_token_;
  int column_;  ///< The lane's first, of the result.
  cuda::ScaleBias scale_bias_[4];
};

}  // namespace fulmen::kernels::sm90
