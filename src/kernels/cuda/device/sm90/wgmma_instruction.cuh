// The wgmma instruction, 64 rows by kN columns by 32 bytes of terms, for every width that is a
// multiple of 16.
//
// Inline PTX must spell out each accumulator register, so the lists are built by macros, each from
// the one before. Kernels use wgmma.cuh instead.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::sm90 {

template <typename T>
using SumOf = std::conditional_t<std::is_integral_v<T>, int, float>;

template <typename T>
struct WgmmaTypes;
template <>
struct WgmmaTypes<__half> {
  static constexpr char kName[] = "k16.f32.f16.f16";
};
template <>
struct WgmmaTypes<__nv_bfloat16> {
  static constexpr char kName[] = "k16.f32.bf16.bf16";
};
template <>
struct WgmmaTypes<__nv_fp8_e4m3> {
  static constexpr char kName[] = "k32.f32.e4m3.e4m3";
};
template <>
struct WgmmaTypes<float> {
  static constexpr char kName[] = "k8.f32.tf32.tf32";
};

/// The operands that say whether a and b are turned, which only 16-bit types have.
template <typename T, bool kTransposeA, bool kTransposeB>
struct WgmmaTransposes {
  static_assert(sizeof(T) == 2 || !(kTransposeA || kTransposeB));
  static constexpr char text(char character) { return sizeof(T) == 2 ? character : ' '; }
  static constexpr char kText[] = {text(','), text('0' + kTransposeA), text(','),
                                   text('0' + kTransposeB), 0};
};

/// d = a b, plus d if `add`. A descriptor stands for an operand in shared memory.
template <int kN>
struct Wgmma;

// clang-format off
#define FULMEN_BIND(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), \
                          C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define FULMEN_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FULMEN_NAMES_32 FULMEN_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FULMEN_NAMES_48 FULMEN_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FULMEN_NAMES_64 FULMEN_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FULMEN_NAMES_80 FULMEN_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FULMEN_NAMES_96 FULMEN_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FULMEN_NAMES_112 FULMEN_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FULMEN_NAMES_128 FULMEN_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FULMEN_NAMES_144 FULMEN_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FULMEN_NAMES_160 FULMEN_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FULMEN_NAMES_176 FULMEN_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FULMEN_NAMES_192 FULMEN_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FULMEN_NAMES_208 FULMEN_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FULMEN_NAMES_224 FULMEN_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FULMEN_NAMES_240 FULMEN_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FULMEN_NAMES_256 FULMEN_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define FULMEN_BIND_16(C) FULMEN_BIND(C, 0)
#define FULMEN_BIND_32(C) FULMEN_BIND_16(C), FULMEN_BIND(C, 8)
#define FULMEN_BIND_48(C) FULMEN_BIND_32(C), FULMEN_BIND(C, 16)
#define FULMEN_BIND_64(C) FULMEN_BIND_48(C), FULMEN_BIND(C, 24)
#define FULMEN_BIND_80(C) FULMEN_BIND_64(C), FULMEN_BIND(C, 32)
#define FULMEN_BIND_96(C) FULMEN_BIND_80(C), FULMEN_BIND(C, 40)
#define FULMEN_BIND_112(C) FULMEN_BIND_96(C), FULMEN_BIND(C, 48)
#define FULMEN_BIND_128(C) FULMEN_BIND_112(C), FULMEN_BIND(C, 56)
#define FULMEN_BIND_144(C) FULMEN_BIND_128(C), FULMEN_BIND(C, 64)
#define FULMEN_BIND_160(C) FULMEN_BIND_144(C), FULMEN_BIND(C, 72)
#define FULMEN_BIND_176(C) FULMEN_BIND_160(C), FULMEN_BIND(C, 80)
#define FULMEN_BIND_192(C) FULMEN_BIND_176(C), FULMEN_BIND(C, 88)
#define FULMEN_BIND_208(C) FULMEN_BIND_192(C), FULMEN_BIND(C, 96)
#define FULMEN_BIND_224(C) FULMEN_BIND_208(C), FULMEN_BIND(C, 104)
#define FULMEN_BIND_240(C) FULMEN_BIND_224(C), FULMEN_BIND(C, 112)
#define FULMEN_BIND_256(C) FULMEN_BIND_240(C), FULMEN_BIND(C, 120)

// The eight numbers are those of the asm operands that follow the accumulators.
#define FULMEN_WGMMA(N, TYPES, ADD, B, TURNS, A0, A1, A2, A3)                                      \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <typename T, bool kTransposeA, bool kTransposeB>                                                \
    static FULMEN_DEVICE void run(float (&d)[N / 2], std::uint64_t a, std::uint64_t b, bool add) { \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                  \
                   "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {" FULMEN_NAMES_##N         \
                   "}, %" #A0 ", %" #B ", p, 1, 1 %" #TURNS "; }"                                  \
                   : FULMEN_BIND_##N("+f")                                                         \
                   : "C"(WgmmaTypes<T>::kName), "r"(int{add}), "l"(b),                             \
                     "C"(WgmmaTransposes<T, kTransposeA, kTransposeB>::kText), "l"(a));                           \
    }                                                                                              \
    template <typename T, bool kTransposeA, bool kTransposeB>                                                \
    static FULMEN_DEVICE void run(int (&d)[N / 2], std::uint64_t a, std::uint64_t b, bool add) {   \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                  \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" FULMEN_NAMES_##N       \
                   "}, %" #TYPES ", %" #B ", p; }"                                                 \
                   : FULMEN_BIND_##N("+r") : "l"(a), "r"(int{add}), "l"(b));                       \
    }                                                                                              \
    template <typename T, bool kTransposeB>                                                             \
    static FULMEN_DEVICE void run(float (&d)[N / 2], const std::uint32_t* a, std::uint64_t b,      \
                                  bool add) {                                                      \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                  \
                   "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {" FULMEN_NAMES_##N         \
                   "}, {%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", p, 1, 1, %" #TURNS "; }"    \
                   : FULMEN_BIND_##N("+f")                                                         \
                   : "C"(WgmmaTypes<T>::kName), "r"(int{add}), "l"(b), "n"(int{kTransposeB}),           \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                  \
    }                                                                                              \
  };

FULMEN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
FULMEN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
FULMEN_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
FULMEN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
FULMEN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
FULMEN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
FULMEN_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
FULMEN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
FULMEN_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
FULMEN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
FULMEN_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
FULMEN_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
FULMEN_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
FULMEN_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
FULMEN_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
FULMEN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace fulmen::kernels::sm90
