// The depthwise family's wgrad: the same stencil, with the sums in the weights' place.
//
// A thread keeps the sums of THREAD_G groups at a band of THREAD_R rows of the filter. It takes blocks of THREAD_H by
// THREAD_W outputs, holds their gradients, and reads each row of input once.
#include "direct/depthwise/layout.cuh"
#include "direct/mainloop.cuh"
#include "direct/stencil.cuh"

template <class Config>
struct GroupCorrelation {
  using Sum = typename Config::Sum;
  using Patch = typename Config::Patch;
  using Gradients = typename Config::Gradients;
  static constexpr int C = Config::C, K = Config::FILTERS, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int INPUTS = Config::THREAD_G * C, OUTPUTS = Config::THREAD_G * K;
  static constexpr u32 LANES = Config::TILE_G / Config::THREAD_G, BANDS = Config::R / Config::THREAD_R;
  static constexpr u32 DOWN = Config::TILE_H / HEIGHT, BLOCKS = DOWN * (Config::TILE_W / WIDTH);
  using GradientRow = GroupRow<Config, Gradients, WIDTH, OUTPUTS>;

  const typename Config::Params& params;
  const u32 slab;
  const u32 lane = threadIdx.x % LANES, band = threadIdx.x / LANES % BANDS, part = threadIdx.x / (LANES * BANDS);
  Sum sums[Config::THREAD_R][Config::S * C][OUTPUTS] = {};

  DEVICE int first_channel() const { return slab * (Config::TILE_G * C); }
  DEVICE int first_filter() const { return slab * Config::SLAB_FILTERS; }
  DEVICE int filters() const { return lesser(Config::SLAB_FILTERS, Config::GROUPS * K - first_filter()); }

  DEVICE void compute(const char* gradients, const char* patch, const Rectangle<Config>& rectangle) {
    if (part >= Config::PARTS) return;
    gradients += lane * OUTPUTS * sizeof(typename Config::Element);
    patch += band * Config::THREAD_R * Patch::ROW_BYTES + lane * INPUTS * sizeof(typename Config::Element);
#pragma unroll 1
    for (u32 block = part; block < BLOCKS; block += Config::PARTS) {
      const int top = block % DOWN * HEIGHT, left = block / DOWN * WIDTH;
      const int rows = rectangle.rows(params) - top, columns = rectangle.columns(params) - left;
      if (rows <= 0 || columns <= 0) continue;
      add_block(gradients + top * Gradients::ROW_BYTES + left * Gradients::PIXEL_BYTES,
                patch + top * Config::STEP_H * Patch::ROW_BYTES + left * Config::STEP_W * Patch::PIXEL_BYTES, rows,
                columns);
    }
  }

  template <class Lay>
  DEVICE void lay_sums(Lay lay) const {
    if (part >= Config::PARTS) return;
#pragma unroll
    for (int r = 0; r < Config::THREAD_R; ++r) {
#pragma unroll
      for (int i = 0; i < Config::S * C * OUTPUTS; ++i) {
        const int term = i / OUTPUTS, k = i % OUTPUTS;
        lay(part, lane * OUTPUTS + k, {int(band * Config::THREAD_R + r), term / C}, term % C, sums[r][term][k]);
      }
    }
  }

 private:
  // An output beyond the result has a gradient of zero, but that would not stop a NaN in its window.
  DEVICE void add_block(const char* gradients, const char* patch, int rows, int columns) {
    GradientRow held[HEIGHT];
    slide_down<HEIGHT, Config::STEP_H, Config::THREAD_R, true>(
        Config::THREAD_R, [&](int i) { return WindowRow<Config>::read(patch, i); },
        [&](const WindowRow<Config>& row, int t, int r) {
          if (r == 0) held[t] = GradientRow::read(gradients, t);
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) {
            if (Config::RAGGED && (t >= rows || j >= columns)) continue;
#pragma unroll
            for (int i = 0; i < Config::S * C * OUTPUTS; ++i) {
              const int term = i / OUTPUTS, k = i % OUTPUTS;
              const Sum value = row.pixels[j * Config::STEP_W + term / C][k / K * C + term % C];
              sums[r][term][k] = ptx::fma(value, held[t].pixels[j][k], sums[r][term][k]);
            }
          }
        });
  }
};

template <class Config, class>
DEVICE void kernel_main(const typename Config::Params& params) {
  sum_patches<Config, GroupCorrelation<Config>>(params);
}
