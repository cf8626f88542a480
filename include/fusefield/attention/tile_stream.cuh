// Tiles that lie in memory just as shared memory takes them, so that each is one copy.
#pragma once

#include "fusefield/attention/owners.cuh"
#include "fusefield/copy_ring.cuh"

namespace fusefield {

// Writes a group's rows into the tiles of `Rows` that they belong to. See `Blocked`.
template <int Rows, int Columns>
DEVICE void lay_out(char* tile, const Owner& owner, const Operand<Columns>& rows) {
  u32* own = reinterpret_cast<u32*>(tile + u32(owner.row(0)) % Rows * 16) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < rows.n_pairs; ++i) {
    own[(i / 2 * Blocked<Rows>::column_stride + i % 2 * block_bytes) / 4] = rows.pairs[i];
  }
}

// Goes round its tiles, as often as it is asked to.
template <typename A, int TileBytes>
class TileStream {
  using Ring = CopyRing<A::n_stages, TileBytes>;
  static constexpr int n_ahead = A::n_stages - 1 - A::overlaps;  // copies under way
  static_assert(n_ahead > 0);

 public:
  // Only the first `n_bytes` of each are wanted.
  DEVICE TileStream(const char* tiles, int n_tiles, int n_bytes = TileBytes)
      : tiles_(tiles), n_tiles_(n_tiles), n_bytes_(n_bytes) {
    for (int i = 0; i < n_ahead; ++i) start_next_copy();
  }

  DEVICE ~TileStream() {
    for (int i = 0; i < n_ahead; ++i) ring_.template wait_for_oldest<0>();
  }

  // The shared memory behind the tiles.
  DEVICE static char* end() { return shared_memory<char>() + Ring::bytes; }

  // Calls use(tile, its number) for each. With `overlaps`, the tile before stays as it is.
  template <typename Use>
  DEVICE void for_each(Use use) {
#pragma unroll 1
    for (int i = 0; i < n_tiles_; ++i) {
      ring_.template wait_for_oldest<n_ahead - 1>();
      __syncthreads();
      start_next_copy();
      use(shared_memory<char>() + stage_ * TileBytes, i);
      stage_ = stage_ + 1 < A::n_stages ? stage_ + 1 : 0;
    }
  }

 private:
  DEVICE void start_next_copy() {
    ring_.start(tiles_ + i64(copied_) * TileBytes, n_bytes_);
    copied_ = copied_ + 1 < n_tiles_ ? copied_ + 1 : 0;
  }

  const char* const tiles_;
  const int n_tiles_, n_bytes_;
  Ring ring_;
  int copied_ = 0, stage_ = 0;
};

}  // namespace fusefield
