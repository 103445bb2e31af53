#include "ops/offsets.h"

#include "ops/host_copies.h"

namespace fulmen::ops {

void check_offsets(const Checks& check, Offsets offsets, const Context& context) {
  HostCopies host(check, context);
  if (!host.can_read()) return;
  host.bring(offsets.list.data, {{offsets.sequences + 1, offsets.list.stride}});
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

}  // namespace fulmen::ops
