#include "engine/runner.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/views.h"
#include "ops/layers/copy.h"
#include "runtime/trace.h"

namespace fulmen::engine {
namespace {

constexpr DType kInt = DType::kInt32;

/// A page table has room for at least this many tokens.
constexpr int kLeastTableTokens = 256;

/// For tensors of 32-bit words. It is called many times for each sequence, and so makes no view.
template <typename T = std::int32_t>
T* row_of(const TensorView& host, std::int64_t row = 0) {
  return reinterpret_cast<T*>(static_cast<std::int32_t*>(host.data) + row * host.strides[0]);
}

int rounded_up(std::size_t count) {
  return count == 0 ? 0 : static_cast<int>(std::bit_ceil(count));
}

void write_batch(std::span<const Chunk> chunks, const StepInputs& to) {
  const std::int64_t width = to.page_tables.shape[2];
  int tokens = 0;
  int sequences = 0;
  *row_of(to.cu_seqlens) = 0;
  for (const Chunk& chunk : chunks) {
    const auto [sequence, begin, end] = chunk;
    chunk.copy_tokens(row_of(to.tokens, tokens));
    std::iota(row_of(to.positions, tokens), row_of(to.positions, tokens + end - begin), begin);
    for (int table = 0; table < to.page_tables.shape[0]; ++table) {
      const std::span pages = chunk.pages(table);
      std::copy_n(pages.data(), std::min(std::ssize(pages), width),
                  row_of(to.page_tables, table) + sequences * width);
    }
    *row_of(to.lengths, sequences) = end;
    *row_of(to.initial_slots, sequences) = chunk.initial_slot();
    *row_of(to.final_slots, sequences) = chunk.final_slot();
    tokens += end - begin;
    *row_of(to.cu_seqlens, ++sequences) = tokens;
  }
}

/// Tables with a window get rows too, which no layer reads.
void write_runs(std::span<const Chunk> chunks, std::span<const SharingRun> runs, int page_size,
                const StepInputs& to) {
  const std::int64_t width = to.rest_tables.shape[2];
  int index = 0;
  *row_of(to.prefix_offsets) = 0;
  for (const auto [count, shared] : runs) {
    for (const int end = index + count; index < end; ++index) {
      *row_of(to.prefix_offsets, index + 1) = end;
      *row_of(to.prefix_lengths, index) = index + count == end ? shared * page_size : 0;
      *row_of(to.rest_lengths, index) = chunks[index].end - shared * page_size;
      for (int table = 0; table < to.rest_tables.shape[0]; ++table) {
        const std::span pages = chunks[index].pages(table).subspan(shared);
        std::copy_n(pages.data(), std::min(std::ssize(pages), width),
                    row_of(to.rest_tables, table) + index * width);
      }
    }
  }
}

void write_queries(std::span<const Query> queries, const StepInputs& to) {
  int row = 0;
  int adjustments = 0;
  int masks = 0;
  for (const Query& query : queries) {
    *row_of(to.query_tokens, row) = query.token;
    auto& settings = *row_of<kernels::SamplingRow>(to.rules.settings, row++) = query.settings;
    settings.first_adjustment = adjustments;
    settings.adjustments = static_cast<int>(query.adjustments.size());
    std::ranges::copy(query.adjustments,
                      row_of<kernels::TokenAdjustment>(to.rules.adjustments, adjustments));
    adjustments += settings.adjustments;
    if (query.mask == nullptr) continue;
    settings.mask = masks++;
    std::ranges::copy(*query.mask, row_of<std::uint32_t>(to.rules.masks, settings.mask));
  }
}

}  // namespace

Runner::Runner(const Setup& setup, bool uses_graphs)
    : setup_(setup),
      device_(setup.info.device),
      vocabulary_(setup.info.vocab_size),
      queue_(*setup.queue),
      uses_graphs_(uses_graphs),
      ranks_(setup.ranks.get()),
      memory_(setup.memory, setup.cache, setup.info.pages, device_, queue_.context()),
      lora_(setup.lora, device_, queue_.context(), ranks_),
      sampled_(kInt, {setup.max_logit_rows}, device_),
      history_(kInt, {history_place(setup.max_logit_rows, 0)}, device_) {
  // Who shares with whom would change a request's bits.
  if (!setup.pass.batch_invariant) {
    sharing_ = {setup.memory.caches, setup.cache, setup.memory.page_size, setup.memory.cache_dtype};
  }
}

Runner::~Runner() {
  queue_.drain();
  if (ranks_ == nullptr || ranks_->rank() > 0 || is_in_round_) return;
  try {
    Announcement end;
    ranks_->broadcast(std::as_writable_bytes(std::span(&end, 1)));
  } catch (...) {
    return;  // They have gone already.
  }
}

void Runner::interrupt_followers() {
  is_in_round_ = true;
  Announcement interruption{{}, 0, 1};
  ranks_->broadcast(std::as_writable_bytes(std::span(&interruption, 1)));
}

bool Runner::follow() {
  for (Announcement next;;) {
    ranks_->broadcast(std::as_writable_bytes(std::span(&next, 1)));
    if (next.shape.tokens == 0) return next.is_interruption != 0;
    const auto mark = static_cast<int>(launched_++ % runtime::Queue::kMarks);
    queue_.wait_for(mark);
    slots_[mark].shape = next.shape;
    make_room(slots_[mark]);
    run_round(slots_[mark], next.is_first != 0);
    queue_.set_mark(mark);
  }
}

void Runner::launch(std::span<const Chunk> chunks, std::span<const Query> queries) {
  const bool only_decodes = std::ranges::all_of(
      chunks, [](const Chunk& chunk) { return chunk.begin > 0 && chunk.end == chunk.begin + 1; });
  const runtime::TraceRange range(only_decodes ? "fulmen decode" : "fulmen prefill");
  const auto mark = static_cast<int>(launched_++ % runtime::Queue::kMarks);
  // Only the log-probabilities of prompts take more than one round.
  for (bool is_first = true;; is_first = false) {
    const std::size_t count = std::min<std::size_t>(queries.size(), setup_.max_logit_rows);
    queue_round(mark, chunks, queries.first(count), is_first);
    queries = queries.subspan(count);
    if (queries.empty()) return;
    read_round(mark);
  }
}

std::vector<TokenLogprobs> Runner::collect() {
  const runtime::TraceRange range("fulmen collect");
  const auto mark = static_cast<int>(collected_++ % runtime::Queue::kMarks);
  read_round(mark);
  return std::exchange(slots_[mark].results, {});
}

StepShape Runner::shape_of(std::span<const Chunk> chunks, std::span<const Query> queries) const {
  StepShape shape{.sequences = static_cast<int>(chunks.size()),
                  .rows = static_cast<int>(queries.size()),
                  .tables = setup_.cache.tables()};
  int longest = kLeastTableTokens;
  for (const Chunk& chunk : chunks) {
    shape.tokens += chunk.end - chunk.begin;
    longest = std::max(longest, chunk.end);
  }
  shape.table_width = kernels::ceil_div(std::min(rounded_up(longest), setup_.memory.positions),
                                        setup_.memory.page_size);

  std::size_t adjustments = 0;
  std::size_t masks = 0;
  for (const Query& query : queries) {
    shape.top_width = std::max(shape.top_width, query.settings.top_logprobs);
    adjustments += query.adjustments.size();
    masks += query.mask != nullptr ? 1 : 0;
  }
  shape.adjustments = rounded_up(adjustments);
  shape.masks = rounded_up(masks);
  shape.lora_tiles = lora_.count_tiles(chunks);
  return shape;
}

/// A tensor that has to grow loses what it held.
void Runner::reserve(runtime::Tensor& tensor, std::int64_t words, bool on_host) {
  if (words <= tensor.view().shape[0]) return;
  queue_.drain();
  const std::int64_t size = std::max<std::int64_t>(2 * words, 1 << 16);
  tensor = on_host ? runtime::Tensor::staging_for(device_, kInt, {size})
                   : runtime::Tensor(kInt, {size}, device_);
}

void Runner::make_room(Slot& slot) {
  const std::int64_t input_words = StepInputs(slot.shape, vocabulary_).words.taken();
  const std::int64_t score_words = StepScores(slot.shape).words.taken();
  reserve(slot.inputs, input_words, true);
  reserve(slot.sampled, slot.shape.rows, true);
  reserve(slot.scores, score_words, true);
  reserve(inputs_, input_words, false);
  reserve(scores_, score_words, false);
}

void Runner::move(const runtime::Tensor& from, const runtime::Tensor& to,
                  std::int64_t words) const {
  if (words == 0) return;
  ops::copy(first_rows(from.view(), words), first_rows(to.view(), words), queue_.context());
}

void Runner::queue_round(int mark, std::span<const Chunk> chunks, std::span<const Query> queries,
                         bool is_first) {
  Slot& slot = slots_[mark];
  StepShape& shape = slot.shape = shape_of(chunks, queries);
  const std::vector<SharingRun> runs = sharing_.find(chunks);
  if (!runs.empty()) shape.sharers = shape.sequences;
  shape.lora_loads = lora_.find_missing(chunks);
  make_room(slot);
  const StepInputs staged(shape, vocabulary_, slot.inputs.view());
  write_batch(chunks, staged);
  write_runs(chunks, runs, setup_.memory.page_size, staged);
  write_queries(queries, staged);
  lora_.write_tiles(chunks, staged.lora_tiles);

  is_in_round_ = true;
  if (Announcement round{shape, is_first ? 1 : 0}; ranks_ != nullptr) {
    ranks_->broadcast(std::as_writable_bytes(std::span(&round, 1)));
  }
  run_round(slot, is_first);
  is_in_round_ = false;

  slot.top_counts.clear();
  for (const Query& query : queries) slot.top_counts.push_back(query.settings.top_logprobs);
  move(sampled_, slot.sampled, shape.rows);
  if (std::ranges::any_of(slot.top_counts, [](int count) { return count >= 0; })) {
    move(scores_, slot.scores, StepScores(shape).words.taken());
  }
  queue_.set_mark(mark);
}

void Runner::run_round(const Slot& slot, bool is_first) {
  const StepShape& shape = slot.shape;
  const std::int64_t words = StepInputs(shape, vocabulary_).words.taken();
  if (ranks_ != nullptr)
    ranks_->broadcast(std::as_writable_bytes(std::span(row_of(slot.inputs.view()), words)));
  lora_.load_missing(shape.lora_loads);
  move(slot.inputs, inputs_, words);

  // Steps with a prompt in them seldom recur, and are long enough to hide their launches.
  if (uses_graphs_ && is_first && shape.tokens == shape.sequences) {
    queue_.repeat(
        {shape.tokens, shape.rows, shape.top_width, shape.table_width, shape.adjustments,
         shape.masks, shape.sharers, shape.lora_tiles, shape.lora_tiles > 0 ? lora_.version() : 0,
         inputs_.view().shape[0], scores_.view().shape[0]},
        [&] { compute(shape, true); });
  } else {
    compute(shape, is_first);
  }
}

void Runner::compute(const StepShape& shape, bool is_first) {
  const StepInputs in(shape, vocabulary_, inputs_.view());
  const std::vector<PagedCache> caches = memory_.caches(in.page_tables, in.lengths);
  layers::Batch batch{in.tokens,
                      sampled_.view(),
                      in.positions,
                      shape.tokens != shape.sequences ? std::optional(in.cu_seqlens) : std::nullopt,
                      caches,
                      memory_.ropes(),
                      memory_.states(),
                      in.initial_slots,
                      in.final_slots};
  batch.lora = lora_.batch(in.lora_tiles);
  std::vector<PagedCache> rests;
  if (shape.sharers > 0) {
    rests = memory_.caches(in.rest_tables, in.rest_lengths);
    batch.prefixes = {in.prefix_offsets, in.prefix_lengths, rests};
  }
  layers::Pass pass(setup_.pass, batch, memory_.arena(), queue_.context(),
                    setup_.collectives.get());
  const models::Model& model = *setup_.model;
  pass.set_dry(!is_first);  // A later round only needs to find the first one's states.
  layers::Residual stream = model.embed(pass);
  const TensorView states = model.body(pass, stream);
  pass.set_dry(false);
  if (shape.rows == 0) return;
  const StepScores out(shape, scores_.view());
  ops::sample(model.head(pass, states, in.query_tokens), in.rules,
              {first_rows(sampled_.view(), shape.rows), out.logprobs, out.top_tokens,
               out.top_logprobs, history_.view()},
              queue_.context());
}

void Runner::read_round(int mark) {
  queue_.wait_for(mark);
  Slot& slot = slots_[mark];
  const StepScores scores(slot.shape, slot.scores.view());
  for (int row = 0; row < slot.shape.rows; ++row) {
    TokenLogprobs& result = slot.results.emplace_back();
    result.token = *row_of(slot.sampled.view(), row);
    if (slot.top_counts[row] < 0) continue;
    result.logprob = *row_of<float>(scores.logprobs, row);
    for (int i = 0; i < slot.top_counts[row]; ++i) {
      result.top.emplace_back(row_of(scores.top_tokens, row)[i],
                              row_of<float>(scores.top_logprobs, row)[i]);
    }
  }
}

}  // namespace fulmen::engine
