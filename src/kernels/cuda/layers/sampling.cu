// Chooses a token from each row of logits, one block for each row. A greedy row is read once.
#include <limits>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/block_search.cuh"
#include "kernels/cuda/layers/layers.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = BlockSearch::kThreads;

/// What the likeliest token weighs. The masses of 2^24 tokens fit in 63 bits.
constexpr float kWholeMass = 0x1p38F;

struct SamplingArguments {
  SamplingParams params;
  float* saved;  ///< [rows, vocabulary], for logits that are scored after they were adjusted.
};

struct Weigher {
  float largest;
  float rate;

  FULMEN_DEVICE Weigher(float largest_logit, float temperature)
      : largest(largest_logit), rate(fminf(kLog2E / temperature, kLargestFloat)) {}

  FULMEN_DEVICE Mass operator()(float logit) const {
    return __float2ull_rn(fast_exp2((logit - largest) * rate) * kWholeMass);
  }

 private:
  static constexpr float kLargestFloat = std::numeric_limits<float>::max();
};

class RowSampler {
 public:
  FULMEN_DEVICE RowSampler(const SamplingArguments& arguments, BlockSearch::Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        row_(static_cast<int>(blockIdx.x)),
        settings_(params_.settings[row_]),
        logits_(params_.logits + std::int64_t{row_} * params_.vocabulary),
        search_(logits_, params_.vocabulary, shared) {}

  FULMEN_DEVICE void run() const {
    const bool scores = settings_.top_logprobs >= 0;
    const float log_total = scores ? score() : 0.0F;
    const bool draws = settings_.given == kNoToken;
    const float* unchanged =
        scores && draws && adjustment_run(params_, settings_).size() > 0 ? save_logits() : logits_;
    int token = kNoToken;
    if (isfinite(log_total)) {
      token = draws ? choose() : clamped(settings_.given, 0, params_.vocabulary - 1);
    }
    if (threadIdx.x != 0) return;
    params_.tokens[row_] = token;
    if (scores && token != kNoToken) params_.logprobs[row_] = unchanged[token] - log_total;
  }

 private:
  /// Lists the likeliest tokens, and gives the log of the softmax's sum, which may not be finite.
  FULMEN_DEVICE float score() const {
    Rank own = search_.own_best();
    Rank best = search_.best_of(own);
    if (!isfinite(best.value())) return best.value();
    const Weigher weigh(best.value(), 1.0F);
    Mass mass = 0;
    search_.for_each([&](int, float logit) { mass += weigh(logit); });
    const float log_total = best.value() + logf(static_cast<float>(search_.sum(mass)) / kWholeMass);

    const int count = min(settings_.top_logprobs, params_.top_width);
    for (int i = 0; i < count; ++i) {
      if (i > 0) best = search_.best_of(own);
      if (own.bits != best.bits) continue;
      const std::int64_t place = std::int64_t{row_} * params_.top_width + i;
      params_.top_tokens[place] = best.index();
      params_.top_logprobs[place] = best.value() - log_total;
      if (i + 1 < count) own = search_.own_best({best.bits - 1});
    }
    return log_total;
  }

  FULMEN_DEVICE const float* save_logits() const {
    float* saved = arguments_.saved + std::int64_t{row_} * params_.vocabulary;
    search_.for_each([&](int token, float logit) { saved[token] = logit; });
    return saved;
  }

  FULMEN_DEVICE void adjust() const {
    if (const std::uint32_t* mask = mask_of(params_, settings_)) {
      search_.for_each([&](int token, float) {
        if (!is_allowed(mask, token)) logits_[token] = -kInfinity;
      });
    }
    __syncthreads();
    const Range run = adjustment_run(params_, settings_);
    for (int i = run.begin + static_cast<int>(threadIdx.x); i < run.end; i += kThreads) {
      const TokenAdjustment entry = params_.adjustments[i];
      if (entry.token < 0 || entry.token >= params_.vocabulary) continue;
      logits_[entry.token] = adjusted_logit(logits_[entry.token], entry, settings_);
    }
    __syncthreads();
  }

  FULMEN_DEVICE int choose() const {
    adjust();
    const Rank best = search_.best_of(search_.own_best());
    if (!isfinite(best.value())) return kNoToken;
    return settings_.temperature > 0.0F ? draw(Weigher(best.value(), settings_.temperature))
                                        : best.index();
  }

  FULMEN_DEVICE int draw(Weigher weigh) const {
    Key least = 0;
    if (settings_.top_k > 0 && settings_.top_k < params_.vocabulary) {
      least = search_.edge(
          least, [](float) { return Mass{1}; },
          [&](Mass) { return static_cast<Mass>(settings_.top_k); });
    }
    if (settings_.top_p < 1.0F) {
      least = search_.edge(least, weigh, [&](Mass total) {
        const double share = fmaxf(settings_.top_p, 0.0F);
        return clamped(static_cast<Mass>(ceil(share * static_cast<double>(total))), Mass{1}, total);
      });
    }
    const Mass least_mass = __float2ull_rn(fminf(settings_.min_p, 1.0F) * kWholeMass);
    return search_.first_reaching(
        [&](float logit) {
          const Mass mass = key_of(logit) >= least ? weigh(logit) : 0;
          return mass >= least_mass ? mass : 0;
        },
        [&](Mass total) {
          return static_cast<Mass>(uniform_number(settings_) * static_cast<double>(total)) + 1;
        });
  }

  const SamplingArguments& arguments_;
  const SamplingParams& params_;
  int row_;
  const SamplingRow& settings_;
  float* logits_;
  BlockSearch search_;
};

__global__ void __launch_bounds__(kThreads)
    sampling_kernel(const __grid_constant__ SamplingArguments arguments) {
  __shared__ BlockSearch::Shared shared;
  pdl_wait();
  RowSampler(arguments, shared).run();
}

}  // namespace

std::size_t sampling_workspace(const SamplingParams& params) {
  return params.adjustment_count > 0 ? sizeof(float) * params.rows * params.vocabulary : 0;
}

void sample(const SamplingParams& params, void* workspace, const Launch& launch) {
  launch_kernel<sampling_kernel>(SamplingArguments{params, static_cast<float*>(workspace)},
                                 {params.rows, kThreads}, launch, "sample");
}

}  // namespace fulmen::kernels::cuda
