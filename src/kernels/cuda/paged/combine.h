// The small kernels before and after the paged kernel.
#pragma once

#include "kernels/cuda/paged/decode/short_split.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

struct PagedCall;

void clear_counter(int* counter, const Launch& launch);

/// Finishes the tiles that were cut, merging their partial results in the order of their keys.
void merge_partials(const PagedCall& call, const Launch& launch);

/// Finishes a short kernel's rows, each of which has a partial result for each part.
void merge_parts(const PagedCall& call, ShortSplit cut, const Launch& launch);

}  // namespace fulmen::kernels::cuda
