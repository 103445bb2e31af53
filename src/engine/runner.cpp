#include "engine/runner.h"

#include <algorithm>
#include <numeric>

#include "core/views.h"
#include "ops/sampling.h"

namespace fulmen::engine {
namespace {

using kernels::SamplingRow;
using kernels::TokenAdjustment;
using ops::kWordsIn;

constexpr DType kInt = DType::kInt32;

TensorView corner(const ops::Tensor& tensor, std::int64_t rows, std::int64_t columns) {
  return slice(first_rows(tensor.view(), rows), 1, 0, columns);
}

}  // namespace

Staged::Staged(DType dtype, std::int64_t rows, std::int64_t columns, Device device)
    : host_(dtype, {rows, columns}, Device::cpu()), device_(dtype, {rows, columns}, device) {}

TensorView Staged::matrix(std::int64_t rows) const { return first_rows(device_.view(), rows); }

TensorView Staged::vector(std::int64_t rows) const { return select(swap_axes(matrix(rows)), 0); }

void Staged::upload(std::int64_t rows, std::int64_t columns, const Context& context) const {
  ops::copy(corner(host_, rows, columns), corner(device_, rows, columns), context);
}

void Staged::download(std::int64_t rows, std::int64_t columns, const Context& context) const {
  ops::copy(corner(device_, rows, columns), corner(host_, rows, columns), context);
}

Runner::Runner(const models::Model& model, const models::DecoderOptions& options, int max_sequences,
               int max_logprobs, const Context& context)
    : device_(model.token_table.device),
      context_(context),
      decoder_(model, options, context),
      tokens_(kInt, options.max_tokens, 1, device_),
      positions_(kInt, options.max_tokens, 1, device_),
      cu_seqlens_(kInt, max_sequences + 1, 1, device_),
      lengths_(kInt, max_sequences, 1, device_),
      page_table_(kInt, max_sequences, kernels::ceil_div(options.positions, options.page_size),
                  device_),
      query_tokens_(kInt, options.max_logit_rows, 1, device_),
      settings_(kInt, options.max_logit_rows, kWordsIn<SamplingRow>, device_),
      adjustments_(kInt, options.positions, kWordsIn<TokenAdjustment>, device_),
      sampled_(kInt, options.max_logit_rows, 1, device_),
      logprobs_(DType::kFloat32, options.max_logit_rows, 1, device_),
      top_tokens_(kInt, options.max_logit_rows, max_logprobs, device_),
      top_logprobs_(DType::kFloat32, options.max_logit_rows, max_logprobs, device_) {}

std::vector<TokenLogprobs> Runner::run(std::span<const Chunk> chunks,
                                       std::span<const Query> queries) {
  decoder_.forward(stage_batch(chunks));
  std::vector<TokenLogprobs> results;
  results.reserve(queries.size());
  // Only the log-probabilities of prompts take more than one round.
  while (!queries.empty()) {
    const std::size_t count = std::min<std::size_t>(queries.size(), settings_.rows());
    answer(queries.first(count), results);
    queries = queries.subspan(count);
  }
  return results;
}

models::Batch Runner::stage_batch(std::span<const Chunk> chunks) {
  int tokens = 0;
  int sequences = 0;
  std::int64_t most_pages = 0;
  for (const auto& [sequence, begin, end] : chunks) {
    std::copy_n(sequence->tokens.data() + begin, end - begin, tokens_.host(tokens));
    std::iota(positions_.host(tokens), positions_.host(tokens + end - begin), begin);
    std::ranges::copy(sequence->pages, page_table_.host(sequences));
    most_pages = std::max<std::int64_t>(most_pages, std::ssize(sequence->pages));
    *lengths_.host(sequences) = end;
    tokens += end - begin;
    *cu_seqlens_.host(++sequences) = tokens;
  }
  tokens_.upload(tokens, 1, context_);
  positions_.upload(tokens, 1, context_);
  cu_seqlens_.upload(sequences + 1, 1, context_);
  lengths_.upload(sequences, 1, context_);
  page_table_.upload(sequences, most_pages, context_);
  return {.tokens = tokens_.vector(tokens),
          .positions = positions_.vector(tokens),
          .cu_seqlens = cu_seqlens_.vector(sequences + 1),
          .lengths = lengths_.vector(sequences),
          .page_table = page_table_.matrix(sequences)};
}

void Runner::stage_queries(std::span<const Query> queries) {
  std::int64_t needed = 0;
  for (const Query& query : queries) needed += std::ssize(query.adjustments);
  if (needed > adjustments_.rows()) {
    adjustments_ = Staged(kInt, 2 * needed, adjustments_.columns(), device_);
  }

  int row = 0;
  int adjustments = 0;
  for (const Query& query : queries) {
    *query_tokens_.host(row) = query.token;
    SamplingRow& settings = *settings_.host<SamplingRow>(row++) = query.settings;
    settings.first_adjustment = adjustments;
    settings.adjustments = static_cast<int>(query.adjustments.size());
    std::ranges::copy(query.adjustments, adjustments_.host<TokenAdjustment>(adjustments));
    adjustments += settings.adjustments;
  }
  query_tokens_.upload(row, 1, context_);
  settings_.upload(row, settings_.columns(), context_);
  adjustments_.upload(adjustments, adjustments_.columns(), context_);
}

void Runner::answer(std::span<const Query> queries, std::vector<TokenLogprobs>& results) {
  const std::int64_t rows = std::ssize(queries);
  stage_queries(queries);
  ops::sample(decoder_.logits(query_tokens_.vector(rows)), settings_.matrix(rows),
              adjustments_.matrix(adjustments_.rows()),
              {sampled_.vector(rows), logprobs_.vector(rows), top_tokens_.matrix(rows),
               top_logprobs_.matrix(rows)},
              context_);

  int widest = 0;
  for (const Query& query : queries) widest = std::max(widest, query.settings.top_logprobs);
  sampled_.download(rows, 1, context_);
  logprobs_.download(rows, 1, context_);
  top_tokens_.download(rows, widest, context_);
  top_logprobs_.download(rows, widest, context_);
  for (std::int64_t row = 0; row < rows; ++row) {
    TokenLogprobs& result = results.emplace_back();
    result.token = *sampled_.host(row);
    result.logprob = *logprobs_.host<float>(row);
    for (int i = 0; i < queries[row].settings.top_logprobs; ++i) {
      result.top.emplace_back(top_tokens_.host(row)[i], top_logprobs_.host<float>(row)[i]);
    }
  }
}

}  // namespace fulmen::engine
