#include "kernels/cpu/gemm/reorder.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

template <typename Element>
void reorder_as(const ReorderParams& params, int threads) {
  const std::int64_t rows = std::int64_t{params.gemm.batch} * params.gemm.m;
  const double cost = kCostPerElement * static_cast<double>(rows) * params.columns;
  parallel_for(rows, useful_threads(cost, threads), [&](std::int64_t index) {
    const auto batch = static_cast<int>(index / params.gemm.m);
    const auto row = static_cast<int>(index % params.gemm.m);
    Element* to = static_cast<Element*>(params.to.data) + params.to.offset(batch, row, 0);
    std::fill_n(to, params.columns, 0);
    params.for_each_element<Element>(batch, row, 0, 1,
                                     [to](int column, Element value) { to[column] = value; });
  });
}

}  // namespace

void reorder(const ReorderParams& params, int threads) {
  if (size_of(params.to.dtype) == 2) return reorder_as<std::uint16_t>(params, threads);
  reorder_as<std::uint32_t>(params, threads);
}

}  // namespace fulmen::kernels::cpu
