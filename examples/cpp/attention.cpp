// Causal attention on the CPU. With equal keys, each query averages the values up to its own.
#include <fulmen/attention.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 128;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadDim = 64;
constexpr std::int64_t kTokenSize = kHeads * kHeadDim;

// On a GPU, pass device memory, a 16-bit dtype and fulmen::Device::cuda() instead.
fulmen::TensorView view_of(std::vector<float>& values) {
  return fulmen::TensorView::contiguous(values.data(), fulmen::DType::kFloat32,
                                        {1, kTokens, kHeads, kHeadDim});
}

}  // namespace

int main() {
  std::vector<float> q(kTokens * kTokenSize, 1.0F);
  std::vector<float> k(q.size(), 1.0F);
  std::vector<float> out(q.size());
  std::vector<float> v;
  for (std::int64_t token = 0; token < kTokens; ++token) {
    v.insert(v.end(), kTokenSize, static_cast<float>(token));
  }

  fulmen::AttentionOptions options;
  options.causal = true;
  try {
    fulmen::attention(view_of(q), view_of(k), view_of(v), view_of(out), std::nullopt, options);
  } catch (const fulmen::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }

  const float mean = (kTokens - 1) / 2.0F;
  std::printf("Fulmen %s: the last query gives %.3f, and the values' mean is %.3f\n",
              fulmen::version(), out.back(), mean);
  return std::abs(out.back() - mean) < 1e-3F ? 0 : 1;
}
