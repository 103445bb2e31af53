// Compiles the vector routines for each instruction set, and picks one at run time.
//
// foreach_target.h includes this file again for each target. The choice is made here and not by
// Highway's dispatcher, which lives in libhwy: only Highway's headers are needed.
#include "kernels/cpu/simd/isa.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <string>
#include <vector>

#include "fulmen/error.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/isa.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/epilogue-inl.h"
#include "kernels/cpu/simd/fp4-inl.h"
#include "kernels/cpu/simd/gemv-inl.h"
#include "kernels/cpu/simd/integers-inl.h"
#include "kernels/cpu/simd/matmul-inl.h"
#include "kernels/cpu/simd/scattered-inl.h"
#include "kernels/cpu/simd/score_mod-inl.h"
#include "kernels/cpu/simd/softmax-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

namespace fulmen::kernels::cpu::HWY_NAMESPACE {

constexpr Isa kIsa{
    .name = kIsaName,
    .lanes = kLanes,
    .load = load_elements,
    .load_rows = load_rows,
    .load_fp4 = load_fp4,
    .load_integers = load_integers,
    .arrange_for_integers = arrange_for_integers,
    .store = store_elements,
    .add = add_to_elements,
    .transpose = transpose,
    .dot = dot,
    .multiply = multiply<false>,
    .dot_scattered = dot_scattered,
    .add_scattered = add_scattered,
    .dot_streamed = stream<true>,
    .dot_fp4 = dot_fp4,
    .dot_integers = dot_integers,
    .add_streamed = stream<false>,
    .multiply_add = multiply_add,
    .activate = activate,
    .softmax_step = softmax_step,
    .softmax_backward = softmax_backward,
    .modify_scores = modify_scores,
    .dropout_factors = dropout_factors,
};

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace fulmen::kernels::cpu {
namespace {

#if HWY_TARGETS & HWY_AVX3
constexpr Isa with_bf16_pairs(const char* name, void (*multiply)(const Product&)) {
  Isa isa = N_AVX3::kIsa;
  isa.name = name;
  isa.multiply_bf16_pairs = multiply;
  return isa;
}
constexpr Isa kAvx512Bf16 = with_bf16_pairs("AVX512_BF16", N_AVX3::multiply<true>);
constexpr Isa kAmx = with_bf16_pairs("AMX", multiply_with_amx);
#endif

std::vector<const Isa*> detect_isas() {
  std::vector<const Isa*> isas;
#if HWY_TARGETS & HWY_AVX2
  __builtin_cpu_init();
  // Every CPU with these also has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
#if HWY_TARGETS & HWY_AVX3
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    isas.push_back(&N_AVX3::kIsa);
    // AMD's dot instruction does twice the work of an FMA in the same time, and Intel's no more.
    if (__builtin_cpu_supports("avx512bf16")) {
      isas.insert(__builtin_cpu_is("amd") ? isas.begin() : isas.end(), &kAvx512Bf16);
    }
    if (enable_amx()) isas.insert(isas.begin(), &kAmx);
  }
#endif
  if (avx2 && HWY_STATIC_TARGET != HWY_AVX2) isas.push_back(&N_AVX2::kIsa);
#endif
  isas.push_back(&HWY_STATIC_DISPATCH(kIsa));
  return isas;
}

std::atomic<const Isa*>& chosen_isa() {
  static constinit std::atomic<const Isa*> chosen = nullptr;
  return chosen;
}

}  // namespace

std::span<const Isa* const> supported_isas() {
  static const std::vector<const Isa*> isas = detect_isas();
  return isas;
}

const Isa& find_isa(std::string_view name) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  std::string allowed;
  for (const Isa* isa : supported_isas()) {
    if (std::ranges::equal(name, std::string_view(isa->name), {}, lower, lower)) return *isa;
    allowed += allowed.empty() ? "" : ", ";
    allowed += isa->name;
  }
  throw Error(Error::Kind::kValue, "FULMEN_CPU_ISA is \"" + std::string(name) +
                                       "\"; on this CPU it must be one of: " + allowed);
}

const Isa& current_isa() {
  if (chosen_isa() == nullptr) {
    const char* name = std::getenv("FULMEN_CPU_ISA");
    use_isa(name != nullptr && *name != '\0' ? find_isa(name) : *supported_isas().front());
  }
  return *chosen_isa();
}

void use_isa(const Isa& isa) { chosen_isa() = &isa; }

const char* instruction_set() { return current_isa().name; }

}  // namespace fulmen::kernels::cpu
#endif
