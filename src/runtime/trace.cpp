#include "runtime/trace.h"

// Some packagings of the toolkit leave NVTX out.
#if defined(FULMEN_HAS_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

fulmen::runtime::TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }
fulmen::runtime::TraceRange::~TraceRange() { nvtxRangePop(); }
#else
fulmen::runtime::TraceRange::TraceRange(const char* /*name*/) {}
fulmen::runtime::TraceRange::~TraceRange() = default;
#endif
