// As attention_forward, with both products in FP8. Each query gets a scale of its own here, and the
// keys and values come rounded.
//
// To the tiles, two 8-bit values are one of 16 bits, so `A` has half the true sizes. The values'
// tile is transposed, since 8-bit products sum only along rows.
#include "fusefield/attention/softmax.cuh"

namespace fusefield {

template <typename A, typename Output>
struct AttentionFloat8 {
  static constexpr int min_blocks = A::min_blocks;
  static constexpr int key_size = 2 * A::key_size, value_size = 2 * A::value_size;
  static constexpr float largest_code = 448;
  static constexpr int weight_exponent = 8;  // so that small weights do not round to zero

  struct Args {
    Output* results;
    const float* key_units;    // [set]: what a 1 stands for
    const float* value_units;  // [set][column]
    typename A::Problem problem;
  };

  // A thread has two of every eight columns, and a register needs four in a row. So each 16 columns
  // change their order, as those of the tiles have.
  template <int Columns>
  DEVICE static Operand<Columns / 2> codes_of(const Sums<Columns>& sums) {
    Operand<Columns / 2> codes;
#pragma unroll
    for (int i = 0; i < codes.n_pairs; ++i) {
      const float* first = sums.values + i / 2 * 8 + i % 2 * 2;
      codes.pairs[i] = pack_float8(first[0], first[1], first[4], first[5]);
    }
    return codes;
  }

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    typename A::Keys keys(problem);
    Held<A::key_size> q(keys.end());
    const float rate = problem.rate() * args.key_units[problem.own_set()];
    const float* value_units = args.value_units + problem.own_set() * value_size;
    problem.for_each_owner([&](const Owner& owner) {
      float units[2] = {1e-15f, 1e-15f};
      q.take(scaled_codes(problem.template load<key_size>(problem.q, owner), units));
      RunningSoftmax<value_size, weight_exponent> softmax(rate * units[0], rate * units[1]);
      softmax.template attend<A, float8>(
          problem, owner, q, keys, [](const typename A::Scores& all) { return codes_of(all); });
#pragma unroll
      for (int v = 0; v < softmax.totals.n_values; ++v) {
        softmax.totals.values[v] *= value_units[Owner::column<value_size>(v)];
      }
      const Pair sums = softmax.sums();
      owner.store(args.results, problem.q.n_rows, softmax.totals,
                  {fast_reciprocal(sums.x), fast_reciprocal(sums.y)});
    });
  }

  // Raises the `units` of the thread's rows as far as their values need.
  DEVICE static Operand<A::key_size> scaled_codes(const Operand<key_size>& given,
                                                  float (&units)[2]) {
    Sums<key_size> queries;
#pragma unroll
    for (int i = 0; i < given.n_pairs; ++i) {
      const Pair pair = unpack<typename A::T>(given.pairs[i]);
      queries.values[2 * i] = pair.x, queries.values[2 * i + 1] = pair.y;
      units[i % 2] = fmaxf(units[i % 2], fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) units[row] = largest_of_row(units[row]) * (1 / largest_code);
    const float inverses[2] = {1 / units[0], 1 / units[1]};
#pragma unroll
    for (int v = 0; v < queries.n_values; ++v) queries.values[v] *= inverses[v / 2 % 2];
    return codes_of(queries);
  }
};

}  // namespace fusefield
