// A kernel whose only argument is a tensor map, for tests of the launcher.
#include "fusefield/common.cuh"

namespace fusefield {

struct TakeTensorMap {
  static constexpr int min_blocks = 1;

  struct alignas(64) Args {
    char map[128];
  };

  DEVICE static void run(const Args&) {}
};

}  // namespace fusefield
