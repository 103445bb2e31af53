// The small kernels before and after the paged kernel.
#pragma once

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

struct PagedCall;

void clear_counter(int* counter, const Launch& launch);

/// Finishes the tiles that were cut, merging their partial results in the order of their keys.
void merge_partials(const PagedCall& call, const Launch& launch);

/// Finishes a short kernel's rows, each of which has so many partial results, 32 at most.
void merge_parts(const PagedCall& call, int parts, const Launch& launch);

}  // namespace fulmen::kernels::cuda
