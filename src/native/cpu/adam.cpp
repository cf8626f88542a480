#include "adam.h"

#include "borrowed.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

constexpr int group_size = 32;  // parameters that are skipped together if no sample touched them
constexpr i64 params_per_task = 1 << 15;

template <typename Rule>
void update_range(AdamArgs given, i64 first, i64 count, const float* gradient, bool is_matrix) {
  // With one class of parameters, nothing in the loop has to choose.
  if (is_matrix) given.non_matrix = given.matrix;
  if (!given.non_matrix.is_optimized) return;
  vectorised([=] {
    AdamArgs args = given;
    const float rate = *args.rate;
    i64 n_steps = *args.n_steps;
    args.rate = &rate, args.n_steps = &n_steps;
    for (i64 begin = 0; begin < count; begin += group_size) {
      const i64 end = lesser(begin + group_size, count);
      if (args.non_matrix.skips_zero_gradients && end - begin == group_size) {
        u32 bits = 0;
#pragma omp simd reduction(| : bits)
        for (int i = 0; i < group_size; ++i) bits |= __float_as_uint(gradient[begin + i]);
        if (bits << 1 == 0) continue;
      }
      const auto update = [&](i64 i) {
        Rule::take(args, first + i, Vector<float, 1>{gradient[i]},
                   Rule::template load<1>(args, first + i), false);
      };
#pragma omp simd
      for (i64 i = begin; i < end; ++i) update(i);
    }
  });
}

// Decay by zero and clipping at infinity change nothing, so one version serves for both options.
template <typename Counter>
auto choose_update(const AdamStep& step) {
  const AdamArgs& args = step.args;
  const bool is_plain = args.decay.relative == 0 && args.decay.absolute == 0 &&
                        args.max_gradient == INFINITY && args.max_param == INFINITY;
  return step.is_adabound ? update_range<Adam<Counter, true, true, true>>
         : is_plain       ? update_range<Adam<Counter, false, false, false>>
                          : update_range<Adam<Counter, true, true, false>>;
}

}  // namespace

void AdamStep::update(i64 first, i64 count, const float* gradient) const {
  const auto update = has_short_counters ? choose_update<u16>(*this) : choose_update<int>(*this);
  const i64 n_in_matrices = lesser(count, greater<i64>(n_matrix_params - first, 0));
  update(args, first, n_in_matrices, gradient, true);
  update(args, first + n_in_matrices, count - n_in_matrices, gradient + n_in_matrices, false);
}

void AdamStep::update_leading(i64 count, const float* gradient, int n_threads) const {
  for_each_task(n_threads, ceil_div(count, params_per_task), [&](i64 task) {
    const i64 first = task * params_per_task;
    update(first, lesser(params_per_task, count - first), gradient + first);
  });
}

}  // namespace fusefield::cpu
