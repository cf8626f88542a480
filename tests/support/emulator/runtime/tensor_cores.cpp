// mma, ldmatrix, stmatrix and wgmma, with the fragment layouts of the PTX manual.
#include <cstdint>
#include <cstring>

#include "runtime.h"

namespace emulator {
namespace {

using Half = uint16_t;
constexpr Half half_nan = 0xffff;

// The manual's groupID is a lane's row, and twice its threadID_in_group the first of two columns.
int row_of(int lane) { return lane / 4; }
int column_of(int lane) { return lane % 4 * 2; }

Half element(const unsigned* registers, int i) { return registers[i / 2] >> i % 2 * 16; }

// a0 to a7 of a 16x16 matrix A.
void gather_a(Half (*a)[16], int lane, const unsigned* registers) {
  for (int i = 0; i < 8; ++i) {
    a[row_of(lane) + (i & 2 ? 8 : 0)][column_of(lane) + (i & 1) + (i & 4 ? 8 : 0)] =
        element(registers, i);
  }
}

// Adds A (16x16) times the transpose of B (n x 16) to the n / 2 sums that each lane holds.
void multiply(float* const* sums, const Half (*a)[16], const Half (*b)[16], int n, bool add,
              Format format) {
  const int depth = format == Format::float8 || format == Format::int8 ? 32 : 16;
  const auto widen = [format](const Half* row, int k) {
    if (format == Format::int8) return float(int8_t(row[k / 2] >> k % 2 * 8));
    if (format == Format::float8) return float8_to_float(row[k / 2] >> k % 2 * 8);
    return format == Format::half ? half_to_float(row[k]) : bfloat16_to_float(row[k]);
  };
  float wide_a[16][32], wide_b[256][32];
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < 16; ++row) wide_a[row][k] = widen(a[row], k);
    for (int column = 0; column < n; ++column) wide_b[column][k] = widen(b[column], k);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < n / 2; ++i) {
      const float* row = wide_a[row_of(lane) + (i & 2 ? 8 : 0)];
      const float* column = wide_b[i / 4 * 8 + column_of(lane) + (i & 1)];
      float products = 0;
      for (int k = 0; k < depth; ++k) products += row[k] * column[k];
      if (format == Format::int8) {
        int& sum = reinterpret_cast<int&>(sums[lane][i]);
        sum = (add ? sum : 0) + int(products);
      } else {
        sums[lane][i] = add ? sums[lane][i] + products : products;
      }
    }
  }
}

struct Mma {
  float* sums;
  const unsigned *a, *b;
  Format format;
};

void execute_mma(void* const* operands) {
  Half a[16][16], b[8][16];
  float* sums[32];
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& own = of_lane<Mma>(operands, lane);
    sums[lane] = own.sums;
    gather_a(a, lane, own.a);
    for (int i = 0; i < 4; ++i) {
      b[row_of(lane)][column_of(lane) + (i & 1) + (i & 2 ? 8 : 0)] = element(own.b, i);
    }
  }
  multiply(sums, a, b, 8, true, of_lane<Mma>(operands, 0).format);
}

// Lanes 8 m to 8 m + 7 give the rows of matrix m, which lives in register m of every lane.
struct Move {
  Half* row;
  unsigned* registers;
};

template <bool Transpose>
void execute_ldmatrix(void* const* operands) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int m = 0; m < 4; ++m) {
      const auto at = [&](int row, int column) -> unsigned {
        if (Transpose) std::swap(row, column);
        return of_lane<Move>(operands, 8 * m + row).row[column];
      };
      of_lane<Move>(operands, lane).registers[m] =
          at(row_of(lane), column_of(lane)) | at(row_of(lane), column_of(lane) + 1) << 16;
    }
  }
}

void execute_stmatrix(void* const* operands) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int m = 0; m < 4; ++m) {
      Half* row = of_lane<Move>(operands, 8 * m + row_of(lane)).row;
      std::memcpy(row + column_of(lane), of_lane<Move>(operands, lane).registers + m, 4);
    }
  }
}

// wgmma sees shared memory as it was at the block's last proxy fence.
std::vector<char> published;

// Element (mn, k) of an operand without swizzling. The descriptor's leading dimension byte offset
// separates core matrices along K, and its stride dimension byte offset those along M or N.
Half operand_element(const char* memory, uint64_t descriptor, bool transposed, int mn, int k) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
  const unsigned core_matrix = field(0) + k / 8 * field(16) + mn / 8 * field(32);
  const unsigned offset =
      core_matrix + (transposed ? k % 8 * 16 + mn % 8 * 2 : mn % 8 * 16 + k % 8 * 2);
  if (offset + 2 > published.size()) {
    fail("wgmma of byte %u of %u bytes of shared memory", offset, shared_size());
  }
  Half value;
  std::memcpy(&value, memory + offset, 2);
  return value;
}

// One warp's 16 rows of a wgmma. The hardware reads shared memory at some time between the start
// and the wait, so a value that differs between the two counts as NaN.
struct WarpProduct {
  Wgmma shape;
  int first_row;
  float* sums[32];
  Half a[16][16], b[256][16];

  template <typename Visit>
  void visit_shared_operands(const char* memory, Visit visit) {
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16 && !shape.a_registers; ++m) {
        visit(a[m][k],
              operand_element(memory, shape.a_descriptor, shape.transpose_a, first_row + m, k));
      }
      for (int n = 0; n < shape.n; ++n) {
        visit(b[n][k], operand_element(memory, shape.b_descriptor, shape.transpose_b, n, k));
      }
    }
  }

  void complete() {
    visit_shared_operands(shared_base(), [](Half& at_start, Half now) {
      if (at_start != now) at_start = half_nan;
    });
    multiply(sums, a, b, shape.n, shape.add, shape.format);
  }
};

AsyncQueue<WarpProduct> products[max_warps];
bool fenced[max_warps];

void execute_wgmma(void* const* operands) {
  const int warp = threadIdx.x / 32;
  if (warp / 4 >= int(blockDim.x / 128)) fail("wgmma outside a whole group of four warps");
  if (!fenced[warp]) fail("wgmma without a wgmma.fence before it");
  WarpProduct& product = products[warp].open.emplace_back();
  const Wgmma& shape = product.shape = of_lane<Wgmma>(operands, 0);
  if ((shape.a_descriptor | shape.b_descriptor) & ~0x3fff3fff3fffull) {
    fail("a wgmma descriptor has bits set outside its address and strides");
  }
  product.first_row = warp % 4 * 16;
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma& own = of_lane<Wgmma>(operands, lane);
    if (own.a_descriptor != shape.a_descriptor || own.b_descriptor != shape.b_descriptor) {
      fail("lanes 0 and %d give wgmma different descriptors", lane);
    }
    product.sums[lane] = own.sums;
    if (own.a_registers) gather_a(product.a, lane, own.a_registers);
  }
  product.visit_shared_operands(published.data(), [](Half& to, Half value) { to = value; });
}

}  // namespace

void mma(float* sums, const unsigned* a, const unsigned* b, Format format) {
  Mma own{sums, a, b, format};
  meet_warp(all_lanes, execute_mma, &own);
}

void load_matrices(unsigned* registers, const void* row, bool transpose) {
  require_shared_row(row, "ldmatrix");
  Move own{static_cast<Half*>(const_cast<void*>(row)), registers};
  meet_warp(all_lanes, transpose ? execute_ldmatrix<true> : execute_ldmatrix<false>, &own);
}

void store_matrices(void* row, const unsigned* registers) {
  require_shared_row(row, "stmatrix");
  Move own{static_cast<Half*>(row), const_cast<unsigned*>(registers)};
  meet_warp(all_lanes, execute_stmatrix, &own);
}

// One copy serves all the lanes that reach a fence together.
void fence_async_proxy() {
  after_warp_turn([] { published.assign(shared_base(), shared_base() + shared_size()); });
}

void wgmma_fence() {
  meet_warp(all_lanes, [](void* const*) { fenced[threadIdx.x / 32] = true; }, nullptr);
}

void wgmma_start(Wgmma operands) { meet_warp(all_lanes, execute_wgmma, &operands); }

void wgmma_commit() {
  meet_warp(all_lanes, [](void* const*) { products[threadIdx.x / 32].commit(); }, nullptr);
}

void wgmma_wait(int n_pending) {
  const Instruction wait = [](void* const* operands) {
    products[threadIdx.x / 32].wait(of_lane<int>(operands, 0));
  };
  meet_warp(all_lanes, wait, &n_pending);
}

void forget_wgmmas() {
  published.assign(shared_size(), char(poison));
  for (int warp = 0; warp < max_warps; ++warp) {
    products[warp].clear();
    fenced[warp] = false;
  }
}

}  // namespace emulator
