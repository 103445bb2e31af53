// Where a step's inputs and scores lie in one run of 32-bit words, so that each moves in one copy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/views.h"
#include "fulmen/tensor.h"
#include "kernels/params/rounds.h"
#include "ops/layers/lora.h"
#include "ops/layers/sampling.h"

namespace fulmen::engine {

enum class StepKind : std::int32_t {
  kPlain,
  kVerify,  ///< The model's too, with drafts among its tokens. Each token has a query.
  kDraft,
};

/// All that a step's operations depend on.
struct StepShape {
  StepKind kind = StepKind::kPlain;
  int passes = 1;       ///< As in DraftStep.
  int next_tokens = 0;  ///< All the tokens in a step that fills a drafter's cache, or else 0.
  int tokens = 0;
  int sequences = 0;
  int rows = 0;  ///< Of logits.
  int top_width = 0;
  int tables = 0;
  int sharers = 0;      ///< All the sequences in a step that reads shared prefixes once, or else 0.
  int table_width = 0;  ///< Rounded up, so that a shape lasts for many steps.
  int lora_tiles = 0;   ///< 0 in a step without adapters.
  /// No launch depends on these two: the adapters that go to their slots first, and the words of
  /// StepInputs::rest that are used.
  int lora_loads = 0;
  std::int64_t rest = 0;

  [[nodiscard]] int verified() const { return kind == StepKind::kVerify ? sequences : 0; }
  /// A token has two, and so have a query and a sequence in each pass.
  [[nodiscard]] int most_patches() const {
    return kind == StepKind::kPlain || rows == 0 ? 0 : 2 * (tokens + rows + sequences * passes);
  }
};

/// Where the sampler's history keeps the tokens of this step's queries, those of the model's last
/// step, and the drafts between them.
struct HistoryPlaces {
  int own = 0;
  int last = 0;
  int drafts = 0;
};

/// Cuts contiguous tensors off the front of an int32 vector. With no data, it only counts.
class Carver {
 public:
  explicit Carver(const TensorView& words) : words_(words) {}

  TensorView take(std::initializer_list<std::int64_t> shape, DType dtype = DType::kInt32) {
    void* data = words_.data != nullptr ? slice(words_, 0, taken_, 0).data : nullptr;
    const TensorView view = TensorView::contiguous(data, dtype, shape, words_.device);
    taken_ += view.shape[0] * view.strides[0];
    return view;
  }

  /// All that is left, as rows of this many words. It takes none.
  [[nodiscard]] TensorView rest(std::int64_t row) const {
    return Carver(*this).take({std::max<std::int64_t>(words_.shape[0] - taken_, 0) / row, row});
  }

  [[nodiscard]] std::int64_t taken() const { return taken_; }

 private:
  TensorView words_;
  std::int64_t taken_ = 0;
};

struct StepInputs {
  Carver words;
  TensorView tokens, positions, cu_seqlens, lengths, page_tables;
  TensorView initial_slots, final_slots;
  /// As in layers::SharedPrefixes.
  TensorView prefix_offsets, prefix_lengths, rest_lengths, rest_tables;
  TensorView lora_tiles;
  TensorView next_tokens;
  /// For a drafter. The last three have a row for each pass but the first.
  TensorView feature_rows, later_tokens, later_positions, later_lengths;
  /// Where its recurrent states go after the first pass.
  TensorView later_slots;
  /// For a round, as in kernels/params/rounds.h.
  TensorView patch_count, patches, lookups, longest, replays;
  TensorView query_tokens;
  /// Masks, adjustments and the texts of lookups share the rest of the memory. So what a step asks
  /// of the sampler moves nothing that a graph has recorded.
  ops::SamplingRules rules;
  TensorView rest;

  StepInputs(const StepShape& shape, int vocabulary, const TensorView& memory = {})
      : words(memory),
        tokens(words.take({shape.tokens})),
        positions(words.take({shape.tokens})),
        cu_seqlens(words.take({shape.sequences + 1})),
        lengths(words.take({shape.sequences})),
        page_tables(words.take({shape.tables, shape.sequences, shape.table_width})),
        initial_slots(words.take({shape.sequences})),
        final_slots(words.take({shape.sequences})),
        prefix_offsets(words.take({shape.sharers + 1})),
        prefix_lengths(words.take({shape.sharers})),
        rest_lengths(words.take({shape.sharers})),
        rest_tables(words.take({shape.tables, shape.sharers, shape.table_width})),
        lora_tiles(words.take({shape.lora_tiles, ops::kLoraTileWords})),
        next_tokens(words.take({shape.next_tokens})),
        feature_rows(words.take({shape.kind == StepKind::kDraft ? shape.sequences : 0})),
        later_tokens(words.take({shape.passes - 1, shape.sequences})),
        later_positions(words.take({shape.passes - 1, shape.sequences})),
        later_lengths(words.take({shape.passes - 1, shape.sequences})),
        later_slots(words.take({shape.passes > 1 ? shape.sequences : 0})),
        patch_count(words.take({1})),
        patches(words.take({shape.most_patches(), ops::kWordsIn<kernels::Patch>})),
        lookups(words.take({shape.verified(), ops::kWordsIn<kernels::NgramLookup>})),
        longest(words.take({shape.verified()})),
        replays(words.take({shape.verified(), ops::kWordsIn<kernels::ReplayRow>})),
        query_tokens(words.take({shape.rows})),
        rules{words.take({shape.rows, ops::kWordsIn<kernels::SamplingRow>}),
              words.rest(ops::kWordsIn<kernels::TokenAdjustment>),
              words.rest(kernels::mask_words(vocabulary))},
        rest(words.rest(1)) {}
};

struct StepScores {
  Carver words;
  TensorView logprobs, top_tokens, top_logprobs;

  explicit StepScores(const StepShape& shape, const TensorView& memory = {})
      : words(memory),
        logprobs(words.take({shape.rows}, DType::kFloat32)),
        top_tokens(words.take({shape.rows, shape.top_width})),
        top_logprobs(words.take({shape.rows, shape.top_width}, DType::kFloat32)) {}
};

}  // namespace fulmen::engine
