#include "product.h"

#include "buffer.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

// A tile of the product stays in registers, while a panel of `b` stays in the first cache.
constexpr int tile_rows = 4, tile_columns = 16, panel_rows = 256;

i64 row_step(const Matrix& matrix) { return matrix.is_row_major ? matrix.stride : 1; }
i64 column_step(const Matrix& matrix) { return matrix.is_row_major ? 1 : matrix.stride; }

float& at(const Matrix& matrix, int row, int column) {
  return matrix.data[row * row_step(matrix) + column * column_step(matrix)];
}

// Sets `tile` to some rows of `a` times the panel.
void multiply_tile(const float* const (&rows)[tile_rows], i64 step, const float* panel, int depth,
                   float (&tile)[tile_rows][tile_columns]) {
  float sums[tile_rows][tile_columns] = {};
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 4
    for (int i = 0; i < tile_rows; ++i) {
      const float factor = rows[i][k * step];
#pragma omp simd
      for (int j = 0; j < tile_columns; ++j) sums[i][j] += factor * panel[k * tile_columns + j];
    }
  }
  std::memcpy(tile, sums, sizeof sums);
}

}  // namespace

void multiply_without_blas(const Matrix& a, const Matrix& b, const Matrix& product,
                           bool accumulates) {
  const Buffer<float> buffer(panel_rows * tile_columns);
  vectorised([=, panel = buffer.get()] {
    for (int left = 0; left < b.columns; left += tile_columns) {
      const int width = lesser(tile_columns, b.columns - left);
      for (int first = 0; first == 0 || first < b.rows; first += panel_rows) {
        const int depth = lesser(panel_rows, b.rows - first);
        for (int k = 0; k < depth; ++k) {
          for (int j = 0; j < tile_columns; ++j) {
            panel[k * tile_columns + j] = j < width ? at(b, first + k, left + j) : 0;
          }
        }
        for (int top = 0; top < a.rows; top += tile_rows) {
          const float* rows[tile_rows];  // beyond the edge, the last row is repeated and not stored
          for (int i = 0; i < tile_rows; ++i) rows[i] = &at(a, lesser(top + i, a.rows - 1), first);
          float tile[tile_rows][tile_columns];
          multiply_tile(rows, column_step(a), panel, depth, tile);
          for (int i = 0; i < lesser(tile_rows, a.rows - top); ++i) {
            for (int j = 0; j < width; ++j) {
              float& result = at(product, top + i, left + j);
              result = accumulates || first > 0 ? result + tile[i][j] : tile[i][j];
            }
          }
        }
      }
    }
  });
}

}  // namespace fusefield::cpu
