// The stem family: tensor cores for groups of few channels or few filters, whose weights all fit in shared memory.
//
// The im2col matrix is never made: a warp reads its fragments straight out of the patch. Each row of the filter is one
// stretch of S * PITCH_C terms, so a 7x7 filter on 3 channels is 7 stretches of 21, rounded up to whole words. Terms
// are read in units that are contiguous in the patch: 16 bytes by ldmatrix where the channels allow, or else words. A
// term that only fills up a stretch or a step is masked, since a zero weight would not stop a NaN.
//
// A warp takes a strip of outputs 16 wide and WARP_H high, for the TILE_N filters of one group.
#include "direct/stem/layout.cuh"
#include "direct/mainloop.cuh"

template <class Config, class Epilogue>
struct StripProduct {
  using Weight = typename Config::Weight;
  using Sums = Terms<Config>;
  using Patch = typename Config::Patch;
  static constexpr int SIZE = Sums::SIZE, SLICE = Sums::SLICE, TERMS = SLICE * Sums::STEPS;
  static constexpr int HEIGHT = Config::WARP_H, TILES_N = Config::TILE_N / 8;
  static_assert(!Config::PHASED || Config::PITCH_C % SLICE == 0, "a phase must be able to skip whole steps");
  static constexpr u32 FILTER_TILES = ceil_div(Config::K, Config::TILE_N);
  static constexpr u32 ACROSS = Config::TILE_W / 16, DOWN = Config::TILE_H / HEIGHT;

  // mma gives a lane two rows, and two filters of each 8. Rows and filters are assigned so that what it holds is
  // contiguous in the result: two pixels, or RUN filters.
  struct Fragment {
    static constexpr int ADJACENT = lesser(Config::Y_PIXEL_VECTOR, 2), ROWS = 2 * HEIGHT, BATCH = 2;
    static constexpr int RUN = lesser(greater(Config::Y_VECTOR, 2), 2 * TILES_N), RUNS = 2 * TILES_N / RUN;
    Product<Config> sums[HEIGHT][TILES_N];

    static DEVICE u32 pixel(u32 row) { return ADJACENT == 2 ? row % 8 * 2 + row / 8 : row; }
    DEVICE void read(int i, int run, typename Config::Sum (&values)[RUN]) const {
#pragma unroll
      for (int k = 0; k < RUN; ++k) values[k] = sums[i / 2][(run * RUN + k) / 2][i % 2 * 2 + k % 2];
    }
  };

  const typename Config::Params& params;
  const u32 slab;

  DEVICE int first_group() const { return slab / FILTER_TILES * Config::TILE_G; }
  DEVICE int first_filter() const { return slab % FILTER_TILES * Config::TILE_N; }
  DEVICE int first_channel() const { return first_group() * Config::C; }

  // A filter to a row, in the order of mma's columns.
  DEVICE void load_weights(char* weights) const {
    constexpr int WIDTH = Config::F_VECTOR;
    copy_table<Config, Config::TILE_G * Config::TILE_N, Config::FILTER_BYTES, Phase<Config>::COUNT * TERMS / WIDTH>(
        weights, static_cast<const Weight*>(params.f.data), Pack<Weight, WIDTH>{},
        [&](u32 i) {
          const int group = first_group() + i / Config::TILE_N,
                    k = first_filter() + filter_in_column<Fragment::RUN>(i % Config::TILE_N);
          return Line<Config>::at(filter_offset<Config>(params.f, group, k), 1,
                                  group_exists(group) && (Config::K % Config::TILE_N == 0 || k < Config::K));
        },
        [&](u32 j) {
          const u32 k = j * WIDTH % TERMS, c = Sums::channel(k);
          return Column<Config>{weight_at(params, j * WIDTH / TERMS, Sums::tap(k), c, Sums::exists(k) && c < Config::C),
                                SIZE * WIDTH * j};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const Rectangle<Config>& rectangle) const {
    using Out = Output<Config, Epilogue, Fragment::RUN>;
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 strip = threadIdx.x / 32; strip < Config::TILE_G * ACROSS * DOWN; strip += Config::THREADS / 32) {
      const int own = strip % Config::TILE_G, group = first_group() + own;
      const int left = strip / Config::TILE_G % ACROSS * 16, top = strip / (Config::TILE_G * ACROSS) * HEIGHT;
      if (!group_exists(group) || !rectangle.site(params, n, top, left).exists) continue;
      typename Out::Filters runs[Fragment::RUNS];
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        runs[j] = Out::filters(params, group, first_filter() + (4 * j + lane % 4) * Fragment::RUN);
      }

      const char* const filters = weights + own * Config::TILE_N * Config::FILTER_BYTES;
      const char* const windows =
          patch + top * Config::STEP_H * Patch::ROW_BYTES + left * PIXEL_STEP + own * Config::PITCH_C * SIZE;
      Phase<Config>::each([&](const Phase<Config>& phase, u32 index) {
        Fragment fragment{};
        multiply(fragment, phase, filters + index * TERMS * SIZE,
                 windows + phase.down.shift * Patch::ROW_BYTES + phase.across.shift * Patch::PIXEL_BYTES);
        store_fragment<Config, Epilogue>(params, fragment, runs, [&](int i) {
          return rectangle.site(params, phase, n, top + i / 2, left + Fragment::pixel(lane / 4 + i % 2 * 8));
        });
      });
    }
  }

 private:
  static constexpr int MAX_HELD_STEPS = 12;
  static constexpr int PIXEL_STEP = Config::STEP_W * Patch::PIXEL_BYTES;

  static DEVICE bool group_exists(int group) { return Config::GROUPS % Config::TILE_G == 0 || group < Config::GROUPS; }

  static DEVICE void multiply(Fragment& fragment, const Phase<Config>& phase, const char* weights,
                              const char* windows) {
    // With many steps, offsets worked out ahead of the loops would take more registers than there are.
    int lane = threadIdx.x % 32;
    if constexpr (Sums::PASSES > MAX_HELD_STEPS || Sums::BY_LDMATRIX) ptx::pin_register(lane);
    int own = filter_place(threadIdx.x % 32);
    ptx::pin_register(own);
    weights += own;
    constexpr int LAYERS = Sums::LAYERS, STEP = Config::STEP_H, LINES = (HEIGHT - 1) * STEP + LAYERS;
    unrolled<Sums::PASSES>([&](auto pass) {
      constexpr int PASS = decltype(pass)::VALUE;
      u32 pixels[LINES][4];
#pragma unroll
      for (int r = 0; r < LAYERS; ++r) {
        if (!phase.has({r, Sums::tap(SLICE * PASS).s})) break;
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) {
          const int line = i * STEP + r;
          if (r < STEP || i == HEIGHT - 1)
            read_pixels(pixels[line], windows + line * Patch::ROW_BYTES, SLICE * PASS, lane);
        }
#pragma unroll
        for (int j = 0; j < TILES_N; j += 2) {
          u32 filters[4];
          read_filters(filters, weights, 8 * j * Config::FILTER_BYTES + 32 * (r * Sums::PASSES + PASS));
#pragma unroll
          for (int i = 0; i < HEIGHT; ++i) {
            fragment.sums[i][j].add(pixels[i * STEP + r], filters[0], filters[1]);
            if constexpr (TILES_N > 1) fragment.sums[i][j + 1].add(pixels[i * STEP + r], filters[2], filters[3]);
          }
        }
      }
    });
  }

  // 16 windows of one row, at the slice from term k on.
  static DEVICE void read_pixels(u32 (&a)[4], const char* windows, int k, u32 lane) {
    const auto offset = [](int term) { return Sums::offset(term); };
    if constexpr (Sums::BY_LDMATRIX) {
      ptx::ldmatrix_x4(a, ptx::shared_address(windows) + Fragment::pixel(lane % 16) * PIXEL_STEP +
                              Sums::template pick<2>(k, lane / 16, offset));
      if (!Sums::exists(k + SLICE / 2)) a[2] = a[3] = 0;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* const window = windows + (Fragment::pixel(lane / 4) + Fragment::pixel(i % 2 * 8)) * PIXEL_STEP;
        const int first = k + i / 2 * (SLICE / 2);
        a[i] = *reinterpret_cast<const u32*>(window + int(Sums::template pick<4>(first, lane % 4, offset))) &
               Sums::template pick<4>(first, lane % 4, [](int term) { return Sums::mask(term); });
      }
    }
  }

  // A slice of 16 filters, or of the only 8. `own` is already at this lane's place among them.
  static DEVICE void read_filters(u32 (&b)[4], const char* own, int offset) {
    if constexpr (TILES_N > 1) {
      ptx::ldmatrix_x4(b, ptx::shared_address(own) + offset);
    } else {
      const u32* const pairs = reinterpret_cast<const u32*>(own + offset);
      b[0] = pairs[0], b[1] = pairs[4];
    }
  }
  static DEVICE int filter_place(u32 lane) {
    if constexpr (TILES_N > 1) return (lane / 16 * 8 + lane % 8) * Config::FILTER_BYTES + lane / 8 % 2 * 16;
    else return lane / 4 * Config::FILTER_BYTES + lane % 4 * 4;
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  convolve_patches<Config, StripProduct<Config, Epilogue>>(params);
}
