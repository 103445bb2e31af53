#include "engine/speculative/speculator.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace fulmen::engine {
namespace {

Completion& completion_of(const Chunk& chunk) { return static_cast<Completion&>(*chunk.sequence); }

bool decodes(const Chunk& chunk) {
  return !chunk.sequence->generated.empty() && chunk.begin + 1 == chunk.sequence->size();
}

/// Matches of 1 or 2 tokens, of up to 4, of up to 8, and longer ones.
int kind_of(int match) {
  const auto octave = static_cast<int>(std::bit_width(static_cast<unsigned>(match - 1)));
  return std::clamp(octave - 1, 0, kDraftKinds - 1);
}

}  // namespace

Speculator::Speculator(const Setup& setup, KvCache& cache)
    : setup_(setup),
      speculation_(*setup.speculation),
      cache_(cache),
      policy_(speculation_.drafts, speculation_.most_tokens, speculation_.is_adaptive),
      longest_(setup.memory.positions) {
  if (speculation_.model) longest_ = std::min(longest_, speculation_.model->shape().context);
}

Speculator::Census Speculator::census_of(std::span<const Chunk> chunks, int unseen) const {
  Census census{{static_cast<int>(chunks.size())}, {}, {}};
  for (int place = 0; place < census.load.sequences; ++place) {
    const Completion& completion = completion_of(chunks[place]);
    census.load.keys += completion.size();
    if (!completion.takes_drafts()) continue;
    if (completion.size() + chunks[place].shift.most + speculation_.drafts > longest_) continue;
    if (speculation_.reads_features() && completion.drafting.step + 1 != steps_) continue;
    // Its caller makes the masks before the step is scheduled.
    if (completion.awaits_masks() && completion.allocation.computed == completion.size()) continue;
    Candidate candidate{place, completion.request().sampling.temperature > 0 ? 1 : 0, {}};
    if (!speculation_.has_network()) {
      candidate.match = find_ngram(completion, std::max(speculation_.shortest_match - unseen, 1),
                                   speculation_.longest_match);
      census.unmatched += candidate.match.length == 0 ? 1 : 0;
      if (candidate.match.length == 0) continue;
      candidate.kind = kind_of(candidate.match.length + unseen);
    }
    ++census.counts[candidate.kind];
    census.candidates.push_back(candidate);
  }
  return census;
}

bool Speculator::would_draft(std::span<const Chunk> chunks) const {
  const Census census = census_of(chunks, 1);
  return !census.candidates.empty() && policy_.choose(census.load, census.counts).drafts > 0;
}

DrafterWork Speculator::propose(std::span<const Chunk> chunks) {
  DrafterWork work;
  if (chunks.empty() || !std::ranges::all_of(chunks, decodes)) return work;
  const Census census = census_of(chunks, 0);
  // Behind a running round, matches are those from before it. To wait costs less than to find a new
  // one a round late.
  const bool is_ahead = chunks.front().shift.place >= 0;
  if (is_ahead && census.unmatched > 0) return work;
  // The shape of its first pass follows what was accepted.
  if (is_ahead && speculation_.is_recurrent()) return work;
  DraftPlan plan = policy_.choose(census.load, census.counts);
  if (plan.drafts == 0) return work;
  std::vector<Chunk> chosen;
  for (const auto& [place, kind, match] : census.candidates) {
    const Chunk& chunk = chunks[place];
    Completion& completion = completion_of(chunk);
    if (plan.sequences[kind]-- <= 0) continue;
    // The token after the last draft needs a place too. Every other sequence may need a page.
    const int end = chunk.end + chunk.shift.most + plan.drafts + 1;
    if (!cache_.reserve_ahead(completion, end, census.load.sequences - 1)) continue;
    if (speculation_.model && !catch_up(completion, work.catch_up)) continue;
    completion.drafting.kind = kind;
    completion.drafting.drafts_for = steps_;
    if (speculation_.has_network() || is_ahead) {
      completion.drafts.resize(plan.drafts);
      int index = static_cast<int>(chosen.size()) * plan.drafts;
      for (std::int32_t& draft : completion.drafts) draft = -1 - index++;
    } else {
      completion.drafts = continuation(completion, match.next, plan.drafts);
    }
    chosen.push_back(chunk);
    proposed_ = plan.drafts;
  }
  has_caught_up_ = has_caught_up_ || !work.catch_up.chunks.empty();
  if (speculation_.has_network()) ask_drafter(chosen, plan.drafts, work);
  return work;
}

bool Speculator::plan(std::span<Chunk> chunks) {
  const bool only_decodes = std::ranges::all_of(chunks, decodes);
  Launched& step = launched_.emplace_back();
  step.is_timed = only_decodes && !std::exchange(has_caught_up_, false);
  int room = speculation_.most_tokens - static_cast<int>(chunks.size());
  int tokens = 0;
  for (Chunk& chunk : chunks) {
    Completion& completion = completion_of(chunk);
    // Since drafts were proposed, a sequence may have lost its pages, and others may have come.
    const bool keeps = only_decodes && completion.drafting.drafts_for == steps_ &&
                       proposed_ <= room && completion.allocation.ahead > chunk.end + proposed_;
    if (!keeps) completion.drafts.clear();
    const auto proposed = static_cast<int>(completion.drafts.size());
    step.proposals.push_back({completion.drafting.kind, proposed});
    step.drafts += proposed;
    room -= proposed;
    step.load = {step.load.sequences + 1, step.load.keys + chunk.end};
    completion.keep_masked_drafts();
    if (completion.drafts.empty()) {
      if (proposed > 0) policy_.count(completion.drafting.kind, proposed, 0);
      if (chunk.shift.place < 0) completion.drafting.answers.clear();
    }
    tokens += chunk.end - chunk.begin;
    completion.drafting.step = steps_;
    completion.drafting.row = tokens - 1;
    chunk.end += static_cast<int>(completion.drafts.size());
    tokens += static_cast<int>(completion.drafts.size());
  }
  ++steps_;
  proposed_ = 0;
  if (std::ranges::none_of(chunks, &Chunk::drafts)) return false;
  for (const Chunk& chunk : chunks)
    cache_.open_round(*chunk.sequence, chunk.begin, chunk.end + chunk.shift.most);
  return true;
}

/// A draft model runs only for sequences that get drafts, and for at most a step's worth of missed
/// tokens at a time. Its first pass takes the last two tokens, so that its shape doesn't depend on
/// whether the last round's drafts were all accepted. A recurrent one's takes all those that its
/// state lacks, up to a round's worth.
bool Speculator::catch_up(Completion& completion, DraftStep& step) {
  const int wanted = completion.size() - 2;
  const bool is_recurrent = speculation_.is_recurrent();
  const int begin = is_recurrent ? completion.allocation.drafted : cache_.find_drafted(completion);
  if (is_recurrent) {
    if (begin >= completion.size() || !cache_.take_draft_slot(completion)) return false;
    if (completion.size() - begin <= 1 + speculation_.drafts) return true;
  }
  const auto taken = static_cast<int>(step.tokens.size());
  const int end = std::min(wanted, begin + setup_.max_tokens - taken);
  if (begin < end) {
    step.tokens.resize(taken + end - begin);
    step.chunks.emplace_back(Chunk{&completion, begin, end}).copy_tokens(&step.tokens[taken]);
    cache_.set_drafted(completion, end);
  }
  return std::max(begin, end) >= wanted;
}

void Speculator::ask_drafter(std::span<const Chunk> chunks, int drafts, DrafterWork& work) {
  DraftStep& step = work.drafts;
  const std::optional<int> mask = speculation_.mask_token();
  step.passes = mask ? 1 : drafts;
  for (int place = 0; place < std::ssize(chunks); ++place) {
    Completion& completion = completion_of(chunks[place]);
    const Shift shift = chunks[place].shift;
    const int last = completion.size() - 1;
    const int first = speculation_.is_recurrent() ? completion.allocation.drafted : last - 1;
    if (speculation_.model) {
      for (int position = first; position < last; ++position)
        step.tokens.push_back(completion.token(position));
      cache_.set_drafted(completion, last + 1);
    }
    const auto offset = static_cast<int>(step.tokens.size());
    step.tokens.push_back(completion.token(last));
    if (mask) {
      step.tokens.insert(step.tokens.end(), drafts, *mask);
      step.chunks.push_back({&completion, last, last + 1 + drafts, shift});
    } else {
      step.chunks.push_back({&completion, first, speculation_.model ? last + 1 : last, shift});
    }
    if (speculation_.reads_features()) step.feature_rows.push_back(completion.drafting.row);
    completion.ask_for_drafts(drafts, step.queries);
    for (int i = 0; i < drafts; ++i)
      step.queries[place * drafts + i].token = mask ? offset + 1 + i : i == 0 ? offset : place;
    work.needs_drafts_known = work.needs_drafts_known || completion.needs_tokens(drafts);
    step.is_collected =
        step.is_collected || work.needs_drafts_known || completion.request().draft_logprobs >= 0;
  }
}

int Speculator::verify(int place, Tokens drafts, std::span<const TokenLogprobs> answers) {
  const auto wrong = std::ranges::mismatch(drafts, answers, {}, {}, &TokenLogprobs::token).in1;
  const auto accepted = static_cast<int>(wrong - drafts.begin());
  const Proposal& proposal = launched_.front().proposals[place];
  if (!drafts.empty()) policy_.count(proposal.kind, proposal.drafts, accepted);
  return accepted;
}

void Speculator::settle(int place, Completion& completion, int begin, int accepted) {
  cache_.close_round(completion, begin, accepted);
  completion.first_wanted += accepted;
  if (launched_.size() == 1) completion.drafting.row += accepted;
  // An update without a token has given up all pages.
  const bool was_drafted = launched_.front().proposals[place].drafts > 0;
  if (speculation_.model && !speculation_.is_recurrent() && was_drafted &&
      !completion.allocation.tables.empty())
    cache_.set_drafted(completion, completion.size() - 2);
}

void Speculator::finish() {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(last_finish_, now);
  const Launched& step = launched_.front();
  policy_.time(step.load, step.drafts, step.is_timed ? std::optional(taken.count()) : std::nullopt);
  launched_.pop_front();
}

}  // namespace fulmen::engine
