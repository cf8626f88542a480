// Scratch memory, and the layout of a batch's values.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "prelude.h"

namespace fusefield::cpu {

// Samples are taken a block at a time. A block's values lie in planes: one run of `block_size`
// numbers for each column, so that loops over samples vectorise whatever the number of columns.
constexpr int block_size = 256;

// Where a sample's first column lies, in blocks of `n_planes` planes.
inline i64 offset_in_planes(i64 sample, i64 n_planes) {
  return sample / block_size * block_size * n_planes + sample % block_size;
}

// Sets to[column][row] to from[row][column], in strips that stay in the cache.
inline void transpose(const float* from, i64 from_stride, int n_rows, int n_columns, float* to,
                      i64 to_stride) {
  for (int first = 0; first < n_rows; first += 8) {
    const int end = lesser(first + 8, n_rows);
    for (int column = 0; column < n_columns; ++column) {
      for (int row = first; row < end; ++row) {
        to[column * to_stride + row] = from[row * from_stride + column];
      }
    }
  }
}

// Not initialised. Always on a cache line, because BLAS may round by alignment.
template <typename T>
class Buffer {
 public:
  explicit Buffer(i64 size) : data_(static_cast<T*>(::operator new(size * sizeof(T), alignment))) {}
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t alignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, alignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace fusefield::cpu
