#include "engine/runner/runner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/views.h"
#include "engine/runner/step_writer.h"
#include "ops/layers/copy.h"
#include "runtime/trace.h"

namespace fulmen::engine {
namespace {

constexpr DType kInt = DType::kInt32;

/// A page table has room for at least this many tokens.
constexpr int kLeastTableTokens = 256;

int rounded_up(std::size_t count) {
  return count == 0 ? 0 : static_cast<int>(std::bit_ceil(count));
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
    const int mark = next_mark();
    stage(mark, next.shape);
    run_round(slots_[mark], next.is_first != 0);
    queue_.set_mark(mark);
  }
}

int Runner::next_mark() {
  const auto mark = static_cast<int>(launched_++ % runtime::Queue::kMarks);
  queue_.wait_for(mark);
  return mark;
}

void Runner::launch(std::span<const Chunk> chunks, std::span<const Query> queries) {
  const bool only_decodes = std::ranges::all_of(chunks, [](const Chunk& chunk) {
    return chunk.begin > 0 && chunk.end - chunk.drafts() == chunk.begin + 1;
  });
  const runtime::TraceRange range(only_decodes ? "fulmen decode" : "fulmen prefill");
  const int mark = uncollected_.emplace_back(next_mark());
  // Only the log-probabilities of prompts take more than one round.
  for (bool is_first = true;; is_first = false) {
    const std::size_t count = std::min<std::size_t>(queries.size(), setup_.max_logit_rows);
    queue_round(mark, chunks, queries.first(count), is_first);
    queries = queries.subspan(count);
    if (queries.empty()) return;
    read_round(mark);
  }
}

void Runner::launch(const DraftStep& step) {
  const runtime::TraceRange range("fulmen draft");
  const int mark = next_mark();
  if (!step.queries.empty()) uncollected_.push_back(mark);
  StepShape shape = shape_of(step.chunks, step.queries, step.passes);
  shape.kind = StepKind::kDraft;
  const StepInputs staged = stage(mark, shape);
  write_batch(step.chunks, staged);
  write_drafts(step, staged);
  write_queries(step.queries, staged);
  submit(mark, step.queries, true);
}

void Runner::launch(std::span<const Replay> replays, int tokens) {
  const runtime::TraceRange range("fulmen replay");
  const int mark = next_mark();
  const StepShape shape{
      .kind = StepKind::kReplay, .tokens = tokens, .sequences = 2 * rounded_up(replays.size()) + 1};
  write_replays(replays, shape, stage(mark, shape));
  submit(mark, {}, true);
}

std::vector<TokenLogprobs> Runner::collect() {
  const runtime::TraceRange range("fulmen collect");
  const int mark = uncollected_.front();
  uncollected_.pop_front();
  read_round(mark);
  return std::exchange(slots_[mark].results, {});
}

StepShape Runner::shape_of(std::span<const Chunk> chunks, std::span<const Query> queries,
                           int passes) const {
  StepShape shape{.passes = passes,
                  .sequences = static_cast<int>(chunks.size()),
                  .rows = static_cast<int>(queries.size()),
                  .tables = setup_.cache.tables()};
  int longest = kLeastTableTokens;
  for (const Chunk& chunk : chunks) {
    shape.tokens += chunk.end - chunk.begin;
    longest = std::max(longest, chunk.end + passes - 1);
    if (chunk.drafts() > 0) shape.kind = StepKind::kVerify;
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

StepInputs Runner::stage(int mark, const StepShape& shape) {
  Slot& slot = slots_[mark];
  slot.shape = shape;
  const std::int64_t input_words = StepInputs(slot.shape, vocabulary_).words.taken();
  const std::int64_t score_words = StepScores(slot.shape).words.taken();
  reserve(slot.inputs, input_words, true);
  reserve(slot.sampled, slot.shape.rows, true);
  reserve(slot.scores, score_words, true);
  reserve(inputs_, input_words, false);
  reserve(scores_, score_words, false);
  return {shape, vocabulary_, slot.inputs.view()};
}

void Runner::move(const runtime::Tensor& from, const runtime::Tensor& to,
                  std::int64_t words) const {
  if (words == 0) return;
  ops::copy(first_rows(from.view(), words), first_rows(to.view(), words), queue_.context());
}

void Runner::queue_round(int mark, std::span<const Chunk> chunks, std::span<const Query> queries,
                         bool is_first) {
  StepShape shape = shape_of(chunks, queries);
  if (setup_.speculation && setup_.speculation->drafter) shape.next_tokens = shape.tokens;
  const std::vector<SharingRun> runs = sharing_.find(chunks);
  if (!runs.empty()) shape.sharers = shape.sequences;
  shape.lora_tiles = lora_.count_tiles(chunks);
  shape.lora_loads = lora_.find_missing(chunks);
  const StepInputs staged = stage(mark, shape);
  write_batch(chunks, staged);
  write_runs(chunks, runs, setup_.memory.page_size, staged);
  write_queries(queries, staged);
  lora_.write_tiles(chunks, staged.lora_tiles);
  if (shape.next_tokens > 0) write_next_tokens(chunks, queries, staged);
  submit(mark, queries, is_first);
}

void Runner::submit(int mark, std::span<const Query> queries, bool is_first) {
  Slot& slot = slots_[mark];
  const StepShape& shape = slot.shape;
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
  const bool has_prompt = shape.kind == StepKind::kPlain
                              ? shape.tokens != shape.sequences
                              : shape.kind == StepKind::kDraft && shape.rows == 0;
  if (uses_graphs_ && is_first && !has_prompt) {
    queue_.repeat({static_cast<int>(shape.kind), shape.passes, shape.sequences, shape.tokens,
                   shape.rows, shape.top_width, shape.table_width, shape.adjustments, shape.masks,
                   shape.sharers, shape.lora_tiles, shape.lora_tiles > 0 ? lora_.version() : 0,
                   inputs_.view().shape[0], scores_.view().shape[0]},
                  [&] { compute(shape, true); });
  } else {
    compute(shape, is_first);
  }
}

layers::Batch Runner::batch_of(const StepShape& shape, const StepInputs& in,
                               std::span<const PagedCache> caches) const {
  return {in.tokens,
          sampled_.view(),
          in.positions,
          shape.tokens != shape.sequences ? std::optional(in.cu_seqlens) : std::nullopt,
          caches,
          memory_.ropes(),
          memory_.states(),
          in.initial_slots,
          in.final_slots};
}

layers::Pass Runner::pass_over(const layers::Batch& batch) const {
  return {setup_.pass, batch, memory_.arena(), queue_.context(), setup_.collectives.get()};
}

void Runner::sample(const TensorView& logits, const StepShape& shape, const StepInputs& in,
                    int first) {
  const auto own = [&](const TensorView& all) { return slice(all, 0, first, logits.shape[0]); };
  const StepScores out(shape, scores_.view());
  ops::sample(logits, {own(in.rules.settings), in.rules.adjustments, in.rules.masks},
              {own(sampled_.view()), own(out.logprobs), own(out.top_tokens), own(out.top_logprobs),
               history_.view()},
              queue_.context());
}

void Runner::compute(const StepShape& shape, bool is_first) {
  if (shape.kind == StepKind::kDraft) return compute_drafts(shape);
  if (shape.kind == StepKind::kReplay) return compute_replay(shape);
  const StepInputs in(shape, vocabulary_, inputs_.view());
  const std::vector<PagedCache> caches = memory_.caches(in.page_tables, in.lengths);
  layers::Batch batch = batch_of(shape, in, caches);
  batch.has_drafts = shape.kind == StepKind::kVerify;
  batch.lora = lora_.batch(in.lora_tiles);
  std::vector<PagedCache> rests;
  if (shape.sharers > 0) {
    rests = memory_.caches(in.rest_tables, in.rest_lengths);
    batch.prefixes = {in.prefix_offsets, in.prefix_lengths, rests};
  }
  const std::optional<Speculation>& speculation = setup_.speculation;
  if (speculation) speculation->tap(batch, memory_.features());
  layers::Pass pass = pass_over(batch);
  const models::Model& model = *setup_.model;
  pass.set_dry(!is_first);  // A later round only needs to find the first one's states.
  layers::Residual stream = model.embed(pass);
  const TensorView states = model.body(pass, stream);
  pass.set_dry(false);
  if (shape.rows > 0) sample(model.head(pass, states, in.query_tokens), shape, in, 0);
  if (speculation && is_first) speculation->fill(pass, states, in.next_tokens, memory_.features());
}

void Runner::compute_drafts(const StepShape& shape) {
  const Speculation& speculation = setup_.speculation.value();
  const StepInputs in(shape, vocabulary_, inputs_.view());
  const int rows = shape.rows / shape.passes;
  for (int i = 0; i < shape.passes; ++i) {
    const std::vector<PagedCache> caches =
        memory_.caches(in.page_tables, i == 0 ? in.lengths : select(in.later_lengths, i - 1));
    layers::Batch batch = batch_of(shape, in, caches);
    if (i > 0) {
      batch.tokens = select(in.later_tokens, i - 1);
      batch.positions = select(in.later_positions, i - 1);
      batch.cu_seqlens.reset();
    }
    layers::Pass pass = pass_over(batch);
    const TensorView states = speculation.body(
        pass, i == 0 ? std::optional(in.feature_rows) : std::nullopt, memory_.features());
    if (rows == 0) return;
    sample(speculation.head(pass, states, slice(in.query_tokens, 0, std::int64_t{i} * rows, rows)),
           shape, in, i * rows);
  }
}

void Runner::compute_replay(const StepShape& shape) {
  const StepInputs in(shape, vocabulary_, inputs_.view());
  layers::Batch batch = batch_of(shape, in, {});
  batch.cu_seqlens = in.cu_seqlens;
  batch.has_drafts = true;
  layers::Pass pass = pass_over(batch);
  for (const layers::StateSpec& state : setup_.memory.states) state.replay(pass);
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
