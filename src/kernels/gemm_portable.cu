// A matrix product for every GPU. A block takes one tile, and copies operands into a ring of
// stages some steps ahead of `Product`: a WarpProduct, SplitProduct or ThreadProduct.
#include "fusefield/gemm/epilogues.cuh"
#include "fusefield/gemm/problem.cuh"
#include "fusefield/ptx/memory.cuh"

namespace fusefield {

// `Piece` adjacent results are stored at once.
template <typename Product, int Stages, int Piece, typename Epilogue>
struct PortableGemm {
  using T = typename Product::T;

  static constexpr int min_blocks = Product::min_blocks;
  static constexpr int n_sums = Product::n_sums, n_threads = Product::n_threads;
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
    typename Product::A::template Held<n_threads> held_a;
    typename Product::B::template Held<n_threads> held_b;
    int l = tile.first_step * depth;
    // It runs on past the last step, because without a branch copies can mingle with the products.
    const auto start = [&](u32 step) {
      Stage& stage = stages[step % Stages];
      stage.a.template start<n_threads>(held_a, args.a, problem.a_stride, problem.m, problem.k,
                                        tile.row, l);
      stage.b.template start<n_threads>(held_b, args.b, problem.b_stride, problem.n, problem.k,
                                        tile.column, l);
      commit_copies();
      prefetch(args, problem, tile, l + 2 * depth);
    };
    const auto finish = [&](u32 step) {
      if constexpr (copies_through_registers) {
        stages[step % Stages].a.template finish<n_threads>(held_a);
        stages[step % Stages].b.template finish<n_threads>(held_b);
      }
      l += depth;
    };

#pragma unroll
    for (int step = 0; step < Stages - 1; ++step) {
      start(step);
      prefetch(args, problem, tile, l + depth);
      finish(step);
    }
    const Place place{problem, tile, int(threadIdx.x), n_threads};
    const typename Epilogue::template Pass<n_sums, Product> epilogue(args.epilogue, place);
    SumOf<T> sums[n_sums] = {};
#pragma unroll 1
    for (u32 step = 0; step < tile.n_steps; ++step) {
      wait_for_copies<Stages - 2>();
      __syncthreads();  // this step has arrived, and the one before is no longer read
      const Stage& stage = stages[step % Stages];
      start(step + Stages - 1);
      Product::multiply(sums, stage.a, stage.b);
      finish(step + Stages - 1);
    }
    wait_for_copies<0>();
    float values[n_sums];
    to_floats(values, sums);
    epilogue.apply(values);
    store_fragment<Product, Piece>(args.c, problem, tile, values);
  }

  // Registers hold one step, and tensor cores are done with one sooner than memory answers.
  DEVICE static void prefetch(const Args& args, const Problem& problem, const Tile& tile, int l) {
    if constexpr (copies_through_registers && Product::uses_tensor_cores) {
      Product::A::prefetch(args.a, problem.a_stride, problem.m, problem.k, tile.row, l);
      if constexpr (Product::transposed) {  // or else b is weights, which stay in the cache
        Product::B::prefetch(args.b, problem.b_stride, problem.n, problem.k, tile.column, l);
      }
    }
  }
};

}  // namespace fusefield
