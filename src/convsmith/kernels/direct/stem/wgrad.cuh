// The stem family's wgrad: tensor cores reduce over strips of 16 pixels, straight out of the patch.
//
// mma's M is the positions of a WindowLayout, and its N is the filters. A warp accumulates WARP_MMAS_M x 16 positions
// of one plane of the filter by TILE_N filters of one group, and takes every PARTS-th strip. The layout's padding is
// computed, but not stored.
//
// Config:
//   WARP_MMAS_M: a warp's instructions along M.
#include "direct/mainloop.cuh"
#include "direct/stem/layout.cuh"

template <class Config>
struct StemWgrad {
  using Window = WindowLayout<Config>;
  using Patch = typename Config::Patch;
  using Gradients = typename Config::Gradients;
  static constexpr int MMAS_M = Config::WARP_MMAS_M, MMAS_N = Config::TILE_N / 8;
  static constexpr u32 FILTER_TILES = ceil_div(Config::FILTERS, Config::TILE_N);
  static constexpr u32 WARPS_M = ceil_div(Window::K_BLOCKS, MMAS_M), ACROSS = Config::TILE_W / 16;
  static constexpr int WINDOW_BYTES = Config::STEP_W * Patch::PIXEL_BYTES;  // from one window to the next
  static constexpr bool BY_PAIRS = Window::UNIT == 2;                       // and not by ldmatrix

  const typename Config::Params& params;
  const u32 channel_tile;
  const u32 lane = threadIdx.x % 32, group_in_tile = threadIdx.x / 32 % Config::TILE_G;
  const u32 first_m = threadIdx.x / 32 / Config::TILE_G % WARPS_M * (16 * MMAS_M);
  const u32 filter_plane = threadIdx.x / 32 / (Config::TILE_G * WARPS_M) % Config::T;
  const u32 part = threadIdx.x / 32 / (Config::TILE_G * WARPS_M * Config::T);
  WarpMma<Config> acc[MMAS_M][MMAS_N] = {};

  // A channel tile of several groups holds all their filters, so its filters are always consecutive.
  DEVICE int first_group() const { return channel_tile / FILTER_TILES * Config::TILE_G; }
  DEVICE int first_channel() const { return first_group() * Config::C; }
  DEVICE int first_filter() const {
    return first_group() * Config::FILTERS + channel_tile % FILTER_TILES * Config::TILE_N;
  }
  DEVICE int filters() const {
    const int end = math::min(first_group() + Config::TILE_G, Config::GROUPS) * Config::FILTERS;
    return math::min(Config::TILE_FILTERS, end - first_filter());
  }

  DEVICE void compute(const char* gradients, const char* patch, const OutputTile<Config>& tile) {
    gradients +=
        lane % 16 * Gradients::PIXEL_BYTES + (group_in_tile * Config::TILE_N + (MMAS_N > 1 ? lane / 16 * 8 : 0)) * 2;
    patch += (BY_PAIRS ? lane % 4 * 2 : lane / 16 * 8 + lane % 8) * WINDOW_BYTES + group_in_tile * Config::PITCH_C * 2;
    patch += filter_plane * Patch::PLANE_BYTES;
    const int strips = math::min(tile.rows(params), Config::TILE_H) * ACROSS;
#pragma unroll 2
    for (u32 strip = part; strip < strips; strip += Config::PARTS) {
      const int top = strip / ACROSS, left = strip % ACROSS * 16, columns = tile.columns(params) - left;
      if (ACROSS > 1 && columns <= 0) continue;
      add_strip(gradients + top * Gradients::ROW_BYTES + left * Gradients::PIXEL_BYTES,
                patch + top * Config::STEP_H * Patch::ROW_BYTES + left * WINDOW_BYTES, columns - int(lane % 4 * 2));
    }
  }

  template <class Visit>
  DEVICE void each_accumulator(Visit visit) const {
#pragma unroll
    for (int row = 0; row < 2 * MMAS_M; ++row) {
      const u32 m = first_m + row / 2 * 16 + (BY_PAIRS ? lane / 4 * 2 + row % 2 : lane / 4 + row % 2 * 8);
      if (!Window::valid(m) || Window::channel(m) >= Config::C) continue;
#pragma unroll
      for (int column = 0; column < 2 * MMAS_N; ++column) {
        const int filter = column / 2 * 8 + lane % 4 * 2 + column % 2;
        if (Config::FILTERS >= Config::TILE_N || filter < Config::FILTERS) {
          visit(part, group_in_tile * Config::FILTERS + filter, Window::tap(m, filter_plane), Window::channel(m),
                acc[row / 2][column / 2][row % 2 * 2 + column % 2]);
        }
      }
    }
  }

 private:
  // This lane's pixels from `columns` on are beyond the edge, and are masked. Their gradient is zero, but zero times a
  // NaN in their windows is NaN.
  DEVICE void add_strip(const char* gradients, const char* windows, int columns) {
    u32 b[ceil_div(MMAS_N, 2)][4];
#pragma unroll
    for (int j = 0; j < MMAS_N; j += 2) ptx::ldmatrix_x4_transposed(b[j / 2], ptx::shared_address(gradients) + 16 * j);
#pragma unroll
    for (int m = 0; m < MMAS_M; ++m) {
      u32 a[4];
      read_windows(a, windows, first_m + 16 * m);
      if constexpr (Config::RAGGED) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] &= columns > i / 2 * 8 + 1 ? ~0u : columns > i / 2 * 8 ? 0xffff : 0;
      }
#pragma unroll
      for (int j = 0; j < MMAS_N; ++j) acc[m][j].mma(a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  // Reads the A fragment: 16 positions from `m` on, of 16 windows. A register must hold two pixels, but a word of the
  // patch holds two positions. So BY_PAIRS, a lane reads two words and exchanges their halves; its two rows of the
  // fragment are then adjacent positions.
  DEVICE void read_windows(u32 (&a)[4], const char* windows, int m) const {
    if constexpr (BY_PAIRS) {
      const char* const pairs = windows + Window::offset(m + lane / 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const u32 first = *reinterpret_cast<const u32*>(pairs + 4 * i * WINDOW_BYTES);
        const u32 second = *reinterpret_cast<const u32*>(pairs + (4 * i + 1) * WINDOW_BYTES);
        a[i] = ptx::permute_bytes(first, second, 0x5410), a[i + 1] = ptx::permute_bytes(first, second, 0x7632);
      }
    } else {
      ptx::ldmatrix_x4_transposed(a, ptx::shared_address(windows) + Window::offset(m + lane / 8 % 2 * 8));
    }
  }
};

template <class Config, class>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_wgrad<Config, StemWgrad<Config>>(params);
}
