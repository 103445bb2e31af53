// A tile register is 16 rows of 16 words. Registers 0 to 3 hold a block of 32 x 32 sums, 4 and 5
// its rows of a, and 6 and 7 its columns of b. Those columns stay in the L1 cache while all rows
// pass.
//
// The instructions are assembly because GCC's intrinsics don't say that they touch memory.
#include "kernels/cpu/simd/amx.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace fulmen::kernels::cpu {
namespace {

constexpr int kSide = 16;

struct alignas(64) TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};

template <int kRegister>
void load_tile(Tile from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from.data), "r"(4 * from.stride),
               "i"(kRegister)
               : "memory");
}

/// For what is read once, and shouldn't push b out of the L1 cache.
template <int kRegister>
void stream_tile(Tile from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from.data), "r"(4 * from.stride),
               "i"(kRegister)
               : "memory");
}

template <int kRegister>
void store_tile(Tile to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to.data), "r"(4 * to.stride), "i"(kRegister)
               : "memory");
}

template <int kRow, int kColumn>
void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * kRow + kColumn), "i"(4 + kRow),
               "i"(6 + kColumn));
}

/// Without kTall it has only 16 rows, and without kWide only 16 columns.
template <bool kTall, bool kWide>
void multiply_block(Tile a, Tile b, Tile c, int depth) {
  stream_tile<0>(c);
  if (kWide) stream_tile<1>(c.from(0, kSide));
  if (kTall) stream_tile<2>(c.from(kSide));
  if (kTall && kWide) stream_tile<3>(c.from(kSide, kSide));
  for (int word = 0; word < depth; word += kSide) {
    stream_tile<4>(a.from(0, word));
    load_tile<6>(b.from(word));
    multiply_tiles<0, 0>();
    if (kWide) load_tile<7>(b.from(word, kSide));
    if (kWide) multiply_tiles<0, 1>();
    if (kTall) stream_tile<5>(a.from(kSide, word));
    if (kTall) multiply_tiles<1, 0>();
    if (kTall && kWide) multiply_tiles<1, 1>();
  }
  store_tile<0>(c);
  if (kWide) store_tile<1>(c.from(0, kSide));
  if (kTall) store_tile<2>(c.from(kSide));
  if (kTall && kWide) store_tile<3>(c.from(kSide, kSide));
}

}  // namespace

bool enable_amx() {
#if defined(__linux__)
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void multiply_with_amx(const Product& product) {
  // Another library may use the registers between two calls, in shapes of its own.
  static constexpr TileConfig kConfig;
  asm volatile("ldtilecfg %0" ::"m"(kConfig));
  for (int column = 0; column < product.columns; column += 2 * kSide) {
    const bool wide = column + kSide < product.columns;
    for (int row = 0; row < product.rows; row += 2 * kSide) {
      const bool tall = row + kSide < product.rows;
      const auto multiply =
          tall ? (wide ? multiply_block<true, true> : multiply_block<true, false>)
               : (wide ? multiply_block<false, true> : multiply_block<false, false>);
      multiply(product.a.from(row), product.b.from(0, column), product.c.from(row, column),
               product.depth);
    }
  }
  asm volatile("tilerelease");
}

}  // namespace fulmen::kernels::cpu

#endif
