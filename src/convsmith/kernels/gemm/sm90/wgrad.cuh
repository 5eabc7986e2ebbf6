// wgrad as a tile of the wgmma family. Both operands are turned, and a step sums over TILE_K pixels.
//
// In the pixels' place stand the filters of the result's gradient. In the filters' place stand boxes of the input:
// TILE_K channels at one tap, through the im2col load of fprop. To the stores, a filter is a pixel and a cluster an
// image.
#include "gemm/tma/load.cuh"

template <class Config>
struct GradientRows : TurnedSlab<Config> {
  using Params = typename Config::Params;
  int group, first;

  DEVICE bool holds(const Params&, int row) const { return first + row < Config::FILTERS; }
  DEVICE Pixel<Config> pixel(const Params&, int row) const {
    return {int(blockIdx.y / Config::SPLIT_K), 0, group * Config::FILTERS + first + row};
  }
};

template <class Config>
struct WeightTile {
  using Params = typename Config::Params;
  using Pixels = GradientRows<Config>;
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N),
                       TILES_M = ceil_div(Config::FILTERS, Config::TILE_M);
  static constexpr u32 SIDE = Config::TILE_K, CHUNKS = ceil_div(Config::C, SIDE), BOXES = Config::K / SIDE;
  static constexpr int SLICES = 4, SKIPPED = 0, group = 0;
  Pixels pixels;
  int first_filter;

  static DEVICE WeightTile at(const Params&, u32 index) {
    return {{{}, int(index / (TILES_N * TILES_M)), int(index / TILES_N % TILES_M * Config::TILE_M)},
            int(index % TILES_N * Config::TILE_N)};
  }
  DEVICE void pin() {}

  // The blocks of a tile take steps in turn, so that the whole grid sweeps through memory once, together.
  DEVICE Slabs slabs(const Params& params) const {
    const int count = params.steps + (int(blockIdx.y) < params.longer_shares);
    return {0, count, count};
  }

  DEVICE void load_pixels(const Params& params, u32 stage, u32 barrier, int step) const {
    const auto at = first_pixel(params, step);
    pixels.each_box(stage, [&](u32 box, int row) {
      ptx::tma_load_im2col(box, params.x_map, barrier, pixels.group * Config::GROUP_K + pixels.first + row, at.q, at.p,
                           at.n, 0, 0);
    });
  }

  DEVICE void load_filters(const Params& params, u32 stage, u32 barrier, int step) const {
    const auto at = first_pixel(params, step);
#pragma unroll
    for (int i = 0; i < Config::TILE_N / SIDE; ++i) {
      const u32 box = lesser(u32(first_filter) / SIDE + i, BOXES - 1);
      const auto tap = Tap<Config>::at(box / CHUNKS).weight();
      ptx::tma_load_im2col(stage + i * Pixels::BOX_BYTES, params.f_map, barrier,
                           pixels.group * Config::C + box % CHUNKS * SIDE, at.q * Config::STRIDE_W - params.pad_left,
                           at.p * Config::STRIDE_H - params.pad_top, at.n, tap.s * Config::DILATION_W,
                           tap.r * Config::DILATION_H);
    }
  }

 private:
  static DEVICE Pixel<Config> first_pixel(const Params& params, int step) {
    return Pixel<Config>::at(params, (step * params.split_k + int(blockIdx.y)) * Config::TILE_K);
  }
};

template <class Config>
using Tile = Choose<Config::WGRAD, WeightTile<Config>, ImageTile<Config>>;
