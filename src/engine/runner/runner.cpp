#include "engine/runner/runner.h"

#include <algorithm>
#include <utility>

#include "core/views.h"
#include "engine/runner/round_writer.h"
#include "engine/runner/step_writer.h"
#include "ops/layers/copy.h"
#include "ops/layers/rounds.h"
#include "ops/linear_attention/replay.h"
#include "runtime/trace.h"

namespace fulmen::engine {
namespace {

constexpr DType kInt = DType::kInt32;

/// The inputs start with room for a mask for each row, and for this many adjustments in all.
constexpr std::int64_t kUsualAdjustments = 1 << 20;

}  // namespace

Runner::Runner(const Setup& setup, bool uses_graphs)
    : setup_(setup),
      device_(setup.info.device),
      vocabulary_(setup.info.vocab_size),
      queue_(*setup.queue),
      uses_graphs_(uses_graphs),
      pads_(device_ != Device::cpu()),
      shapes_(setup),
      ranks_(setup.ranks.get()),
      memory_(setup.memory, setup.cache, setup.info.pages, device_, queue_.context()),
      lora_(setup.lora, device_, queue_.context(), ranks_),
      sampled_(kInt, {std::int64_t{2} * setup.max_logit_rows}, device_),
      history_(kInt, {std::int64_t{3} * setup.max_logit_rows}, device_),
      accepted_(kInt, {setup.max_logit_rows}, device_) {
  // Who shares with whom would change a request's bits.
  if (!setup.pass.batch_invariant) {
    sharing_ = {setup.memory.caches, setup.cache, setup.memory.page_size, setup.memory.cache_dtype};
  }
  // NCCL connects ranks when they first exchange something, which is left to a step that runs.
  if (uses_graphs_ && pads_ && ranks_ == nullptr) prepare_graphs();
}

/// A graph holds the addresses of the inputs and the scores, so those get their room first.
void Runner::prepare_graphs() {
  const std::vector<StepShape> shapes = shapes_.usual();
  for (int mark = 0; mark < runtime::Queue::kMarks; ++mark) stage(mark, shapes.back());
  StepShape largest = shapes.front();
  largest.rows = setup_.max_logit_rows;
  largest.rest = std::int64_t{largest.rows} * kernels::mask_words(vocabulary_) +
                 kUsualAdjustments * ops::kWordsIn<kernels::TokenAdjustment>;
  reserve(inputs_, StepInputs(largest, vocabulary_).words.taken() + largest.rest, false);
  reserve(scores_, StepScores(largest).words.taken(), false);
  for (const StepShape& shape : shapes)
    queue_.prepare(key_of(shape), [&] { compute(shape, true); });
}

Runner::~Runner() {
  queue_.drain();
  if (ranks_ == nullptr || ranks_->rank() > 0 || is_out_of_step_) return;
  try {
    Announcement end;
    ranks_->broadcast(std::as_writable_bytes(std::span(&end, 1)));
  } catch (...) {
    return;  // They have gone already.
  }
}

void Runner::interrupt_followers() {
  is_out_of_step_ = true;
  Announcement interruption{{}, 0, 1};
  ranks_->broadcast(std::as_writable_bytes(std::span(&interruption, 1)));
}

bool Runner::follow() {
  for (Announcement next;;) {
    ranks_->broadcast(std::as_writable_bytes(std::span(&next, 1)));
    if (next.shape.tokens == 0) return next.is_interruption != 0;
    const int mark = next_mark();
    stage(mark, next.shape);
    run_part(slots_[mark], next.is_first != 0);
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
  // Only the log-probabilities of prompts take more than one part.
  for (bool is_first = true;; is_first = false) {
    const std::size_t count = std::min<std::size_t>(queries.size(), setup_.max_logit_rows);
    queue_part(mark, chunks, queries.first(count), is_first);
    queries = queries.subspan(count);
    if (queries.empty()) break;
    read_part(mark);
  }
  turn_ = !turn_;
}

void Runner::launch(const DraftStep& step) {
  const runtime::TraceRange range("fulmen draft");
  const int mark = next_mark();
  if (step.is_collected) uncollected_.push_back(mark);
  const StepShape shape = shapes_.of(step);
  HistoryPlaces history = history_places();
  history.own = history.drafts;
  const StepInputs staged = stage(mark, shape);
  write_batch(step.chunks, staged);
  write_drafts(step, staged);
  write_queries(step.queries, step.passes, history, staged);
  patch_drafting(step, history, staged);
  submit(mark, step.is_collected ? step.queries : std::span<const Query>(), true);
}

Answers Runner::collect() {
  const runtime::TraceRange range("fulmen collect");
  const int mark = uncollected_.front();
  uncollected_.pop_front();
  read_part(mark);
  return std::exchange(slots_[mark].results, {});
}

HistoryPlaces Runner::history_places() const {
  const int rows = setup_.max_logit_rows;
  return {.own = turn_ ? rows : 0, .last = turn_ ? 0 : rows, .drafts = 2 * rows};
}

bool Runner::looks_up_drafts() const {
  return setup_.speculation && !setup_.speculation->has_network();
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
  const std::int64_t input_words = StepInputs(shape, vocabulary_).words.taken() + shape.rest;
  const std::int64_t score_words = StepScores(slot.shape).words.taken();
  reserve(slot.inputs, input_words, true);
  reserve(slot.sampled, std::int64_t{2} * shape.rows, true);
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

void Runner::queue_part(int mark, std::span<const Chunk> chunks, std::span<const Query> queries,
                        bool is_first) {
  const int lora_tiles = lora_.count_tiles(chunks);
  StepShape shape = shapes_.of(chunks, queries, pads_ && lora_tiles == 0);
  const std::vector<SharingRun> runs = sharing_.find(chunks);
  if (!runs.empty()) shape.sharers = shape.sequences;
  shape.lora_tiles = lora_tiles;
  shape.lora_loads = lora_.find_missing(chunks);
  const bool looks_up = shape.kind == StepKind::kVerify && looks_up_drafts();
  const std::int64_t texts_at = shape.rest;
  if (looks_up) shape.rest += words_of_lookups(chunks);
  const HistoryPlaces history = history_places();
  const StepInputs staged = stage(mark, shape);
  write_batch(chunks, staged);
  write_runs(chunks, runs, setup_.memory.page_size, staged);
  write_queries(queries, 1, history, staged);
  lora_.write_tiles(chunks, staged.lora_tiles);
  if (shape.next_tokens > 0) write_next_tokens(chunks, queries, staged);
  write_padding(static_cast<int>(chunks.size()), memory_.padding_page(), staged);
  if (shape.kind == StepKind::kVerify) patch_verifying(chunks, history, staged);
  if (looks_up) write_lookups(chunks, history, texts_at, staged);
  submit(mark, queries, is_first);
}

void Runner::submit(int mark, std::span<const Query> queries, bool is_first) {
  Slot& slot = slots_[mark];
  const StepShape& shape = slot.shape;
  is_out_of_step_ = true;
  if (Announcement next{shape, is_first ? 1 : 0}; ranks_ != nullptr) {
    ranks_->broadcast(std::as_writable_bytes(std::span(&next, 1)));
  }
  run_part(slot, is_first);
  is_out_of_step_ = false;

  slot.top_counts.clear();
  for (const Query& query : queries) slot.top_counts.push_back(query.settings.top_logprobs);
  move(sampled_, slot.sampled, std::ssize(queries) * (shape.kind == StepKind::kVerify ? 2 : 1));
  if (std::ranges::any_of(slot.top_counts, [](int count) { return count >= 0; })) {
    move(scores_, slot.scores, StepScores(shape).words.taken());
  }
  queue_.set_mark(mark);
}

void Runner::run_part(const Slot& slot, bool is_first) {
  const StepShape& shape = slot.shape;
  const std::int64_t words = StepInputs(shape, vocabulary_).words.taken() + shape.rest;
  if (ranks_ != nullptr)
    ranks_->broadcast(std::as_writable_bytes(std::span(row_of(slot.inputs.view()), words)));
  lora_.load_missing(shape.lora_loads);
  move(slot.inputs, inputs_, words);

  // Steps with a prompt in them seldom recur, and are long enough to hide their launches.
  const bool has_prompt = shape.kind == StepKind::kPlain
                              ? shape.tokens != shape.sequences
                              : shape.kind == StepKind::kDraft && shape.rows == 0;
  if (uses_graphs_ && is_first && !has_prompt) {
    queue_.repeat(key_of(shape), [&] { compute(shape, true); });
  } else {
    compute(shape, is_first);
  }
}

runtime::Queue::WorkKey Runner::key_of(const StepShape& shape) const {
  return {static_cast<int>(shape.kind),
          shape.passes,
          shape.sequences,
          shape.tokens,
          shape.rows,
          shape.top_width,
          shape.table_width,
          shape.sharers,
          shape.lora_tiles,
          shape.lora_tiles > 0 ? lora_.version() : 0,
          inputs_.view().shape[0],
          scores_.view().shape[0]};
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
  const StepInputs in(shape, vocabulary_, inputs_.view());
  finish_inputs(shape, in);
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
  pass.set_dry(!is_first);  // A later part only needs to find the first one's states.
  layers::Residual stream = model.embed(pass);
  const TensorView states = model.body(pass, stream);
  pass.set_dry(false);
  if (shape.rows > 0) sample(model.head(pass, states, in.query_tokens), shape, in, 0);
  if (batch.has_drafts) accept_drafts(shape, in);
  if (speculation && is_first) speculation->fill(pass, states, in.next_tokens, memory_.features());
}

void Runner::compute_drafts(const StepShape& shape) {
  const Speculation& speculation = setup_.speculation.value();
  const StepInputs in(shape, vocabulary_, inputs_.view());
  finish_inputs(shape, in);
  const int rows = shape.rows / shape.passes;
  for (int i = 0; i < shape.passes; ++i) {
    const std::vector<PagedCache> caches =
        memory_.caches(in.page_tables, i == 0 ? in.lengths : select(in.later_lengths, i - 1));
    layers::Batch batch = batch_of(shape, in, caches);
    if (i > 0) {
      batch.tokens = select(in.later_tokens, i - 1);
      batch.positions = select(in.later_positions, i - 1);
      batch.cu_seqlens.reset();
      batch.initial_slots = i == 1 ? in.final_slots : in.later_slots;
      batch.final_slots = in.later_slots;
    }
    layers::Pass pass = pass_over(batch);
    const TensorView states = speculation.body(
        pass, i == 0 ? std::optional(in.feature_rows) : std::nullopt, memory_.features());
    if (rows == 0) return;
    sample(speculation.head(pass, states, slice(in.query_tokens, 0, std::int64_t{i} * rows, rows)),
           shape, in, i * rows);
  }
}

void Runner::finish_inputs(const StepShape& shape, const StepInputs& in) const {
  if (shape.most_patches() == 0) return;
  const kernels::LastRound last{row_of(accepted_.view()), row_of(history_.view())};
  if (looks_up_drafts()) {
    ops::look_up_drafts({last, shape.sequences, setup_.speculation->longest_match,
                         row_of<kernels::NgramLookup>(in.lookups), row_of(in.rest)},
                        in.tokens, queue_.context());
  }
  ops::patch_inputs(
      {last, row_of(in.patch_count), row_of<kernels::Patch>(in.patches), row_of(inputs_.view())},
      in.tokens, queue_.context());
}

void Runner::accept_drafts(const StepShape& shape, const StepInputs& in) const {
  ops::accept_drafts({.sequences = shape.sequences,
                      .page_size = setup_.memory.page_size,
                      .offsets = row_of(in.cu_seqlens),
                      .longest = row_of(in.longest),
                      .tokens = row_of(in.tokens),
                      .positions = row_of(in.positions),
                      .sampled = row_of(sampled_.view()),
                      .echo = row_of(sampled_.view(), shape.rows),
                      .accepted = row_of(accepted_.view()),
                      .replays = row_of<kernels::ReplayRow>(in.replays)},
                     in.tokens, queue_.context());
  std::vector<ops::ReplayedLayer> layers;
  for (std::size_t i = 0; const layers::StateSpec& spec : setup_.memory.states) {
    const layers::StatePools& pools = memory_.states()[i++];
    layers.push_back({pools.projected, pools.convolved, pools.gates, spec.log_rate, spec.decay_bias,
                      pools.convolution, pools.memory});
  }
  ops::replay_states(layers, in.replays, queue_.context());
}

void Runner::read_part(int mark) {
  queue_.wait_for(mark);
  Slot& slot = slots_[mark];
  const StepShape& shape = slot.shape;
  const StepScores scores(shape, slot.scores.view());
  const std::int32_t* sampled = row_of(slot.sampled.view());
  const auto count = static_cast<int>(slot.top_counts.size());
  for (int query = 0; query < count; ++query) {
    const int row = row_of_query(query, count, shape.passes);
    TokenLogprobs& result = slot.results.queries.emplace_back();
    result.token = sampled[row];
    if (slot.top_counts[query] < 0) continue;
    result.logprob = *row_of<float>(scores.logprobs, row);
    for (int i = 0; i < slot.top_counts[query]; ++i) {
      result.top.emplace_back(row_of(scores.top_tokens, row)[i],
                              row_of<float>(scores.top_logprobs, row)[i]);
    }
  }
  if (shape.kind == StepKind::kVerify)
    slot.results.tokens.assign(sampled + count, sampled + count + count);
}

}  // namespace fulmen::engine
