// Which output tile of the implicit GEMM a block computes, and in what order.
//
// Config:
//   TILE_M, TILE_K: the rows of a block's tile, and the length of one k-tile of the reduction. TILE_N is its columns.
#include "core/pdl.cuh"

// The position of a tile in fprop or dgrad, whose M is pixels and whose N is filters. Filters vary fastest, so blocks
// that run at the same time read the same pixels.
template <class Config>
struct FpropTileCoord {
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N);
  u32 index;

  DEVICE int first_n() const { return index % TILES_N * Config::TILE_N; }
  DEVICE int group() const { return index / TILES_N % Config::GROUPS; }
  DEVICE u32 tile_m() const { return index / (TILES_N * Config::GROUPS); }
};

// The position of a tile in wgrad, whose M is filters and whose N is the weights of one filter.
template <class Config>
struct WgradTileCoord {
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N);
  static constexpr u32 TILES_M = ceil_div(Config::FILTERS, Config::TILE_M);
  u32 index;

  DEVICE int first_n() const { return index % TILES_N * Config::TILE_N; }
  DEVICE int first_m() const { return index / TILES_N % TILES_M * Config::TILE_M; }
  DEVICE int group() const { return index / (TILES_N * TILES_M); }
};

// The static schedule of a persistent kernel: block b takes the tiles b, b + gridDim.x, and so on.
//
// This calls `visit(tile, index)` for every STRIDE-th of the block's tiles, from its `first`; or, if ONLY_ONE, for that
// tile alone. The first tile's coordinates are computed before the PDL wait, which a caller can leave out with WAITS.
template <class Config, class Tile, int STRIDE, bool ONLY_ONE, bool WAITS = true, class Visit>
DEVICE void each_scheduled_tile(const typename Config::Params& params, int first, Visit visit) {
  int index = blockIdx.x + first * gridDim.x;
  Tile tile = Tile::at(params, index);
  tile.pin();
  if constexpr (WAITS) Pdl<Config>::wait();
  if constexpr (ONLY_ONE) {
    visit(tile, index);
  } else {
    for (; index < params.tiles; index += STRIDE * gridDim.x, tile = Tile::at(params, index)) visit(tile, index);
  }
}
