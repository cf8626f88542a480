#include "borrowed.h"

#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "../system.h"
#include "product.h"

namespace fusefield::cpu {
namespace {

void (*sgemm)(const char*, const char*, const int*, const int*, const int*, const float*,
              const float*, const int*, const float*, const int*, const float*, float*, const int*,
              size_t, size_t);
int (*set_blas_threads_here)(int);

// PyTorch's OpenMP threads spin for milliseconds after each operation, so a second pool would have
// to fight them for the cores.
void (*run_on_openmp_team)(void (*)(void*), void*, unsigned, unsigned);

// Intel's and LLVM's runtimes offer GNU's function on Linux only. These are their own.
struct SourceLocation {
  int reserved = 0, flags = 2, more_reserved[2] = {};
  const char* text = ";unknown;unknown;0;0;;";
};
int (*kmp_thread_number)(SourceLocation*);
void (*kmp_push_thread_count)(SourceLocation*, int, int);
void (*kmp_fork)(SourceLocation*, int, void (*)(int*, int*, void*, void*), ...);

void run_on_kmp_team(void (*work)(void*), void* argument, unsigned n_threads, unsigned) {
  static SourceLocation nowhere;
  kmp_push_thread_count(&nowhere, kmp_thread_number(&nowhere), n_threads);
  const auto call = [](int*, int*, void* function, void* its_argument) {
    reinterpret_cast<void (*)(void*)>(function)(its_argument);
  };
  kmp_fork(&nowhere, 2, call, reinterpret_cast<void*>(work), argument);
}

void borrow_team_from(void* openmp) {
  if (!os::find(openmp, "GOMP_parallel", run_on_openmp_team) &&
      os::find(openmp, "__kmpc_global_thread_num", kmp_thread_number) &&
      os::find(openmp, "__kmpc_push_num_threads", kmp_push_thread_count) &&
      os::find(openmp, "__kmpc_fork_call", kmp_fork)) {
    run_on_openmp_team = run_on_kmp_team;
  }
}

// A forked child has none of that pool's threads, and would wait for them for ever.
bool is_forked = false;
[[maybe_unused]] const int watches_forks = os::call_in_forked_children([] { is_forked = true; });

// Subnormal numbers take x86 a hundred times as long, and Adam's moments decay into them.
class WorkerSettings {
 public:
  WorkerSettings() {
    if (set_blas_threads_here) n_blas_threads_ = set_blas_threads_here(1);
#ifdef __x86_64__
    _mm_setcsr(control_ | flush_inputs_and_results);
#endif
  }

  ~WorkerSettings() {
    if (set_blas_threads_here) set_blas_threads_here(n_blas_threads_);
#ifdef __x86_64__
    _mm_setcsr(control_);
#endif
  }

 private:
  int n_blas_threads_ = 0;
#ifdef __x86_64__
  static constexpr unsigned flush_inputs_and_results = 0x8040;
  const unsigned control_ = _mm_getcsr();
#endif
};

struct Job {
  const std::function<void(Tasks&)>& worker;
  Tasks tasks;
  std::once_flag failed{};
  std::exception_ptr failure{};
};

void work_on(void* address) {
  Job& job = *static_cast<Job*>(address);
  const WorkerSettings settings;
  try {
    job.worker(job.tasks);
  } catch (...) {
    std::call_once(job.failed, [&] { job.failure = std::current_exception(); });
  }
}

void run_on_new_threads(Job& job, i64 n_threads) {
  std::vector<std::thread> others;
  try {
    while (i64(others.size()) + 1 < n_threads) others.emplace_back(work_on, &job);
  } catch (const std::exception&) {  // fewer threads do the same work
  }
  work_on(&job);
  for (std::thread& other : others) other.join();
}

}  // namespace

bool borrow_from(const std::string& library) {
  static std::once_flag searched;
  std::call_once(searched, [&] {
    if (void* handle = os::loaded_library(library)) {
      os::find(handle, "sgemm_", sgemm);
      os::find(handle, "MKL_Set_Num_Threads_Local", set_blas_threads_here);
      if (void* openmp = os::openmp_runtime_of(handle)) borrow_team_from(openmp);
    }
  });
  return sgemm != nullptr;
}

void in_parallel(int n_threads, i64 n_tasks, const std::function<void(Tasks&)>& worker) {
  if (n_tasks == 0) return;
  Job job{worker, Tasks(n_tasks)};
  if (n_threads > 1 && n_tasks > 1 && run_on_openmp_team && !is_forked) {
    run_on_openmp_team(work_on, &job, n_threads, 0);  // a smaller team would end the spare threads
  } else {
    run_on_new_threads(job, lesser<i64>(n_threads, n_tasks));
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void for_each_task(int n_threads, i64 n_tasks, const std::function<void(i64)>& body) {
  in_parallel(n_threads, n_tasks, [&](Tasks& tasks) {
    for (i64 task; tasks.take(task);) body(task);
  });
}

void multiply(const Matrix& a, const Matrix& b, const Matrix& product, bool accumulates) {
  if (!sgemm) return multiply_without_blas(a, b, product, accumulates);
  if (product.is_row_major) {  // BLAS is column-major
    return multiply(b.transposed(), a.transposed(), product.transposed(), accumulates);
  }
  const float one = 1, kept = accumulates;
  sgemm(a.is_row_major ? "T" : "N", b.is_row_major ? "T" : "N", &a.rows, &b.columns, &a.columns,
        &one, a.data, &a.stride, b.data, &b.stride, &kept, product.data, &product.stride, 1, 1);
}

}  // namespace fusefield::cpu
