// Applies a functor to a parameter vector. Threads stride over groups of N parameters, and the few
// that are left over go one by one.
#include "fusefield/common.cuh"
#include "fusefield/optimizers/elementwise.cuh"

namespace fusefield {

template <typename Step, int N>
struct ForEachParam {
  static constexpr int min_blocks = 1;

  struct Args {
    const int* enabled;  // null means yes
    i64 n_params;
    Step step;
  };

  DEVICE static void run(const Args& args) {
    if ((args.enabled && !*args.enabled) || !args.step.is_due()) return;
    const i64 thread = global_thread_index(), n_groups = args.n_params / N;
    for (i64 group = thread; group < n_groups; group += i64(gridDim.x) * blockDim.x) {
      args.step.template apply<N>(group * N);
    }
    if constexpr (N > 1) {
      if (thread < args.n_params % N) args.step.template apply<1>(n_groups * N + thread);
    }
    if (thread == 0) args.step.once();
  }
};

}  // namespace fusefield
