// Which Highway targets are compiled. Include it before any Highway header.
#pragma once

// Highway's debug assertions call into libhwy, which is not linked.
#define HWY_IS_DEBUG_BUILD 0

#if defined(__x86_64__)
// AVX-512, AVX2 and the compiler's baseline. Bits below HWY_AVX3 are later AVX-512 extensions.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3)
#else
// The compiler's baseline alone, such as NEON. Register blocking needs vectors of a fixed size.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
