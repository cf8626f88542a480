#include "adam.h"

#include "borrowed.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

constexpr int group_size = 32;  // parameters that are skipped together if no sample touched them
constexpr i64 params_per_task = 1 << 15;

bool is_all_zero(const float* gradient) {
  u32 bits = 0;
#pragma omp simd reduction(| : bits)
  for (int i = 0; i < group_size; ++i) bits |= __float_as_uint(gradient[i]);
  return bits << 1 == 0;
}

template <typename Counter, bool HasLimits, bool IsAdabound>
void update_range(const AdamStep& step, AdamClass kind, i64 first, i64 count,
                  const float* gradient) {
  using Rule = Adam<Counter, HasLimits, HasLimits, IsAdabound>;
  if (!kind.is_optimized) return;
  const float* table = step.debiasings ? step.debiasings->data() : nullptr;
  vectorised([=, given = step.args] {
    AdamArgs args = given;
    i64 n_steps = *given.n_steps;
    args.n_steps = &n_steps;
    const float rate = *args.rate * kind.rate_factor, l2_reg = kind.l2_reg;
    const int takes_zeros = !kind.skips_zero_gradients;
    float *params = args.params + first, *firsts = args.first_moments + first,
          *seconds = args.second_moments + first;
    Counter* counts = static_cast<Counter*>(args.n_updates) + first;

    for (i64 begin = 0; begin < count; begin += group_size) {
      const i64 end = lesser(begin + group_size, count);
      if (!takes_zeros && end - begin == group_size && is_all_zero(gradient + begin)) continue;
#pragma omp simd
      for (i64 i = begin; i < end; ++i) {
        const int is_updated = takes_zeros | (gradient[i] != 0);
        counts[i] += is_updated & (counts[i] != Rule::max_updates);
      }
      float factors[group_size];
      if constexpr (is_same<Counter, u16>) {
#pragma GCC unroll 8
        for (i64 i = begin; i < end; ++i) factors[i - begin] = table[counts[i]];
      } else {
#pragma omp simd
        for (i64 i = begin; i < end; ++i) factors[i - begin] = Rule::debiasing(args, counts[i]);
      }
      const auto update = [&](i64 i) {
        const float old[] = {params[i], firsts[i], seconds[i]};
        float param = old[0], mean = old[1], square = old[2];
        Rule::update_one(args, rate * factors[i - begin], gradient[i] + l2_reg * param, param, mean,
                         square);
        const int is_updated = takes_zeros | (gradient[i] != 0);
        params[i] = pick(is_updated, param, old[0]);
        firsts[i] = pick(is_updated, mean, old[1]);
        seconds[i] = pick(is_updated, square, old[2]);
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
  return step.is_adabound ? update_range<Counter, true, true>
         : is_plain       ? update_range<Counter, false, false>
                          : update_range<Counter, true, false>;
}

}  // namespace

std::shared_ptr<const std::vector<float>> tabulate_debiasing(const AdamArgs& args) {
  using Rule = Adam<u16, false, false, false>;
  auto table = std::make_shared<std::vector<float>>(Rule::max_updates + 1);
  for (int n = 1; n <= Rule::max_updates; ++n) (*table)[n] = Rule::debiasing(args, n);
  return table;
}

void AdamStep::update(i64 first, i64 count, const float* gradient) const {
  const auto update = debiasings ? choose_update<u16>(*this) : choose_update<int>(*this);
  const i64 n_in_matrices = lesser(count, greater<i64>(n_matrix_params - first, 0));
  update(*this, args.matrix, first, n_in_matrices, gradient);
  update(*this, args.non_matrix, first + n_in_matrices, count - n_in_matrices,
         gradient + n_in_matrices);
}

void AdamStep::update_leading(i64 count, const float* gradient, int n_threads) const {
  for_each_task(n_threads, ceil_div(count, params_per_task), [&](i64 task) {
    const i64 first = task * params_per_task;
    update(first, lesser(params_per_task, count - first), gradient + first);
  });
}

}  // namespace fusefield::cpu
