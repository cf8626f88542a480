// Sums over queries, which are derivatives by keys or values. Groups own keys, and the queries are
// split among blocks, whose float32 parts the caller adds in a fixed order.
#include "fusefield/attention/query_tiles.cuh"
#include "fusefield/attention/sums.cuh"

namespace fusefield {

template <typename A, bool IsSecond, typename... Terms>
struct AttentionOverQueries {
  static constexpr int min_blocks = A::min_blocks, R = A::n_rows;
  using T = typename A::T;
  using Totals = TermSums<A, Terms...>;
  using Tiles = QueryTiles<A, R, IsSecond>;
  static constexpr bool pulls = Totals::pulls, drifts = Totals::drifts;

  struct Args {
    Outputs<float> outputs;
    typename A::Problem problem;
  };

  DEVICE static void run(const Args& args) {
    const auto& problem = args.problem;
    // Neighbouring blocks read the same queries, and so find them in the cache.
    const u32 per_part = ceil_div<i64>(problem.k.n_rows, A::owned_rows);
    const u32 part = blockIdx.x / per_part, n_splits = problem.n_splits, split = part % n_splits;
    const Owner owner{part / n_splits,
                      blockIdx.x % per_part * i64(A::owned_rows) + group_index() * tile_rows};
    const i64 n_tiles = ceil_div<i64>(problem.q.n_rows, R), first = n_tiles * split / n_splits;
    TileStream<A, Tiles::bytes> queries(Tiles::tile_of(problem, owner.set, first * R),
                                        n_tiles * (split + 1) / n_splits - first);
    Held<A::key_size> k(queries.end());
    Held<A::value_size> v(queries.end() + A::n_groups * k.bytes);
    // For two tiles in turn, the keys that each query has chosen of each group's.
    u64* const choices =
        reinterpret_cast<u64*>(queries.end() + A::n_groups * (k.bytes + pulls * v.bytes)) +
        2 * R * group_index();
    k.take(owner.load<A::key_size>(problem.k));
    if (pulls) v.take(owner.load<A::value_size>(problem.v));

    Totals totals(problem, problem.longest[2], problem.longest[3]);
    queries.for_each([&](char* tile, int number) {
      k.template start<T>(totals.scores, tile);
      if (pulls) v.template start<T>(totals.pull, A::matrix_at(tile, 1));
      if (drifts) k.template start<T>(totals.drift, A::matrix_at(tile, 2));
      const auto mask = [&](typename A::Scores& scores) {
        if (A::top_k)
          keep_chosen(scores, problem, owner, (first + number) * R, choices + number % 2 * R);
      };
      totals.add(tile, mask, [&](int n) {
        const auto read = [&](int plane) { return Tiles::statistic(tile, plane, n); };
        return Statistics{read(0), read(1), pulls ? read(2) : 0.f, drifts ? read(3) : 0.f,
                          pulls && drifts ? read(4) : 0.f};
      });
    });
    totals.store(args.outputs, {part, owner.first_row}, problem.k.n_rows);
  }

 private:
  // Keys that a query has not chosen get the score -Inf.
  DEVICE static void keep_chosen(typename A::Scores& scores, const typename A::Problem& problem,
                                 const Owner& owner, i64 first_query, u64* bits) {
    if (const int query = threadIdx.x % group_threads; query < R) {
      bits[query] = problem.chosen_bits(owner.set, first_query + query, owner.first_row, 0, 1);
    }
    sync_group();
#pragma unroll
    for (int v = 0; v < scores.n_values; ++v) {
      if (!(bits[column_of_pair(v / 2) + v % 2] >> row_of_pair(v / 2) & 1)) {
        scores.values[v] = -infinity();
      }
    }
  }
};

}  // namespace fusefield
