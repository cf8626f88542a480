// What the back end borrows from the loaded PyTorch: its threads and its BLAS.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "prelude.h"

namespace fusefield::cpu {

// Searches a loaded library and its dependencies, before any work is done. True if BLAS is there.
bool borrow_from(const std::string& library);

// Hands out task numbers. Results must not depend on which thread gets which.
class Tasks {
 public:
  explicit Tasks(i64 count) : count_(count) {}
  bool take(i64& task) { return (task = next_++) < count_; }

 private:
  const i64 count_;
  std::atomic<i64> next_{0};
};

// Runs `worker` on up to `n_threads` threads, with subnormal numbers read as zero.
void in_parallel(int n_threads, i64 n_tasks, const std::function<void(Tasks&)>& worker);

void for_each_task(int n_threads, i64 n_tasks, const std::function<void(i64)>& body);

// A view. `stride` separates its rows, or its columns if it is not row-major.
struct Matrix {
  float* data;
  int rows, columns, stride;
  bool is_row_major = true;

  Matrix transposed() const { return {data, columns, rows, stride, !is_row_major}; }
};

// Sets `product` to a times b, or adds that. Call it from a worker, where BLAS has one thread.
void multiply(const Matrix& a, const Matrix& b, const Matrix& product, bool accumulates);

}  // namespace fusefield::cpu
