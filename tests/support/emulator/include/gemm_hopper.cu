// Hopper's product as plain loops, with its arguments, tiles, fragments and epilogues. It reads the
// descriptions from which a GPU's driver makes tensor maps.
#include "fusefield/gemm/epilogues.cuh"

namespace fusefield {

namespace gmma {
enum class Major { K, MN };
template <Major, Major>
struct MMA_64x64x16_F32F16F16_SS;
struct MMA_64x64x32_S32S8S8_SS_TN;
}  // namespace gmma

enum class Store { elements, pairs, boxes };

struct alignas(64) MatrixBoxes {
  char* address;
  i64 n_columns, n_rows, row_bytes;
  char rest[96];

  // Null beyond the edges.
  template <typename T>
  T* at(i64 row, i64 column) const {
    const bool is_inside = row < n_rows && column < n_columns;
    return is_inside ? reinterpret_cast<T*>(address + row * row_bytes) + column : nullptr;
  }
};

inline float to_float(int8 code) { return code; }

template <typename T, typename Atom, int Width, bool Transposed, int Stages, Store How, int Boxes,
          typename Epilogue>
struct HopperGemm {
  using Output = typename Epilogue::Output;
  using Fragment = HopperFragment<Width>;

  static constexpr int min_blocks = 1, depth = 128 / sizeof(T), n_sums = Width / 2;

  struct Args {
    MatrixBoxes a, b, c_boxes;
    Output* c;
    ProblemArgs problem;
    typename Epilogue::Args epilogue;
  };

  static void run(const Args& args) {
    if (threadIdx.x < 128) return;
    const Problem problem = args.problem.template read<Transposed>();
    for (int index = blockIdx.x; index < problem.n_tiles(Width); index += gridDim.x) {
      const Tile tile = problem.tile(index, Width, depth);
      const Place place{problem, tile, int(threadIdx.x) - 128, 256};
      const typename Epilogue::template Pass<n_sums, Fragment> epilogue(args.epilogue, place);
      const int top = tile.row + Fragment::first_row(), left = place.first_column<Fragment>();
      float sums[n_sums];
      for (int i = 0; i < n_sums; ++i) {
        sums[i] = product(args, tile, top + Fragment::row(i), left + Fragment::column(i));
      }
      epilogue.apply(sums);
      if constexpr (How == Store::boxes) {
        for (int i = 0; i < n_sums; ++i) {
          Output* to =
              args.c_boxes.template at<Output>(top + Fragment::row(i), left + Fragment::column(i));
          if (to) *to = to_elements<Output>(Vector<float, 1>{sums[i]})[0];
        }
      } else {
        store_fragment<Fragment, How == Store::pairs ? 2 : 1>(args.c, problem, tile, sums);
      }
    }
  }

  static float product(const Args& args, const Tile& tile, int i, int j) {
    const int first = tile.first_step * depth;
    const i64 k = Transposed ? lesser(args.a.n_rows, args.b.n_rows)
                             : lesser(args.a.n_columns, args.b.n_columns);
    const int end = lesser<int>(first + tile.n_steps * depth, k);
    const T* a = Transposed ? args.a.template at<T>(first, i) : args.a.template at<T>(i, first);
    const T* b = Transposed ? args.b.template at<T>(first, j) : args.b.template at<T>(j, first);
    float sum = 0;
    for (int l = first; a && b && l < end; ++l) {
      sum += to_float(*a) * to_float(*b);
      a += Transposed ? args.a.row_bytes / sizeof(T) : 1;
      b += Transposed ? args.b.row_bytes / sizeof(T) : 1;
    }
    return sum;
  }
};

}  // namespace fusefield
