#include "ops/offsets.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "kernels/cuda/stream.h"
#include "ops/build.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {
namespace {

void check_on_host(const Checks& check, const Offsets& offsets) {
  int previous = 0;
  for (int i = 0; i <= offsets.sequences; ++i) {
    const int offset = offsets.list[i];
    if (offset < previous || offset > offsets.rows) {
      check.bad_value(offsets.name, "[", i, "] is ", offset, "; expected ", previous, " to ",
                      offsets.rows, ", as offsets never decrease and stay within the rows");
    }
    previous = offset;
  }
}

}  // namespace

void check_offsets(const Checks& check, const Offsets& offsets, const Context& context) {
  if (check.device().type == Device::Type::kCpu) {
    check_on_host(check, offsets);
  } else if constexpr (kBuild.cuda) {
    if (!checks_gpu_values()) return;
    const GpuCall call(check, context);
    if (kernels::cuda::is_capturing(call.launch())) return;

    // Copies all the memory between the first offset and the last, whichever way the stride runs.
    const std::int64_t last = offsets.sequences * offsets.list.stride;
    const std::int64_t lowest = std::min<std::int64_t>(last, 0);
    std::vector<std::int32_t> span(std::abs(last) + 1);
    kernels::cuda::copy_to_host(span.data(), offsets.list.data + lowest,
                                span.size() * sizeof(std::int32_t), call.launch());
    Offsets copied = offsets;
    copied.list.data = span.data() - lowest;
    check_on_host(check, copied);
  }
}

}  // namespace fulmen::ops
