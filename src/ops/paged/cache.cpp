#include "ops/paged/cache.h"

#include <algorithm>

#include "kernels/pages.h"
#include "ops/attention/head_layout.h"
#include "ops/attention/problem.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"

namespace fulmen::ops {
namespace {

using kernels::HeadScale;
using kernels::HeadShape;
using kernels::PageTable;

void check_pools(const Checks& check, Argument k, Argument v, Argument tokens) {
  check.input(k);
  check.input(v);
  check.rank(k, 4, "[pages, page_size, Hk, D]");
  if (k.view.dtype != tokens.view.dtype && k.view.dtype != DType::kFloat8E4M3) {
    check.fail(Error::Kind::kType, k.name, " has dtype ", k.view.dtype, "; expected ",
               tokens.view.dtype, ", the dtype of ", tokens.name, ", or ", DType::kFloat8E4M3);
  }
  check.same_dtype(v, k);
  const HeadShape pool = head_shape(k.view);
  if (pool.rows == 0) check.bad_value(k.name, " has page size 0; expected 1 or more");
  if (pool.heads == 0) check.bad_value(k.name, " has 0 heads; expected 1 or more");
  if (const int head_dim = head_shape(tokens.view).head_dim; pool.head_dim != head_dim) {
    check.bad_value(k.name, " has head dim ", pool.head_dim, "; expected ", head_dim, ", as ",
                    tokens.name, " has");
  }
  check_values_shape(check, v, k);
}

PageTable page_table(const Checks& check, const PagedCache& cache, int sequences) {
  const Argument entries{"page_table", cache.page_table};
  check.input(entries);
  check.dtype(entries, DType::kInt32);
  check.rank(entries, 2, "[B, max_pages]");
  check.shape(entries, {sequences, entries.view.shape[1]}, "a row for each sequence");
  const kernels::IndexList lengths = index_list(check, {"lengths", cache.lengths}, "[B]");
  check.shape({"lengths", cache.lengths}, {sequences}, "one for each sequence");

  const HeadShape pool = head_shape(cache.k_pages);
  const std::int64_t capacity = pool.batch == 0 ? 0 : entries.view.shape[1] * pool.rows;
  return {.entries = static_cast<const std::int32_t*>(entries.view.data),
          .sequence_stride = entries.view.strides[0],
          .entry_stride = entries.view.strides[1],
          .lengths = lengths,
          .pages = pool.batch,
          .page_size = pool.rows,
          .capacity = static_cast<int>(std::min<std::int64_t>(capacity, kernels::kMaxExtent))};
}

HeadScale head_scale(const Checks& check, const char* name, const CacheScale& scale, int kv_heads) {
  if (const auto* number = std::get_if<float>(&scale)) {
    check_scale(check, *number, name);
    return {.value = *number};
  }
  const Argument tensor{name, std::get<TensorView>(scale)};
  check.input(tensor);
  check.dtype(tensor, DType::kFloat32);
  const bool single = std::ranges::all_of(shape_of(tensor.view), [](auto n) { return n == 1; });
  if (!single) check.shape(tensor, {kv_heads}, "one for each key/value head, or a single element");
  return {static_cast<const float*>(tensor.view.data), single ? 0 : tensor.view.strides[0]};
}

}  // namespace

TokenBatch token_batch(const Checks& check, Argument tokens, const char* offsets_name,
                       const std::optional<TensorView>& offsets) {
  check.input(tokens);
  if (tokens.view.rank != (offsets ? 3 : 4)) {
    check.bad_value(tokens.name, " has shape ", shape_of(tokens.view), "; expected ",
                    offsets ? "3 dimensions, [T, H, D], with "
                            : "4 dimensions, [B, S, H, D], or [T, H, D] with ",
                    offsets_name);
  }
  check.floating(tokens);
  check_head_dim(check, tokens, kernels::kMaxWideKeyDim);
  if (!offsets) return {head_shape(tokens.view).batch, {}};
  const kernels::IndexList list = offset_list(check, {offsets_name, *offsets});
  return {static_cast<int>(offsets->shape[0] - 1), list};
}

kernels::PagePools page_pools(const Checks& check, const PagedCache& cache, Argument tokens,
                              int sequences, const CacheScale& k_scale, const CacheScale& v_scale) {
  check_pools(check, {"k_pages", cache.k_pages}, {"v_pages", cache.v_pages}, tokens);
  const int kv_heads = head_shape(cache.k_pages).heads;
  return {.k = head_tensor(cache.k_pages),
          .v = head_tensor(cache.v_pages),
          .k_scale = head_scale(check, "k_scale", k_scale, kv_heads),
          .v_scale = head_scale(check, "v_scale", v_scale, kv_heads),
          .table = page_table(check, cache, sequences)};
}

Backend paged_backend(const Checks& check, Backend option) {
  return require_backend(check, {check.device(), option, backend_variable()});
}

void bring_to_host(HostCopies& host, kernels::PagePools& pools, int sequences, int kv_heads) {
  PageTable& table = pools.table;
  host.bring(table.lengths.data, {{sequences, table.lengths.stride}});
  host.bring(table.entries,
             {{sequences, table.sequence_stride},
              {kernels::ceil_div(table.capacity, table.page_size), table.entry_stride}});
  host.bring(pools.k_scale.values, {{kv_heads, pools.k_scale.stride}});
  host.bring(pools.v_scale.values, {{kv_heads, pools.v_scale.stride}});
}

void check_lengths_and_scales(const Checks& check, const kernels::PagePools& pools, int sequences,
                              int kv_heads) {
  for (int head = 0; head < kv_heads; ++head) {
    check_scale(check, pools.k_scale[head], "k_scale[", head, "]");
    check_scale(check, pools.v_scale[head], "v_scale[", head, "]");
  }
  const PageTable& table = pools.table;
  for (int i = 0; i < sequences; ++i) {
    const int length = table.lengths[i];
    if (length >= 0 && length <= table.capacity) continue;
    check.bad_value("lengths[", i, "] is ", length, "; expected 0 to ", table.capacity,
                    table.pages == 0 ? ", as k_pages has no pages"
                                     : ", the tokens that a row of page_table holds when full");
  }
}

void check_pages(const Checks& check, const PageTable& table, int sequence,
                 kernels::Range positions) {
  if (positions.empty()) return;
  const int size = table.page_size;
  for (int entry = positions.begin / size; entry * size < positions.end; ++entry) {
    const int page = kernels::page_entry(table, sequence, entry * size);
    if (page >= 0 && page < table.pages) continue;
    check.bad_value("page_table[", sequence, ", ", entry, "] is ", page, "; expected 0 to ",
                    table.pages - 1, ", a page of k_pages");
  }
}

}  // namespace fulmen::ops
