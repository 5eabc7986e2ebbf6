// The depthwise family's wgrad: the stencil of fprop, with an accumulator in the place of each weight.
//
// A thread keeps the accumulators of THREAD_R rows in one plane of the filters of THREAD_G groups. It takes blocks of
// THREAD_H x THREAD_W outputs, holds their gradients in registers, and reads each row of the input once.
//
// Config:
//   THREAD_R: the rows of the filter that one thread accumulates.
#include "direct/depthwise/layout.cuh"
#include "direct/mainloop.cuh"
#include "direct/stencil.cuh"

template <class Config>
struct DepthwiseWgrad {
  using Accumulator = typename Config::Accumulator;
  using Patch = typename Config::Patch;
  using Gradients = typename Config::Gradients;
  static constexpr int C = Config::C, K = Config::FILTERS, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int INPUTS = Config::THREAD_G * C, OUTPUTS = Config::THREAD_G * K;  // channels
  static constexpr u32 LANES = Config::TILE_G / Config::THREAD_G, R_TILES = Config::R / Config::THREAD_R;
  static constexpr u32 DOWN = Config::TILE_H / HEIGHT, BLOCKS = DOWN * (Config::TILE_W / WIDTH);
  using GradientRow = ThreadRow<Config, Gradients, WIDTH, OUTPUTS>;

  const typename Config::Params& params;
  const u32 channel_tile;
  const u32 lane = threadIdx.x % LANES, r_tile = threadIdx.x / LANES % R_TILES;
  const u32 filter_plane = threadIdx.x / (LANES * R_TILES) % Config::T,
            part = threadIdx.x / (LANES * R_TILES * Config::T);
  Accumulator acc[Config::THREAD_R][Config::S * C][OUTPUTS] = {};

  DEVICE int first_channel() const { return channel_tile * (Config::TILE_G * C); }
  DEVICE int first_filter() const { return channel_tile * Config::TILE_FILTERS; }
  DEVICE int filters() const { return math::min(Config::TILE_FILTERS, Config::GROUPS * K - first_filter()); }

  DEVICE void compute(const char* gradients, const char* patch, const OutputTile<Config>& tile) {
    if (part >= Config::PARTS) return;
    gradients += lane * OUTPUTS * sizeof(typename Config::Element);
    patch += filter_plane * Patch::PLANE_BYTES + r_tile * Config::THREAD_R * Patch::ROW_BYTES +
             lane * INPUTS * sizeof(typename Config::Element);
#pragma unroll 1
    for (u32 block = part; block < BLOCKS; block += Config::PARTS) {
      const int top = block % DOWN * HEIGHT, left = block / DOWN * WIDTH;
      const int rows = tile.rows(params) - top, columns = tile.columns(params) - left;
      if (rows <= 0 || columns <= 0) continue;
      add_block(gradients + top * Gradients::ROW_BYTES + left * Gradients::PIXEL_BYTES,
                patch + top * Config::STEP_H * Patch::ROW_BYTES + left * Config::STEP_W * Patch::PIXEL_BYTES, rows,
                columns);
    }
  }

  template <class Visit>
  DEVICE void each_accumulator(Visit visit) const {
    if (part >= Config::PARTS) return;
#pragma unroll
    for (int r = 0; r < Config::THREAD_R; ++r) {
#pragma unroll
      for (int i = 0; i < Config::S * C * OUTPUTS; ++i) {
        const int sc = i / OUTPUTS, k = i % OUTPUTS;  // sc is s * C + c
        visit(part, lane * OUTPUTS + k, {int(r_tile * Config::THREAD_R + r), sc / C, int(filter_plane)}, sc % C,
              acc[r][sc][k]);
      }
    }
  }

 private:
  // Outputs beyond the edge are skipped. Their gradient is zero, but zero times a NaN in their windows is NaN.
  DEVICE void add_block(const char* gradients, const char* patch, int rows, int columns) {
    GradientRow held[HEIGHT];
    slide_down<HEIGHT, Config::STEP_H, Config::THREAD_R, true>(
        Config::THREAD_R, [&](int i) { return InputRow<Config>::read(patch, i); },
        [&](const InputRow<Config>& row, int t, int r) {
          if (r == 0) held[t] = GradientRow::read(gradients, t);
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) {
            if (Config::RAGGED && (t >= rows || j >= columns)) continue;
#pragma unroll
            for (int i = 0; i < Config::S * C * OUTPUTS; ++i) {
              const int sc = i / OUTPUTS, k = i % OUTPUTS;
              const Accumulator value = row.pixels[j * Config::STEP_W + sc / C][k / K * C + sc % C];
              acc[r][sc][k] = ptx::fma(value, held[t].pixels[j][k], acc[r][sc][k]);
            }
          }
        });
  }
};

template <class Config, class>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_wgrad<Config, DepthwiseWgrad<Config>>(params);
}
