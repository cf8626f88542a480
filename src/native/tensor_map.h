// Tensor maps hold addresses and sizes in a form that only the driver knows, so each run makes
// them.
#pragma once

#include <cstdint>
#include <cstring>

#include "driver.h"

namespace fusefield {

constexpr size_t tensor_map_bytes = 128;

// A row-major matrix that moves in boxes. Columns come before rows.
struct MatrixBoxes {
  void* address;
  uint64_t shape[2];
  uint64_t row_bytes;
  uint32_t box[2];
  int element_type;
};

// Replaces the MatrixBoxes at `place`, which is aligned to 64 bytes, by its tensor map.
inline Result encode_tensor_map(const Driver& driver, char* place) {
  MatrixBoxes matrix;
  std::memcpy(&matrix, place, sizeof matrix);
  const uint32_t element_strides[] = {1, 1};
  const int no_interleave = 0, swizzle_128_bytes = 3, promote_128_bytes = 2, fill_with_zeros = 0;
  return driver.cuTensorMapEncodeTiled(
      place, matrix.element_type, 2, matrix.address, matrix.shape, &matrix.row_bytes, matrix.box,
      element_strides, no_interleave, swizzle_128_bytes, promote_128_bytes, fill_with_zeros);
}

}  // namespace fusefield
