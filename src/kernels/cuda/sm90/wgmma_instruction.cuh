// The wgmma instruction, m64 x kN x k16 with fp32 sums, for every width that is a multiple of 16.
//
// Inline PTX must spell out each accumulator register, so the lists are built by macros, each from
// the one before. Kernels use wgmma.cuh instead.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/numeric.cuh"

namespace fulmen::kernels::sm90 {

template <typename T>
struct WgmmaTypes;
template <>
struct WgmmaTypes<__half> {
  static constexpr char kName[] = "f16.f16";
};
template <>
struct WgmmaTypes<__nv_bfloat16> {
  static constexpr char kName[] = "bf16.bf16";
};

/// d = a b, plus d if `add`. A descriptor stands for an operand in shared memory.
template <int kN>
struct Wgmma;

// clang-format off
#define FULMEN_BIND(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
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
#define FULMEN_BIND_16 FULMEN_BIND(0)
#define FULMEN_BIND_32 FULMEN_BIND_16, FULMEN_BIND(8)
#define FULMEN_BIND_48 FULMEN_BIND_32, FULMEN_BIND(16)
#define FULMEN_BIND_64 FULMEN_BIND_48, FULMEN_BIND(24)
#define FULMEN_BIND_80 FULMEN_BIND_64, FULMEN_BIND(32)
#define FULMEN_BIND_96 FULMEN_BIND_80, FULMEN_BIND(40)
#define FULMEN_BIND_112 FULMEN_BIND_96, FULMEN_BIND(48)
#define FULMEN_BIND_128 FULMEN_BIND_112, FULMEN_BIND(56)
#define FULMEN_BIND_144 FULMEN_BIND_128, FULMEN_BIND(64)
#define FULMEN_BIND_160 FULMEN_BIND_144, FULMEN_BIND(72)
#define FULMEN_BIND_176 FULMEN_BIND_160, FULMEN_BIND(80)
#define FULMEN_BIND_192 FULMEN_BIND_176, FULMEN_BIND(88)
#define FULMEN_BIND_208 FULMEN_BIND_192, FULMEN_BIND(96)
#define FULMEN_BIND_224 FULMEN_BIND_208, FULMEN_BIND(104)
#define FULMEN_BIND_240 FULMEN_BIND_224, FULMEN_BIND(112)
#define FULMEN_BIND_256 FULMEN_BIND_240, FULMEN_BIND(120)

// The eight numbers are those of the asm operands that follow the accumulators.
#define FULMEN_WGMMA(N, TYPES, ADD, B, TURN_B, A0, A1, A2, A3)                                     \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <typename T, bool kTurnA, bool kTurnB>                                                \
    static FULMEN_DEVICE void run(float (&d)[N / 2], std::uint64_t a, std::uint64_t b, bool add) { \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                  \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #TYPES " {" FULMEN_NAMES_##N \
                   "}, %" #A0 ", %" #B ", p, 1, 1, %" #A1 ", %" #TURN_B "; }"                      \
                   : FULMEN_BIND_##N                                                               \
                   : "C"(WgmmaTypes<T>::kName), "r"(int{add}), "l"(b), "n"(int{kTurnB}), "l"(a),   \
                     "n"(int{kTurnA}));                                                            \
    }                                                                                              \
    template <typename T, bool kTurnB>                                                             \
    static FULMEN_DEVICE void run(float (&d)[N / 2], const std::uint32_t* a, std::uint64_t b,      \
                                  bool add) {                                                      \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                  \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #TYPES " {" FULMEN_NAMES_##N \
                   "}, {%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", p, 1, 1, %" #TURN_B "; }"   \
                   : FULMEN_BIND_##N                                                               \
                   : "C"(WgmmaTypes<T>::kName), "r"(int{add}), "l"(b), "n"(int{kTurnB}),           \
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
