#include "kernels/cpu/attention/score_mod.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace fulmen::kernels::cpu {
namespace {

constexpr ScoreModParams kPlain;
constexpr int kMaskRowsAhead = 8;

struct alignas(kCacheLine) ScoreVector : std::array<float, kMaxScoreKeys> {};

Range hull(Range a, Range b) {
  if (a.empty()) return b;
  return b.empty() ? a : Range{min(a.begin, b.begin), max(a.end, b.end)};
}

/// From the first to the last of `keys` whose byte in `mask`, a row from key 0 on, is set.
Range set_keys(const std::uint8_t* mask, std::int64_t stride, Range keys) {
  constexpr int kWord = sizeof(std::uint64_t);
  const auto word_is_clear = [mask](int key) {
    std::uint64_t word = 0;
    std::memcpy(&word, mask + key, kWord);
    return word == 0;
  };
  if (stride == 0) return *mask != 0 ? keys : Range{};
  if (stride == 1) {
    while (keys.size() >= kWord && word_is_clear(keys.begin)) keys.begin += kWord;
    while (keys.size() >= kWord && word_is_clear(keys.end - kWord)) keys.end -= kWord;
  }
  while (!keys.empty() && mask[keys.begin * stride] == 0) ++keys.begin;
  while (!keys.empty() && mask[(keys.end - 1) * stride] == 0) --keys.end;
  return keys;
}

/// As Isa::load, with a short cut for elements that are all one and the same.
void load_scores(const Isa& isa, Elements from, float* to) {
  const int size = from.size;
  if (from.stride == 0) from.size = 1;
  isa.load(from, to);
  if (from.stride == 0) std::fill_n(to, round_up(size, isa.lanes), *to);
}

}  // namespace

float value_at(const Isa& isa, const HeadValues& values, int sequence, int head) {
  const Elements element = element_at(values, sequence, head);
  if (values.dtype == DType::kFloat32) return *static_cast<const float*>(element.data);
  alignas(kCacheLine) std::array<float, kMaxLanes> lanes;
  isa.load(element, lanes.data());
  return lanes[0];
}

ScoreMod::ScoreMod(const Isa& isa, const AttentionProblem& problem,
                   const ScoreModParams& mod_params, const Sequence& sequence, int index)
    : isa_(isa),
      mod_params_(index < problem.batch ? mod_params : kPlain),
      index_(index),
      first_token_(sequence.q_start),
      first_key_(sequence.k_start),
      group_size_(problem.heads / problem.kv_heads),
      first_position_(index < problem.batch ? first_position(problem, sequence, index) : 0),
      has_mask_(mod_params_.has_mask()),
      alters_scores_(mod_params_.computed_mods() + mod_params_.loaded_mods() > 0 ||
                     !mod_params_.q_scale.is_one() || !mod_params_.k_scale.is_one()),
      drops_probs_(mod_params_.dropout.active()) {}

template <typename Visit>
void ScoreMod::for_each_block(Row row, Range keys, const Visit& visit) const {
  const BlockMap& blocks = mod_params_.blocks;
  if (!blocks.states.present()) return visit(BlockState::kPartial, keys);
  const bool all_whole = !mod_params_.mask.present() && blocks.bits == nullptr;
  const int block_row = row.token / blocks.queries;
  for (int column = (first_key_ + keys.begin) / blocks.keys;; ++column) {
    const int start = column * blocks.keys - first_key_;
    if (start >= keys.end) return;
    BlockState state = blocks.at(index_, row.head, block_row, column);
    if (state != BlockState::kHidden && all_whole) state = BlockState::kFull;
    visit(state, overlap({start, start + blocks.keys}, keys));
  }
}

Range ScoreMod::kept_in_partial(Row row, Range keys) const {
  if (mod_params_.mask.present()) {
    const Elements bytes = mask_row(row, {});
    return set_keys(static_cast<const std::uint8_t*>(bytes.data), bytes.stride, keys);
  }
  Range kept;
  for (int key = keys.begin; key < keys.end; key += 32) {
    const std::uint32_t bits = mask_bits(row, key, keys.end);
    kept = hull(kept, {key + std::countr_zero(bits), key + 32 - std::countl_zero(bits)});
  }
  return kept;
}

Patch ScoreMod::search(const Row* rows, const Range* visible, int count, Range keys) const {
  Patch patch;
  for (int i = 0; i < count; ++i) {
    // Without blocks every row is read, and they lie too far apart to be foreseen.
    if (const int ahead = i + kMaskRowsAhead;
        ahead < count && !mod_params_.blocks.states.present()) {
      prefetch(mask_row(rows[ahead], keys));
    }
    const Range seen = overlap(visible[i], keys);
    if (seen.empty()) continue;
    for_each_block(rows[i], seen, [&](BlockState state, Range part) {
      if (state == BlockState::kHidden) return;
      if (state != BlockState::kFull) part = kept_in_partial(rows[i], part);
      if (!part.empty()) patch = {hull(patch.rows, {i, i + 1}), hull(patch.keys, part)};
    });
  }
  return patch;
}

bool ScoreMod::load_mask(Row row, Range keys, float* to) const {
  bool all_full = true;
  bool any_partial = false;
  for_each_block(row, keys, [&](BlockState state, Range) {
    all_full &= state == BlockState::kFull;
    any_partial |= state != BlockState::kFull && state != BlockState::kHidden;
  });
  if (all_full) return false;
  const bool reads_dense = any_partial && mod_params_.mask.present();
  if (reads_dense) {
    load_scores(isa_, mask_row(row, keys), to);
  } else {
    std::fill(to + keys.size(), to + round_up(keys.size(), isa_.lanes), 0.0F);
  }
  for_each_block(row, keys, [&](BlockState state, Range part) {
    float* place = to + (part.begin - keys.begin);
    if (state == BlockState::kFull || state == BlockState::kHidden) {
      std::fill_n(place, part.size(), state == BlockState::kFull ? 1.0F : 0.0F);
    } else if (!reads_dense) {
      for (int key = part.begin; key < part.end; key += 32) {
        const std::uint32_t bits = mask_bits(row, key, part.end);
        for (int i = 0; i < min(part.end - key, 32); ++i)
          *place++ = static_cast<float>(bits >> i & 1);
      }
    }
  });
  return true;
}

ScoreTile ScoreMod::alter(ScoreTile tile, const Row* rows, Tile slopes) const {
  ScoreVector bias;
  ScoreVector mask;
  for (int i = 0; i < tile.rows; ++i) {
    const Row row = rows[i];
    if (mod_params_.bias.present()) {
      const auto bias_of = [&](Row of) {
        return elements_at(mod_params_.bias, index_, of.head, query_of(of), tile.keys);
      };
      if (i + kPrefetchDistance < tile.rows) prefetch(bias_of(rows[i + kPrefetchDistance]));
      load_scores(isa_, bias_of(row), bias.data());
    }
    isa_.modify_scores(
        mod_params_,
        {.values = tile.values.row(i),
         .keys = tile.keys,
         .scale = tile.scale * value(mod_params_.q_scale, row.head) *
                  value(mod_params_.k_scale, row.head / group_size_),
         .bias = mod_params_.bias.present() ? bias.data() : nullptr,
         .alibi_slope = value(mod_params_.alibi_slopes, row.head),
         .origin = AlibiOrigin::at(first_position_ + query_of(row)),
         .mask = has_mask_ && load_mask(row, tile.keys, mask.data()) ? mask.data() : nullptr,
         .slopes = slopes.data != nullptr ? slopes.row(i) : nullptr});
  }
  tile.scale = 1;
  return tile;
}

const float* ScoreMod::draw_factors(Row row, Range keys, float* room) const {
  const DropoutPlan& dropout = mod_params_.dropout;
  const int lead = keys.begin % DropoutStream::kSquare;
  isa_.dropout_factors({.stream = dropout.stream(index_, row.head),
                        .query = query_of(row),
                        .keys = {keys.begin - lead, keys.end},
                        .threshold = &dropout.threshold,
                        .factor = dropout.factor},
                       room);
  return room + lead;
}

void ScoreMod::drop(const ScoreTile& tile, const Row* rows) const {
  ScoreVector room;
  for (int i = 0; i < tile.rows; ++i) {
    float* probs = tile.values.row(i);
    isa_.multiply_add(1, probs, draw_factors(rows[i], tile.keys, room.data()), nullptr,
                      tile.keys.size(), probs);
  }
}

}  // namespace fulmen::kernels::cpu
