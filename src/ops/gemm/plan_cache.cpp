#include "ops/gemm/plan_cache.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>

namespace fulmen::ops {
namespace {

/// All that a plan may depend on, as bytes. Structs are unpacked whole, so one that gains a member
/// doesn't compile until it is listed here.
class Key {
 public:
  Key(const kernels::GemmParams& params, const GemmDevice& device) {
    const auto& [batch, m, n, k, a, b, a_scale, b_scale, alpha, bias, activation, beta, c, out,
                 allow_tf32, batch_invariant, format, block_scales, groups, ends, sources, tokens,
                 knows_ends, gate, k_ends] = params;
    add_all(batch, m, n, k, a, b, a_scale, b_scale, alpha, bias, activation, beta, c, out,
            allow_tf32, batch_invariant, format, block_scales, groups, ends, sources, tokens,
            knows_ends, gate, k_ends);
    const auto& [sm90, multiprocessors, architecture, shared_bytes] = device;
    add_all(sm90, multiprocessors, architecture, shared_bytes);
  }

  [[nodiscard]] std::string_view bytes() const { return {bytes_.data(), size_}; }

 private:
  void add_all(const auto&... members) { (add(members), ...); }

  template <typename Number>
  requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  void add(Number number) {
    std::memcpy(&bytes_[size_], &number, sizeof number);
    size_ += sizeof number;
  }
  /// A plan asks only whether a tensor is there, and how it is aligned.
  void add(const void* address) {
    add_all(address != nullptr, static_cast<std::uint8_t>(std::bit_cast<std::uintptr_t>(address)));
  }
  void add(const kernels::Matrix& matrix) {
    const auto& [data, batch_stride, row_stride, column_stride, dtype] = matrix;
    add_all(data, batch_stride, row_stride, column_stride, dtype);
  }
  void add(const kernels::OperandScale& scale) {
    const auto& [values, value, batch_stride, row_stride, k_stride, blocked_rows] = scale;
    add_all(values, value, batch_stride, row_stride, k_stride, blocked_rows);
  }
  void add(const kernels::FormatTraits& format) {
    const auto& [name, storage, element, packing, group, scale_type] = format;
    add_all(storage, element, packing, group, scale_type);
  }
  void add(const kernels::IndexList& list) {
    const auto& [data, stride] = list;
    add_all(data, stride);
  }
  void add(const kernels::Gate& gate) {
    const auto& [slope, limit, offset, inverse_slope] = gate;
    add_all(slope, limit, offset);
  }

  std::array<char, sizeof(kernels::GemmParams) + sizeof(GemmDevice)> bytes_{};
  std::size_t size_ = 0;
};

struct Hash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
};

}  // namespace

GemmPlan cached_plan(const kernels::GemmParams& params, const GemmDevice& device) {
  constexpr std::size_t kMostPlans = 1024;
  thread_local std::unordered_map<std::string, GemmPlan, Hash, std::equal_to<>> plans;
  const Key key(params, device);
  if (const auto known = plans.find(key.bytes()); known != plans.end()) return known->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(key.bytes(), plan_gemm(params, device)).first->second;
}

}  // namespace fulmen::ops
