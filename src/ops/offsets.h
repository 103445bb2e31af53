// Checks the values inside a list of offsets, such as cu_seqlens.
#pragma once

#include "fulmen/tensor.h"
#include "kernels/params/attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// Offsets that cut `rows` rows into `sequences` sequences. Rows before the first offset and after
/// the last are spare.
struct Offsets {
  const char* name;
  kernels::IndexList list;
  int sequences;
  int rows;
};

/// Throws if an offset is negative, below the one before it or past the rows. Offsets on a GPU are
/// checked only under FULMEN_CHECK, and not while a graph is captured, because it takes a wait.
void check_offsets(const Checks& check, Offsets offsets, const Context& context);

}  // namespace fulmen::ops
