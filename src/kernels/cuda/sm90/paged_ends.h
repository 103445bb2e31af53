// The small kernels before and after the paged kernel.
#pragma once

#include "kernels/cuda/common/paged_schedule.h"
#include "kernels/cuda/launch.h"

namespace fulmen::kernels::sm90 {

struct PagedResults;

void clear_counter(int* counter, const cuda::Launch& launch);

/// Finishes the tiles that were cut, folding their partial results in the order of their keys.
void merge_partials(const PagedResults& results, const cuda::PagedPlan& plan,
                    const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90
