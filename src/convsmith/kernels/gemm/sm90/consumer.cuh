// How a consumer's threads divide a tile.
//
// One wgmma computes an atom of 64 filters by WARPGROUP_M pixels. Each warp has 16 of those filters. A thread holds
// filters `lane / 4` and `lane / 4 + 8` of its warp's, at pixels `2 * (lane % 4)` and the next one of every 8.
//
// Config:
//   WARPGROUP_N: the filters that one warpgroup computes, 64 or 128.

// A consumer thread's position in the block's tile.
template <class Config>
struct ConsumerCoords {
  static constexpr int ATOMS = Config::WARPGROUP_N / 64;
  static constexpr int PARTS_N = Config::TILE_N / Config::WARPGROUP_N, PARTS_M = Config::TILE_M / Config::WARPGROUP_M;
  static constexpr int CONSUMER_THREADS = 128 * PARTS_N * PARTS_M;
  using Accumulators = typename Config::Accumulator[ATOMS][Config::WARPGROUP_M / 2];
  u32 warpgroup, warp, lane;

  DEVICE int consumer() const { return warpgroup / (PARTS_N * PARTS_M); }
  DEVICE int part_m() const { return warpgroup / PARTS_N % PARTS_M; }
  DEVICE int atom_filter(int atom) const { return warpgroup % PARTS_N * Config::WARPGROUP_N + atom * 64; }
  DEVICE int filter(int atom, int half) const { return atom_filter(atom) + warp * 16 + half * 8 + lane / 4; }
};

// The first ids of the named barriers. Id 0 belongs to __syncthreads.
enum NamedBarrier : int { STORE_BARRIER = 1, ORDER_BARRIER = 5, PROLOGUE_BARRIER = 7 };
