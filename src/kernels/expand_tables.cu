// From 8-bit tables to floating-point ones. A row of blocks takes a level.
#include "fusefield/grids/grid.cuh"
#include "fusefield/quantized/codes.cuh"

namespace fusefield {

// All levels are made of runs of `Run` codes, and a thread takes one.
template <typename Codes, typename T, int Run>
struct ExpandTables {
  static constexpr int min_blocks = 1;

  struct Job {
    u32 first_run, n_runs;
  };

  struct Args {
    const signed char* codes;
    const float* scales;  // of the launch's levels
    T* tables;
    Job levels[max_levels_per_launch];
  };

  DEVICE static void run(const Args& args) {
    const Job level = args.levels[blockIdx.y];
    if (global_thread_index() >= level.n_runs) return;
    const i64 first = Run * (level.first_run + global_thread_index());
    const auto codes = load_vector<Run>(args.codes + first);
    store_vector(args.tables + first,
                 narrow<T>(decode_times<Codes>(codes, args.scales[blockIdx.y])));
  }
};

}  // namespace fusefield
