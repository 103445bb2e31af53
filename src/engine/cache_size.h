// Decides how many pages and slots of recurrent state the cache has.
#pragma once

#include "engine/setup.h"

namespace fulmen::engine {

/// Sets `info.pages` and `memory.state_slots`, once the weights are loaded.
///
/// Recurrent states take up to half of the budget, or as much again as the pages that were asked
/// for. By default there are never more pages than all the sequences of a step could fill.
void size_cache(const EngineOptions& options, Setup& setup);

}  // namespace fulmen::engine
