// The entry point for Python. Whatever goes wrong in a kernel comes back as a message.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>

#include "runtime.h"

namespace emulator {
namespace {

sigjmp_buf on_failure;
char message[1024];

void on_fault(int, siginfo_t* info, void*) {
  const char* address = static_cast<char*>(info->si_addr);
  if (!is_near_shared(address)) fail("invalid access to address %p", address);
  fail("access to byte %td of %u bytes of shared memory", address - shared_base(), shared_size());
}

// Handles segmentation faults for a scope, on a stack of its own in case a thread's overflowed.
class FaultHandler {
 public:
  FaultHandler() {
    static char memory[1 << 16];
    const stack_t stack{memory, 0, sizeof memory};
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &previous_action_);
  }

  ~FaultHandler() {
    sigaction(SIGSEGV, &previous_action_, nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  stack_t previous_stack_;
  struct sigaction previous_action_;
};

}  // namespace

void fail(const char* format, ...) {
  const int n = snprintf(message, sizeof message, "block (%u, %u), thread %u: ", blockIdx.x,
                         blockIdx.y, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + n, sizeof message - n, format, arguments);
  va_end(arguments);
  siglongjmp(on_failure, 1);
}

char* reserve(size_t n_bytes) {
  void* memory = mmap(nullptr, n_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("the emulator is out of address space");
  return static_cast<char*>(memory);
}

void unprotect(char* begin, size_t n_bytes) {
  if (mprotect(begin, n_bytes, PROT_READ | PROT_WRITE)) fail("the emulator is out of memory");
}

// Returns null, or what went wrong.
extern "C" const char* launch(void (*kernel)(const void*), const void* arguments, unsigned blocks_x,
                              unsigned blocks_y, unsigned threads, unsigned shared_bytes) {
  const FaultHandler handler;
  if (sigsetjmp(on_failure, 1)) return message;
  gridDim = {blocks_x, blocks_y, 1};
  blockDim = {threads, 1, 1};
  allocate_shared(shared_bytes);
  run_grid(kernel, arguments);
  return nullptr;
}

// The compiler's -fsanitize checks call these, and pass the place in the source first.
struct Place {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1(const Place* place, void* address) {
  fail("misaligned access to %p at %s:%u", address, place->file, place->line);
}

extern "C" void __ubsan_handle_out_of_bounds(const Place* place, long index) {
  fail("index %ld is outside its array at %s:%u", index, place->file, place->line);
}

extern "C" void __ubsan_handle_divrem_overflow(const Place* place) {
  fail("integer division by zero at %s:%u", place->file, place->line);
}

}  // namespace emulator
