// The stem family's wgrad: tensor cores sum over strips of 16 pixels, straight out of the patch.
//
// The terms of a window are mma's rows and the filters its columns. A warp keeps the sums of WARP_STEPS times 16 terms
// and TILE_N filters of one group, and takes every PARTS-th strip. Terms that only fill up are summed in vain.
#include "direct/stem/layout.cuh"
#include "direct/mainloop.cuh"

template <class Config>
struct StripCorrelation {
  using Sums = Terms<Config>;
  using Patch = typename Config::Patch;
  using Gradients = typename Config::Gradients;
  static constexpr int STEPS = Config::WARP_STEPS, TILES_N = Config::TILE_N / 8;
  static constexpr u32 FILTER_TILES = ceil_div(Config::FILTERS, Config::TILE_N), BANDS = ceil_div(Sums::STEPS, STEPS);
  static constexpr u32 ACROSS = Config::TILE_W / 16;
  static constexpr int PIXEL_STEP = Config::STEP_W * Patch::PIXEL_BYTES;
  static constexpr bool BY_PAIRS = Sums::UNIT == 2;

  const typename Config::Params& params;
  const u32 slab;
  const u32 lane = threadIdx.x % 32, own = threadIdx.x / 32 % Config::TILE_G;
  const u32 first_term = threadIdx.x / 32 / Config::TILE_G % BANDS * (16 * STEPS);
  const u32 part = threadIdx.x / 32 / (Config::TILE_G * BANDS);
  Product<Config> sums[STEPS][TILES_N] = {};

  // A slab of several groups holds them whole, so its filters are always one run.
  DEVICE int first_group() const { return slab / FILTER_TILES * Config::TILE_G; }
  DEVICE int first_channel() const { return first_group() * Config::C; }
  DEVICE int first_filter() const { return first_group() * Config::FILTERS + slab % FILTER_TILES * Config::TILE_N; }
  DEVICE int filters() const {
    const int end = lesser(first_group() + Config::TILE_G, Config::GROUPS) * Config::FILTERS;
    return lesser(Config::SLAB_FILTERS, end - first_filter());
  }

  DEVICE void compute(const char* gradients, const char* patch, const Rectangle<Config>& rectangle) {
    gradients += lane % 16 * Gradients::PIXEL_BYTES + (own * Config::TILE_N + (TILES_N > 1) * lane / 16 * 8) * 2;
    patch += (BY_PAIRS ? lane % 4 * 2 : lane / 16 * 8 + lane % 8) * PIXEL_STEP + own * Config::PITCH_C * 2;
    const int strips = lesser(rectangle.rows(params), Config::TILE_H) * ACROSS;
#pragma unroll 2
    for (u32 strip = part; strip < strips; strip += Config::PARTS) {
      const int top = strip / ACROSS, left = strip % ACROSS * 16, columns = rectangle.columns(params) - left;
      if (ACROSS > 1 && columns <= 0) continue;
      add_strip(gradients + top * Gradients::ROW_BYTES + left * Gradients::PIXEL_BYTES,
                patch + top * Config::STEP_H * Patch::ROW_BYTES + left * PIXEL_STEP, columns - int(lane % 4 * 2));
    }
  }

  template <class Lay>
  DEVICE void lay_sums(Lay lay) const {
#pragma unroll
    for (int row = 0; row < 2 * STEPS; ++row) {
      const u32 k = first_term + row / 2 * 16 + (BY_PAIRS ? lane / 4 * 2 + row % 2 : lane / 4 + row % 2 * 8);
      if (!Sums::exists(k) || Sums::channel(k) >= Config::C) continue;
#pragma unroll
      for (int column = 0; column < 2 * TILES_N; ++column) {
        const int filter = column / 2 * 8 + lane % 4 * 2 + column % 2;
        if (Config::FILTERS >= Config::TILE_N || filter < Config::FILTERS) {
          lay(part, own * Config::FILTERS + filter, Sums::tap(k), Sums::channel(k),
              sums[row / 2][column / 2][row % 2 * 2 + column % 2]);
        }
      }
    }
  }

 private:
  // Of this lane's pixels, those from `columns` on are beyond the result. Their gradient is zero, but that would not
  // stop a NaN in their windows.
  DEVICE void add_strip(const char* gradients, const char* windows, int columns) {
    u32 b[ceil_div(TILES_N, 2)][4];
#pragma unroll
    for (int j = 0; j < TILES_N; j += 2) ptx::ldmatrix_x4_transposed(b[j / 2], ptx::shared_address(gradients) + 16 * j);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 a[4];
      read_windows(a, windows, first_term + 16 * step);
      if constexpr (Config::RAGGED) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] &= columns > i / 2 * 8 + 1 ? ~0u : columns > i / 2 * 8 ? 0xffff : 0;
      }
#pragma unroll
      for (int j = 0; j < TILES_N; ++j) sums[step][j].add(a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  // The 16 terms from k on. mma wants pairs of pixels where the patch has pairs of terms, so a lane reads two of those
  // and exchanges their halves: its rows are then two neighbouring terms.
  DEVICE void read_windows(u32 (&a)[4], const char* windows, int k) const {
    if constexpr (BY_PAIRS) {
      const char* const pairs = windows + Sums::offset(k + lane / 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const u32 first = *reinterpret_cast<const u32*>(pairs + 4 * i * PIXEL_STEP);
        const u32 second = *reinterpret_cast<const u32*>(pairs + (4 * i + 1) * PIXEL_STEP);
        a[i] = ptx::permute_bytes(first, second, 0x5410), a[i + 1] = ptx::permute_bytes(first, second, 0x7632);
      }
    } else {
      ptx::ldmatrix_x4_transposed(a, ptx::shared_address(windows) + Sums::offset(k + lane / 8 % 2 * 8));
    }
  }
};

template <class Config, class>
DEVICE void kernel_main(const typename Config::Params& params) {
  sum_patches<Config, StripCorrelation<Config>>(params);
}
