// wgrad on Hopper: the tile that sm90/mainloop.cuh computes, and what it loads.
//
// The reduction runs over the output pixels, TILE_K of them in a k-tile, so both operands are transposed. The
// mainloop's "pixels" are here the channels of the output's gradient. Its "filters" are boxes of the input, each of
// TILE_K channels at one tap, which come through the same im2col load as in fprop. The epilogue sees the result as one
// group, with a pixel for each filter and an image for each cluster.
//
// Config:
//   INTERLEAVED: whether the splits of a tile take k-tiles in turn, so that the whole grid moves through memory once,
//     together. If not, each takes a run of pixels, and so seldom comes to another image.
//   TILE_SWIZZLE: the threadblock swizzle, which is how many tiles along M take consecutive indices before N advances.
//     It divides their count. Consecutive blocks run in one GPC, where loads of the same lines from L2 cost less.
// Params:
//   split_k: how many blocks divide the reduction of a tile. Config::SPLIT_K of them form one cluster.
//   k_tiles, longer_splits: each block takes `k_tiles`, and the first `longer_splits` blocks take one more.
#include "gemm/sm90/border.cuh"

template <class Config>
struct GradientChannels : TransposedStage<Config> {
  using Params = typename Config::Params;
  int group, first;

  DEVICE bool has_row(const Params&, int row) const { return first + row < Config::FILTERS; }
  DEVICE Pixel<Config> pixel(const Params&, int row) const {
    return {int(blockIdx.y / Config::SPLIT_K), 0, group * Config::FILTERS + first + row};
  }
};

template <class Config>
struct WgradTile {
  using Params = typename Config::Params;
  using Pixels = GradientChannels<Config>;
  static constexpr u32 SIDE = Config::TILE_K, CHANNEL_TILES = ceil_div(Config::C, SIDE), BOXES = Config::K / SIDE;
  static constexpr int K_BLOCKS = 4, SKIPPED_K_BLOCKS = 0, WINDOW_ROWS = Config::TILE_N, group = 0;
  Pixels pixels;
  int first_filter;

  static DEVICE WgradTile at(const Params&, u32 index) {
    constexpr u32 SWIZZLE = Config::TILE_SWIZZLE, TILES_N = WgradTileCoord<Config>::TILES_N;
    const u32 row = index / (SWIZZLE * TILES_N) * SWIZZLE + index % SWIZZLE;
    const WgradTileCoord<Config> coord{row * TILES_N + index / SWIZZLE % TILES_N};
    return {{{}, coord.group(), coord.first_m()}, coord.first_n()};
  }
  DEVICE void pin() {}

  DEVICE LoadRange loads(const Params& params) const {
    const int count = params.k_tiles + (int(blockIdx.y) < params.longer_splits ? 1 : 0);
    return {0, count, count};
  }

  DEVICE void load_pixels(const Params& params, u32 stage, u32 barrier, int k_tile) const {
    const auto at = pixel_of(params, k_tile, 0);
    pixels.each_box(stage, [&](u32 box, int row) {
      const int channel = pixels.group * Config::GROUP_K + pixels.first + row;
      BoxCoord<Config>{channel, at.q, at.p, at.n, at.z}.load_im2col(box, params.x_map, barrier, 0, 0, 0);
    });
  }

  DEVICE void load_filters(const Params& params, u32 stage, u32 barrier, int k_tile) const {
#pragma unroll
    for (int i = 0; i < Config::TILE_N / SIDE; ++i) {
      const auto [output, tap, own_group, channel] = window_row(params, k_tile, i * SIDE);
      BoxCoord<Config>::of_window(params, own_group * Config::C + channel, output)
          .load_im2col(stage + i * Pixels::BOX_BYTES, params.f_map, barrier, tap.s * Config::DILATION_W,
                       tap.r * Config::DILATION_H, tap.t * Config::DILATION_D);
    }
  }

  DEVICE WindowRow<Config> window_row(const Params& params, int k_tile, u32 row) const {
    const u32 box = math::min(u32(first_filter) / SIDE + row / SIDE, BOXES - 1);
    return {pixel_of(params, k_tile, row % SIDE), Tap<Config>::at(box / CHANNEL_TILES).weight(), pixels.group,
            int(box % CHANNEL_TILES * SIDE)};
  }

  static DEVICE int first_pixel(const Params& params, int k_tile) {
    const int split = blockIdx.y;
    if constexpr (Config::INTERLEAVED) return (k_tile * params.split_k + split) * Config::TILE_K;
    else return (split * params.k_tiles + math::min(split, params.longer_splits) + k_tile) * Config::TILE_K;
  }

 private:
  static DEVICE Pixel<Config> pixel_of(const Params& params, int k_tile, int row) {
    return Pixel<Config>::at(params, first_pixel(params, k_tile) + row);
  }
};
