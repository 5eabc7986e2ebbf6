// fprop and dgrad on Hopper: the tile that sm90/mainloop.cuh computes, and what it loads.
//
// The weight of dgrad has contiguous filters, so it is loaded as a transposed operand, and needs no copy.
//
// Params:
//   tiles_per_wave: if PHASED, the tiles of one phase that the grid computes at a time.
#include "gemm/sm90/border.cuh"
#include "gemm/sm90/row_transform.cuh"

template <class Config>
struct FpropTile {
  using Params = typename Config::Params;
  using Pixels = PixelsOf<Config>;
  static constexpr u32 CHANNEL_TILES = ceil_div(Config::C, Config::TILE_K);
  static constexpr int K_BLOCKS = ceil_div(math::min(Config::C, Config::TILE_K), KTile<Config>::K_BLOCK);
  static constexpr int SKIPPED_K_BLOCKS = KTile<Config>::OVERLAP / KTile<Config>::K_BLOCK;
  static constexpr int WINDOW_ROWS = Config::TILE_M;
  Pixels pixels;
  Phase<Config> phase;
  int group, first_filter;

  // Phases differ in their number of taps. They vary fastest, and rotate by one in each wave, so that every block gets
  // all of them in turn.
  static DEVICE FpropTile at(const Params& params, u32 index) {
    index = in_order(params, index, params.tiles);
    Phase<Config> phase;
    if constexpr (Config::PHASED) {
      int wave = index / phase.COUNT;
      params.tiles_per_wave.divmod(wave);
      phase = phase.at((index + wave) % phase.COUNT);
      index /= phase.COUNT;
    }
    const FpropTileCoord<Config> coord{index};
    return {Pixels::at(params, phase, coord.tile_m()), phase, coord.group(), coord.first_n()};
  }

  DEVICE void pin() {
    ptx::pin_register(pixels.corner.n);
    ptx::pin_register(pixels.corner.p);
    ptx::pin_register(pixels.corner.q);
    if constexpr (Config::RANK == 3) ptx::pin_register(pixels.corner.z);
  }

  DEVICE LoadRange loads(const Params&) const {
    const u32 per_channel_tile = phase.taps() / Pixels::K_TILES_PER_LOAD, all = CHANNEL_TILES * per_channel_tile;
    const u32 rank = Config::SPLIT_K > 1 ? blockIdx.y : 0;
    return {int(all * rank / Config::SPLIT_K), int(all - per_channel_tile), int(all * (rank + 1) / Config::SPLIT_K)};
  }

  DEVICE void load_pixels(const Params& params, u32 stage, u32 barrier, int load) const {
    pixels.load(params, stage, barrier, group, KTile<Config>::at(phase, load * Pixels::K_TILES_PER_LOAD));
  }

  DEVICE WindowRow<Config> window_row(const Params& params, int k_tile, int row) const {
    const auto k = KTile<Config>::at(phase, k_tile);
    return {Pixel<Config>::at(params, pixels.first + row), k.tap, group, k.channel};
  }

  DEVICE void load_filters(const Params& params, u32 stage, u32 barrier, int k_tile) const {
    const auto k = KTile<Config>::at(phase, k_tile);
    const auto tap = phase.weight(k.tap);
    const int channel = k.channel + (Config::GROUPS_ALONG_CHANNELS ? group * Config::C : 0);
    const int filter = first_filter + (Config::GROUPS_ALONG_CHANNELS ? 0 : group * Config::K);
    if constexpr (Config::FILTERS_TRANSPOSED) {
#pragma unroll
      for (int row = 0; row < Config::TILE_N; row += Config::TILE_K) {
        BoxCoord<Config>{filter + row, tap.s, tap.r, channel, tap.t}.load(stage + row * Config::ROW_BYTES, params.f_map,
                                                                          barrier);
      }
    } else {
      BoxCoord<Config>{channel, tap.s, tap.r, filter, tap.t}.load(stage, params.f_map, barrier);
    }
  }
};

// The Transform that the input needs, unless a prologue takes its place.
template <class Config>
using FpropTransform = conditional_t<Config::LOAD == Load::planar_row, RowTransform<Config>,
                                     WindowBorderOf<Config, FpropTile<Config>, Config::LOAD == Load::im2col>>;
