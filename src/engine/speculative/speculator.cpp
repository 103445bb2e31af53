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
int kind_of(const NgramMatch& match) {
  const auto octave = static_cast<int>(std::bit_width(static_cast<unsigned>(match.length - 1)));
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

Speculator::Census Speculator::census_of(std::span<Completion* const> completions) const {
  Census census{{static_cast<int>(completions.size())}, {}, {}};
  for (int place = 0; place < census.load.sequences; ++place) {
    const Completion& completion = *completions[place];
    census.load.keys += completion.size();
    if (!completion.takes_drafts() || completion.size() + speculation_.drafts > longest_) continue;
    if (speculation_.reads_features() && completion.drafting.step + 1 != steps_) continue;
    Candidate candidate{place, completion.request().sampling.temperature > 0 ? 1 : 0, {}};
    if (!speculation_.has_network()) {
      candidate.match =
          find_ngram(completion, speculation_.shortest_match, speculation_.longest_match);
      if (candidate.match.length == 0) continue;
      candidate.kind = kind_of(candidate.match);
    }
    ++census.counts[candidate.kind];
    census.candidates.push_back(candidate);
  }
  return census;
}

bool Speculator::would_draft(std::span<Completion* const> completions) const {
  const Census census = census_of(completions);
  return !census.candidates.empty() && policy_.choose(census.load, census.counts).drafts > 0;
}

DrafterWork Speculator::plan(std::span<Chunk> chunks, bool may_draft) {
  Launched& step = launched_.emplace_back();
  step.is_timed = std::ranges::all_of(chunks, decodes);
  std::vector<Completion*> completions;
  for (const Chunk& chunk : chunks) {
    completions.push_back(&completion_of(chunk));
    step.load = {step.load.sequences + 1, step.load.keys + chunk.end};
  }
  DrafterWork work;
  if (may_draft && step.is_timed) add_drafts(chunks, completions, work);
  step.is_timed = step.is_timed && work.catch_up.chunks.empty();

  int tokens = 0;
  for (const Chunk& chunk : chunks) {
    Completion& completion = completion_of(chunk);
    const auto drafts = static_cast<int>(completion.drafts.size());
    step.drafts += drafts;
    tokens += chunk.end - chunk.begin;
    completion.drafting.step = steps_;
    completion.drafting.row = tokens - drafts - 1;
  }
  ++steps_;
  return work;
}

void Speculator::add_drafts(std::span<Chunk> chunks, std::span<Completion* const> completions,
                            DrafterWork& work) {
  const Census census = census_of(completions);
  DraftPlan plan = policy_.choose(census.load, census.counts);
  if (plan.drafts == 0) return;
  std::vector<Completion*> chosen;
  for (const auto& [place, kind, match] : census.candidates) {
    Completion& completion = *completions[place];
    if (plan.sequences[kind]-- <= 0) continue;
    // The token after the last draft needs a place too. Every other sequence may need a page.
    if (!cache_.reserve_ahead(completion, plan.drafts + 1, census.load.sequences - 1)) continue;
    if (speculation_.model && !catch_up(completion, work.catch_up)) continue;
    completion.drafting.kind = kind;
    chunks[place].end += plan.drafts;
    if (speculation_.has_network()) {
      chosen.push_back(&completion);
      work.needs_drafts_known = work.needs_drafts_known || completion.needs_drafts_known();
    } else {
      completion.drafts = continuation(completion, match.next, plan.drafts);
      if (completion.request().draft_logprobs < 0) continue;
      for (const std::int32_t draft : completion.drafts)
        completion.drafting.answers.push_back({draft, 0, {}});
    }
  }
  if (!chosen.empty()) ask_drafter(chosen, plan.drafts, work.drafts);
}

/// A draft model runs only for sequences that get drafts, and for at most a step's worth of missed
/// tokens at a time. Its first pass takes the last two tokens, so that its shape doesn't depend on
/// whether the last round's drafts were all accepted.
bool Speculator::catch_up(Completion& completion, DraftStep& step) {
  const int wanted = completion.size() - 2;
  const int begin = cache_.find_drafted(completion);
  const auto taken = static_cast<int>(step.tokens.size());
  const int end = std::min(wanted, begin + setup_.max_tokens - taken);
  if (begin < end) {
    step.tokens.resize(taken + end - begin);
    step.chunks.emplace_back(Chunk{&completion, begin, end}).copy_tokens(&step.tokens[taken]);
    cache_.set_drafted(completion, end);
  }
  return end == wanted;
}

void Speculator::ask_drafter(std::span<Completion* const> completions, int drafts,
                             DraftStep& step) const {
  const auto count = static_cast<int>(completions.size());
  const std::optional<int> mask = speculation_.mask_token();
  step.passes = mask ? 1 : drafts;
  step.queries.resize(completions.size() * drafts);
  for (int place = 0; place < count; ++place) {
    Completion& completion = *completions[place];
    const int last = completion.size() - 1;
    if (speculation_.model) step.tokens.push_back(completion.token(last - 1));
    const auto offset = static_cast<int>(step.tokens.size());
    step.tokens.push_back(completion.token(last));
    if (mask) {
      step.tokens.insert(step.tokens.end(), drafts, *mask);
      step.chunks.push_back({&completion, last, last + 1 + drafts});
    } else {
      step.chunks.push_back({&completion, last - 1, speculation_.model ? last + 1 : last});
    }
    if (speculation_.reads_features()) step.feature_rows.push_back(completion.drafting.row);
    for (int i = 0; i < drafts; ++i) {
      const int row = mask ? place * drafts + i : i * count + place;
      step.queries[row] = completion.draft_query(i);
      step.queries[row].token = mask ? offset + 1 + i : i == 0 ? offset : place;
      completion.drafts.push_back(-1 - row);
    }
  }
}

void Speculator::resolve(Completion& completion, std::span<const TokenLogprobs> drafted) {
  for (std::int32_t& draft : completion.drafts) {
    const TokenLogprobs& answer = drafted[-1 - draft];
    draft = std::max(answer.token, 0);  // Where there was none to choose, the device reads 0 too.
    if (completion.request().draft_logprobs >= 0) completion.drafting.answers.push_back(answer);
  }
}

int Speculator::verify(const Completion& completion, std::span<const TokenLogprobs> answers) {
  const std::vector<std::int32_t>& drafts = completion.drafts;
  const auto wrong = std::ranges::mismatch(drafts, answers, {}, {}, &TokenLogprobs::token).in1;
  const auto accepted = static_cast<int>(wrong - drafts.begin());
  policy_.count(completion.drafting.kind, static_cast<int>(drafts.size()), accepted);
  return accepted;
}

std::vector<std::vector<Replay>> Speculator::finish(std::span<Completion* const> verified) {
  std::vector<std::vector<Replay>> passes;
  // As in scheduling, all give back their last chunk's slots before any takes one.
  for (std::vector<Completion*> left(verified.begin(), verified.end()); !left.empty();) {
    const bool is_first = passes.empty();
    std::vector<Replay>& pass = passes.emplace_back();
    for (Completion* completion : left) {
      const Allocation& own = completion->allocation;
      const int before = own.computed;
      cache_.accept(*completion, completion->size() - 1, is_first);
      int& row = completion->drafting.row;
      const int first = is_first ? row : row + 1;
      row += own.computed - before;
      pass.push_back({{first, row + 1}, own.state.initial, own.state.final});
    }
    for (Completion* completion : left) cache_.commit(*completion);
    std::erase_if(left, [](const Completion* completion) {
      return completion->allocation.computed == completion->size() - 1;
    });
  }
  for (Completion* completion : verified) {
    completion->drafts.clear();
    if (speculation_.model) cache_.set_drafted(*completion, completion->size() - 2);
  }

  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(last_finish_, now);
  const Launched step = launched_.front();
  launched_.pop_front();
  policy_.time(step.load, step.drafts, step.is_timed ? std::optional(taken.count()) : std::nullopt);
  if (setup_.memory.states.empty()) passes.clear();
  return passes;
}

}  // namespace fulmen::engine
