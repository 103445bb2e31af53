// What was compiled into this library. Code that calls GPU kernels sits behind these.
#pragma once

namespace fulmen::runtime {

struct Build {
  bool cuda = false;
  bool sm90 = false;
};

inline constexpr Build kBuild{
#ifdef FULMEN_HAS_CUDA
    .cuda = true,
#endif
#ifdef FULMEN_HAS_SM90
    .sm90 = true,
#endif
};

}  // namespace fulmen::runtime
