// A matrix product for every GPU. A block takes one tile, and copies operands into a ring of
// stages some steps ahead of `Product`, a WarpProduct or a ThreadProduct.
#include "fusefield/gemm/epilogues.cuh"
#include "fusefield/gemm/problem.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// `Piece` adjacent results are stored at once.
template <typename Product, int Stages, int Piece, typename Epilogue>
struct PortableGemm {
  using T = typename Product::T;

  static constexpr int min_blocks = Product::min_blocks;
  static constexpr int n_sums = Product::n_sums;
  static constexpr int depth = Product::A::depth;

  struct Args {
    const T *a, *b;
    typename Epilogue::Output* c;
    ProblemArgs problem;
    typename Epilogue::Args epilogue;
  };

  struct Stage {
    typename Product::A a;
    typename Product::B b;
  };

  DEVICE static void run(const Args& args) {
    const Problem problem = args.problem.template read<Product::transposed>();
    if (blockIdx.x >= problem.n_tiles(Product::width)) return;
    const Tile tile = problem.tile(blockIdx.x, Product::width, depth);
    Stage* const stages = shared_memory<Stage>();
    // It runs on past the last step, because without a branch copies can mingle with the products.
    const auto load = [&](int step, auto meanwhile) {
      Stage& stage = stages[u32(step) % Stages];
      const int l = (tile.first_step + step) * depth;
      const auto of_a = stage.a.template load<Product::n_threads>(
          args.a, problem.a_stride, problem.m, problem.k, tile.row, l);
      const auto of_b = stage.b.template load<Product::n_threads>(
          args.b, problem.b_stride, problem.n, problem.k, tile.column, l);
      commit_copies();
#ifdef X_PREFETCH
#pragma unroll
      for (int d = 1; d <= X_PREFETCH; ++d) {
        if (d < X_PREFETCH && step) continue;
        Product::A::prefetch(args.a, problem.a_stride, problem.m, problem.k, tile.row,
                             l + d * depth);
        if (Product::A::n_rows == depth)
          Product::B::prefetch(args.b, problem.b_stride, problem.n, problem.k, tile.column,
                               l + d * depth);
      }
#endif
      meanwhile();
      of_a.finish();
      of_b.finish();
    };

#pragma unroll
    for (int step = 0; step < Stages - 1; ++step) load(step, [] {});
    const Place place{problem, tile, int(threadIdx.x), Product::n_threads};
    const typename Epilogue::template Pass<n_sums, Product> epilogue(args.epilogue, place);
    SumOf<T> sums[n_sums] = {};
#pragma unroll 1
    for (int step = 0; step < tile.n_steps; ++step) {
      wait_for_copies<Stages - 2>();
      __syncthreads();  // this step has arrived, and the one before is no longer read
      const Stage& stage = stages[u32(step) % Stages];
      load(step + Stages - 1, [&] { Product::multiply(sums, stage.a, stage.b); });
    }
    wait_for_copies<0>();
    float values[n_sums];
    to_floats(values, sums);
    epilogue.apply(values);
    store_fragment<Product, Piece>(args.c, problem, tile, values);
  }
};

}  // namespace fusefield
