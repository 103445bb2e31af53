// Chooses a token from each row of logits, one cluster for each row. A greedy row is read once.
#include <bit>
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
  BlockSearch::Slices slices;
  int block_bits;  ///< The logarithm of its blocks.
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
        row_(static_cast<int>(blockIdx.x) >> arguments.block_bits),
        settings_(params_.settings[row_]),
        logits_(params_.logits + std::int64_t{row_} * params_.vocabulary),
        search_(logits_, arguments.slices, shared) {}

  FULMEN_DEVICE void run() const {
    const bool scores = settings_.top_logprobs >= 0;
    const bool draws = settings_.given == kNoToken;
    if (scores && draws && settings_.scores_processed != 0) {
      const int token = choose<true>();
      return finish(token, logits_, token != kNoToken ? score() : 0.0F);
    }
    const float log_total = scores ? score() : 0.0F;
    const float* unchanged =
        scores && draws && adjustment_run(params_, settings_).size() > 0 ? save_logits() : logits_;
    int token = kNoToken;
    if (isfinite(log_total)) {
      token = draws ? choose<false>() : clamped(settings_.given, 0, params_.vocabulary - 1);
    }
    finish(token, unchanged, log_total);
  }

 private:
  FULMEN_DEVICE void finish(int token, const float* scored, float log_total) const {
    search_.leave();
    if (threadIdx.x != 0 || !search_.owns(max(token, 0))) return;
    store_token(params_, row_, token);
    if (settings_.top_logprobs < 0 || token == kNoToken) return;
    params_.logprobs[row_] = scored[token] - log_total;
  }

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
    __shared__ bool is_counted[Uncounted::kLongest];
    const Uncounted uncounted(params_, settings_);
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < uncounted.size()) is_counted[thread] = false;
    if (const std::uint32_t* mask = mask_of(params_, settings_)) {
      search_.for_each([&](int token, float) {
        if (!is_allowed(mask, token)) logits_[token] = -kInfinity;
      });
    }
    __syncthreads();
    const Range run = adjustment_run(params_, settings_);
    for (int i = run.begin + thread; i < run.end; i += kThreads) {
      TokenAdjustment entry = params_.adjustments[i];
      if (!search_.owns(entry.token)) continue;
      uncounted.count(entry, is_counted);
      logits_[entry.token] = adjusted_logit(logits_[entry.token], entry, settings_);
    }
    __syncthreads();
    if (thread < uncounted.size() && !is_counted[thread]) {
      const TokenAdjustment entry = uncounted.new_entry(thread);
      if (entry.times_generated > 0 && search_.owns(entry.token))
        logits_[entry.token] = adjusted_logit(logits_[entry.token], entry, settings_);
    }
    __syncthreads();
  }

  /// With kProcesses, it leaves the logits that the token was drawn by.
  template <bool kProcesses>
  FULMEN_DEVICE int choose() const {
    adjust();
    const Rank best = search_.best_of(search_.own_best());
    if (!isfinite(best.value())) return kNoToken;
    return settings_.temperature > 0.0F
               ? draw<kProcesses>(Weigher(best.value(), settings_.temperature))
               : best.index();
  }

  template <bool kProcesses>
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
    const auto is_kept = [&](float logit) {
      return key_of(logit) >= least && weigh(logit) >= least_mass;
    };
    const int token = search_.first_reaching(
        [&](float logit) { return is_kept(logit) ? weigh(logit) : 0; },
        [&](Mass total) {
          return static_cast<Mass>(uniform_number(settings_) * static_cast<double>(total)) + 1;
        });
    if (!kProcesses) return token;
    __syncthreads();
    search_.for_each([&](int index, float logit) {
      const float gap = logit - weigh.largest;
      logits_[index] = !is_kept(logit) ? -kInfinity
                       : gap < 0.0F    ? gap / settings_.temperature
                                       : gap;
    });
    __syncthreads();
    return token;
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
  pdl_trigger();
  RowSampler(arguments, shared).run();
}

/// One multiprocessor reads slowly, so few rows are cut up. A block fills one, and clusters can't
/// use them all.
int blocks_for_row(const SamplingParams& params, const Launch& launch) {
  constexpr int kLargestCluster = 8;
  constexpr int kLeastSlice = 4 * kThreads;
  const int most =
      min(launch.multiprocessors * 7 / 8 / params.rows, params.vocabulary / kLeastSlice);
  if (launch.architecture < 90) return 1;
  return static_cast<int>(std::bit_floor<unsigned>(clamped(most, 1, kLargestCluster)));
}

}  // namespace

std::size_t sampling_workspace(const SamplingParams& params) {
  return params.adjustment_count > 0 ? sizeof(float) * params.rows * params.vocabulary : 0;
}

void sample(const SamplingParams& params, void* workspace, const Launch& launch) {
  const int blocks = blocks_for_row(params, launch);
  const BlockSearch::Slices slices{params.vocabulary, blocks, ceil_div(params.vocabulary, blocks)};
  launch_kernel<sampling_kernel>(SamplingArguments{params, static_cast<float*>(workspace), slices,
                                                   std::countr_zero<unsigned>(blocks)},
                                 {params.rows * blocks, kThreads, 0, blocks}, launch, "sample");
}

}  // namespace fulmen::kernels::cuda
