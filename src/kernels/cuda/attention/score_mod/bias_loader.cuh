// Brings a warp's part of a bias or a mask to its lanes, through shared memory that is the warp's
// own, so that no barrier is needed and the copy can run ahead.
//
// The window holds queries by keys, as the tensor does. A row is copied in the aligned chunks that
// cover it, so it starts up to 15 bytes into its line, and any alignment will do.
// Columns past the sequence's end hold anything. Rows outside it repeat its nearest query.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/score_mod/head_terms.cuh"
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

/// Where a warp's 16 x kColumns scores start in one head's plane of a ScoreTensor.
struct WindowSource {
  const char* plane;
  std::int64_t query_stride, key_stride;  ///< In elements.
  int query, key;
  int q_len, k_len;

  /// Whether every row starts a chunk.
  template <int kBytes>
  FULMEN_DEVICE bool aligned() const {
    const auto low =
        static_cast<int>(reinterpret_cast<std::uintptr_t>(plane) | query_stride * kBytes);
    return uniform(low & 15) == 0 && key_stride == 1;
  }

  template <int kBytes, bool kClamped = true>
  FULMEN_DEVICE const char* row(int index) const {
    const int own = kClamped ? clamped(query + index, 0, q_len - 1) : query + index;
    return plane + (own * query_stride + key * key_stride) * kBytes;
  }
};

/// When kTransposed, the warp's 16 rows are keys and its columns queries. The window has room for
/// elements of 2 bytes; those of 4 come in two parts, half of the columns in each.
template <int kColumns, bool kTransposed>
class alignas(16) ScoreWindow {
 public:
  template <typename Element>
  static constexpr int kPartColumns = sizeof(Element) == 4 ? kColumns / 2 : kColumns;

  /// Starts to copy a part. No lane may still be reading the window.
  template <typename Element>
  FULMEN_DEVICE void fetch(WindowSource source, int part = 0) {
    constexpr int kBytes = sizeof(Element);
    (kTransposed ? source.query : source.key) += part * kPartColumns<Element>;
    const int keys = uniform(min(source.k_len - source.key, kKeys<Element>));
    const bool inside =
        source.query >= 0 && source.query + kQueries<Element> <= uniform(source.q_len);
    if (keys == kKeys<Element> && inside && source.aligned<kBytes>())
      return fetch_whole<Element>(own_chunk<Element>(source), source.query_stride);
    if (keys <= 0) return;
    if (source.key_stride != 1) return gather<Element>(source, keys);

    constexpr int kChunks = kRowChunks<Element>;
    constexpr int kLanes = kChunks >= 8 ? 8 : kChunks >= 4 ? 4 : kChunks;
    const int lane = static_cast<int>(fresh_lane());
    const int first = lane % kLanes * 16;
#pragma unroll 1
    for (int pass = 0; pass < ceil_div(kQueries<Element> * kLanes, 32); ++pass) {
      const int row = pass * (32 / kLanes) + lane / kLanes;
      const char* start = source.row<kBytes>(row);
      const int shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) & 15);
      const int bytes = row < kQueries<Element> ? shift + keys * kBytes - first : 0;
      const std::uint32_t line = shared_address(bytes_) + row * kPitch<Element> + first;
#pragma unroll
      for (int at = 0; at <= kKeys<Element> * kBytes; at += 16 * kLanes) {
        copy_chunk_start(line + at, start - shift + first + at, bytes - at);
      }
    }
  }

  /// The lane's first chunk, of a part that is aligned and lies wholly inside the sequence.
  template <typename Element>
  static FULMEN_DEVICE const char* own_chunk(const WindowSource& source) {
    constexpr int kBytes = sizeof(Element);
    const unsigned lane = fresh_lane();
    return source.plane + (source.query + lane / kRowChunks<Element>)*source.query_stride * kBytes +
           (source.key * kBytes + lane % kRowChunks<Element> * 16);
  }

  /// Starts to copy such a part.
  template <typename Element>
  FULMEN_DEVICE void fetch_whole(const char* own, std::int64_t query_stride) {
    constexpr int kChunks = kRowChunks<Element>;
    constexpr int kPassRows = 32 / kChunks;
    static_assert(kQueries<Element> % kPassRows == 0);
    const unsigned lane = fresh_lane();
    const std::uint32_t to =
        shared_address(bytes_) + lane / kChunks * kPitch<Element> + lane % kChunks * 16;
#pragma unroll
    for (int row = 0; row < kQueries<Element>; row += kPassRows) {
      copy_chunk_start(to + row * kPitch<Element>, own, 16);
      own += kPassRows * query_stride * static_cast<int>(sizeof(Element));
    }
  }

  FULMEN_DEVICE void wait() const {
    wait_for_all_chunks();
    __syncwarp();
  }

  /// Calls visit(i, element) for each register of an accumulator that lies in the part.
  template <typename Element, int kPart = 0, typename Visit>
  FULMEN_DEVICE void read(const WindowSource& source, const Visit& visit) const {
    constexpr int kBytes = sizeof(Element);
    constexpr int kCount = kPartColumns<Element> / 2;
    const int lane = static_cast<int>(fresh_lane());
    if constexpr (kTransposed) {
      // Queries 16 apart have the same shift.
      const unsigned char* lines[4];
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const int row = fragment_column(lane, slot / 2 * 4 + slot % 2);
        lines[slot] = line<Element>(source, row) + lane / 4 * kBytes;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const unsigned char* place = lines[fragment_slot(i) % 4] + i / 8 * 16 * kPitch<Element>;
        visit(kPart * kCount + i, reinterpret_cast<const Element*>(place)[8 * fragment_half(i)]);
      }
    } else {
      const Element* rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rows[half] =
            reinterpret_cast<const Element*>(line<Element>(source, fragment_row(lane, half))) +
            fragment_column(lane, 0);
      }
      struct alignas(2 * kBytes) Pair {
        Element first, second;
      };
      if (kBytes == 2 ||
          any_lane((shared_address(rows[0]) | shared_address(rows[1])) % sizeof(Pair) != 0)) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          visit(kPart * kCount + i, rows[fragment_half(i)][fragment_column(0, i)]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
          const Pair pair = reinterpret_cast<const Pair*>(rows[fragment_half(i)])[i / 4 * 4];
          visit(kPart * kCount + i, pair.first);
          visit(kPart * kCount + i + 1, pair.second);
        }
      }
    }
    __syncwarp();
  }

  /// The same for a bias of 16 bits, as floats.
  template <typename T, typename Visit>
  FULMEN_DEVICE void read_halves(const WindowSource& source, const Visit& visit) const {
    if (source.aligned<2>()) return read_aligned<T>(visit);
    read<std::uint16_t>(source,
                        [&](int i, std::uint16_t bits) { visit(i, unpack_pair<T>(bits).x); });
  }

  template <typename T, typename Visit>
  FULMEN_DEVICE void read_aligned(const Visit& visit) const {
    const unsigned lane = fresh_lane();
    const unsigned row = kTransposed ? lane % 8 + lane / 16 * 8 : lane % 16;
    const std::uint32_t start =
        shared_address(bytes_) + row * kPitch<T> + 16 * (kTransposed ? lane / 8 % 2 : lane / 16);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const Fragment pairs =
          load_matrices<kTransposed>(start + step * (kTransposed ? 16 * kPitch<T> : 32));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(pairs.words[i]);
        visit(8 * step + 2 * i, pair.x);
        visit(8 * step + 2 * i + 1, pair.y);
      }
    }
    __syncwarp();
  }

  /// Writes the bytes of a mask that has only a block map, and perhaps bits.
  FULMEN_DEVICE void expand(const WindowSource& source, const BlockMap& map,
                            const HeadState& head) {
    using Byte = unsigned char;
    constexpr int kRun = kTransposed ? 16 : 32;
    // The first round touches every row that it can, so that later ones find their bits in L1.
#pragma unroll 1
    for (int item = static_cast<int>(fresh_lane()); item < kQueries<Byte> * kKeys<Byte> / kRun;
         item += 32) {
      const int row = item % kQueries<Byte>;
      const int first = item / kQueries<Byte> * kRun;
      const int query = clamped(source.query + row, 0, source.q_len - 1);
      const int key = source.key + first;
      const std::uint32_t bits = map.kept(head.batch, head.head, head.q_start + query,
                                          head.k_start + key, min(source.k_len - key, kRun));
      const auto bytes_of = [bits](int bit) {
        return (bits >> bit & 15) * 0x00204081U & 0x01010101U;
      };
      auto* to = reinterpret_cast<uint4*>(bytes_ + row * kPitch<Byte> + first);
#pragma unroll
      for (int bit = 0; bit < kRun; bit += 16) {
        *to++ = {bytes_of(bit), bytes_of(bit + 4), bytes_of(bit + 8), bytes_of(bit + 12)};
      }
    }
    __syncwarp();
  }

  /// For a step of StepMask::kBits: starts to copy each query's bits for all of the block's keys.
  FULMEN_DEVICE void fetch_bits(const BlockMap& map, const HeadState& head, ScorePlace place) {
    const int slot = static_cast<const int*>(
        map.slots.data)[map.slots.offset(head.batch, head.head, unsigned(place.query) / kBitsBlock,
                                         unsigned(place.key) / kBitsBlock)];
    const int lane = static_cast<int>(fresh_lane());
    const auto* own = reinterpret_cast<const uint4*>(map.bits) +
                      std::int64_t{clamped(slot, 0, map.stored - 1)} * kBitsBlock +
                      (unsigned(place.query) % kBitsBlock + lane);
#pragma unroll
    for (int row = 0; row < kQueries<std::uint8_t>; row += 32) {
      copy_chunk_start(shared_address(bytes_) + (row + lane) * 16, own + row,
                       row + lane < kQueries<std::uint8_t> ? 16 : 0);
    }
  }

  /// Sets the scores whose fetched bits are clear to -inf.
  FULMEN_DEVICE void hide_by_bits(Accumulator<kColumns>& scores, ScorePlace place) const {
    wait();
    const int lane = static_cast<int>(fresh_lane());
    const int row = fragment_row(lane, 0);
    const int column = fragment_column(lane, 0);
    const auto* words = reinterpret_cast<const std::uint32_t*>(bytes_) +
                        unsigned(place.key) % kBitsBlock / 32 + 4 * (kTransposed ? column : row);
    const int shift = kTransposed ? (place.key & 16) + row : column;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int query = kTransposed ? fragment_column(0, i) : 8 * fragment_half(i);
      const int key = kTransposed ? 8 * fragment_half(i) : fragment_column(0, i);
      const bool kept = (words[4 * query + key / 32] >> shift & 1U << key % 32) != 0;
      scores[i] = kept ? scores[i] : -kInfinity;
    }
    __syncwarp();
  }

  /// Overwrites a dense mask's bytes wherever the block map decides.
  FULMEN_DEVICE void overlay(const WindowSource& source, const BlockMap& map,
                             const HeadState& head) {
    using Byte = unsigned char;
    constexpr int kPieces = kTransposed ? 1 : 2;  // Of a row, so that all lanes have work.
    constexpr int kRun = kKeys<Byte> / kPieces;
#pragma unroll 1
    for (int item = static_cast<int>(fresh_lane()); item < kQueries<Byte> * kPieces; item += 32) {
      const int row = item / kPieces;
      const int query = head.q_start + clamped(source.query + row, 0, source.q_len - 1);
      const auto* blocks = static_cast<const BlockState*>(map.states.data) +
                           map.states.offset(head.batch, head.head, query / map.queries, 0);
      Byte* bytes = const_cast<Byte*>(line<Byte>(source, row));
      int key = source.key + item % kPieces * kRun;
      const int end = min(key + kRun, source.k_len);
#pragma unroll 1
      for (int column = (head.k_start + key) / map.keys; key < end; ++column) {
        const BlockState state = blocks[column * map.states.key_stride];
        const int stop = min((column + 1) * map.keys - head.k_start, end);
        if (state == BlockState::kHidden || state == BlockState::kFull) {
#pragma unroll 4
          for (; key < stop; ++key) bytes[key - source.key] = state != BlockState::kHidden ? 1 : 0;
        }
        key = stop;
      }
    }
    __syncwarp();
  }

 private:
  static_assert(kColumns % 32 == 0);
  template <typename Element>
  static constexpr int kQueries = kTransposed ? kPartColumns<Element> : 16;
  template <typename Element>
  static constexpr int kKeys = kTransposed ? 16 : kPartColumns<Element>;
  template <typename Element>
  static constexpr int kRowChunks = kKeys<Element> * sizeof(Element) / 16;
  /// The spare chunk also spreads the lanes' reads over the banks.
  template <typename Element>
  static constexpr int kPitch = kTransposed ? (sizeof(Element) == 4 ? 80 : 48) : 2 * kColumns + 16;

  template <typename Element>
  FULMEN_DEVICE const unsigned char* line(const WindowSource& source, int row) const {
    // When kTransposed, one shift serves several queries, so it mustn't be that of a repeated one.
    const char* start = source.row<sizeof(Element), !kTransposed>(row);
    const int shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) & 15);
    return bytes_ + row * kPitch<Element> + (source.key_stride == 1 ? shift : 0);
  }

  /// For keys that aren't neighbours in memory.
  template <typename Element>
  FULMEN_DEVICE void gather(const WindowSource& source, int keys) {
#pragma unroll 2
    for (int first = 0; first < kQueries<Element> * kKeys<Element>; first += 32) {
      const int i = first + static_cast<int>(fresh_lane());
      const int row = i / kKeys<Element>;
      const int key = i % kKeys<Element>;
      reinterpret_cast<Element*>(bytes_ + row * kPitch<Element>)[key] =
          reinterpret_cast<const Element*>(
              source.row<sizeof(Element)>(row))[min(key, keys - 1) * source.key_stride];
    }
  }

  unsigned char bytes_[kQueries<std::uint16_t> * kPitch<std::uint16_t>];
};

}  // namespace fulmen::kernels::cuda
