// The stem family: tensor cores for groups with few channels or few filters, whose weights all fit in shared memory.
//
// No im2col matrix is made: a warp reads its fragments straight out of the patch. It computes a strip of outputs that
// is 16 wide and WARP_H high, for TILE_N filters of one group.
//
// Config:
//   WARP_H: the height of a strip.
//   FILTER_BYTES: the stride from one filter to the next in shared memory.
//   F_VECTOR: the channels of the weight that one aligned load can take.
//   JOINT_PHASES: whether a warp computes all the phases at once, so that it reads each fragment of the patch once.
//   PAIRED_PHASES: whether the two phases along the width also share each mma, with four of its columns each.
#include "direct/mainloop.cuh"
#include "direct/stem/layout.cuh"

template <class Config, class Epilogue>
struct StemFprop {
  using Weight = typename Config::Weight;
  using Window = WindowLayout<Config>;
  using Patch = typename Config::Patch;
  static constexpr int SIZE = Window::SIZE, K_BLOCK = Window::K_BLOCK, GEMM_K = K_BLOCK * Window::K_BLOCKS;
  static constexpr int HEIGHT = Config::WARP_H, MMAS_N = Config::TILE_N / 8;
  static constexpr int FILTER_PLANES = Phase<Config>::COUNT * Config::T;
  static_assert(!Config::PHASED || Config::PITCH_C % K_BLOCK == 0, "a phase must be able to skip whole k-blocks");
  static constexpr u32 PHASES_PER_MMA = Config::PAIRED_PHASES ? 2 : 1, PHASE_COLUMNS = Config::TILE_N / PHASES_PER_MMA;
  static constexpr int FRAGMENTS = Phase<Config>::COUNT / PHASES_PER_MMA;  // with JOINT_PHASES
  static constexpr u32 FILTER_TILES = ceil_div(Config::K, Config::TILE_N);
  static constexpr u32 ACROSS = Config::TILE_W / 16, DOWN = Config::TILE_H / HEIGHT;

  // mma.sync gives a lane two rows, and two columns of every 8. Pixels and filters are assigned to them so that what a
  // lane holds is contiguous in the result: either two pixels, or RUN filters.
  struct Fragment {
    static constexpr int ADJACENT = math::min(Config::Y_PIXEL_VECTOR, 2), ROWS = 2 * HEIGHT, BATCH = 2;
    static constexpr int RUN = math::min(math::max(Config::Y_VECTOR, 2), 2 * MMAS_N), RUNS = 2 * MMAS_N / RUN;
    WarpMma<Config> acc[HEIGHT][MMAS_N];

    static DEVICE u32 pixel(u32 row) { return ADJACENT == 2 ? row % 8 * 2 + row / 8 : row; }
    DEVICE void read(int i, int run, typename Config::Accumulator (&values)[RUN]) const {
#pragma unroll
      for (int k = 0; k < RUN; ++k) values[k] = acc[i / 2][(run * RUN + k) / 2][i % 2 * 2 + k % 2];
    }
    DEVICE void add(const Fragment& other) {
#pragma unroll
      for (int i = 0; i < 4 * HEIGHT; ++i) acc[i / 4][0].acc[i % 4] += other.acc[i / 4][0][i % 4];
    }
  };

  const typename Config::Params& params;
  const u32 channel_tile;

  DEVICE int first_group() const { return channel_tile / FILTER_TILES * Config::TILE_G; }
  DEVICE int first_filter() const { return channel_tile % FILTER_TILES * Config::TILE_N; }
  DEVICE int first_channel() const { return first_group() * Config::C; }

  // Each row of shared memory holds one filter: every plane of every phase. The rows are in the order of mma's columns.
  DEVICE void load_weights(char* weights) const {
    constexpr int WIDTH = Config::F_VECTOR;
    copy_to_smem<Config, Config::TILE_G * Config::TILE_N, Config::FILTER_BYTES, FILTER_PLANES * GEMM_K / WIDTH>(
        weights, static_cast<const Weight*>(params.f.data), Vec<Weight, WIDTH>{},
        [&](u32 i) {
          const int group = first_group() + i / Config::TILE_N;
          const int k = first_filter() + filter_in_column<Fragment::RUN>(i % Config::TILE_N) % PHASE_COLUMNS;
          return PartialOffset<Config>::at(filter_offset<Config>(params.f, group, k), 1,
                                           has_group(group) && (Config::K % Config::TILE_N == 0 || k < Config::K));
        },
        [&](u32 j) {
          const u32 k = j * WIDTH % GEMM_K, c = Window::channel(k), plane = j * WIDTH / GEMM_K;
          return CopyColumn<Config>{weight_at(params, plane / Config::T, Window::tap(k, plane % Config::T), c,
                                              Window::valid(k) && c < Config::C),
                                    SIZE * WIDTH * j};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const OutputTile<Config>& tile) const {
    using Out = Output<Config, Epilogue, Fragment::RUN>;
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 strip = threadIdx.x / 32; strip < Config::TILE_G * ACROSS * DOWN; strip += Config::THREADS / 32) {
      const int group_in_tile = strip % Config::TILE_G, group = first_group() + group_in_tile;
      const int left = strip / Config::TILE_G % ACROSS * 16, top = strip / (Config::TILE_G * ACROSS) * HEIGHT;
      if (!has_group(group) || !tile.pixel(params, n, top, left).valid) continue;
      typename Out::Channels runs[Fragment::RUNS];
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        runs[j] = Out::channels(params, group, first_filter() + (4 * j + lane % 4) * Fragment::RUN % PHASE_COLUMNS);
      }

      const char* const filters = weights + group_in_tile * Config::TILE_N * Config::FILTER_BYTES;
      const char* const corner = patch + top * Config::STEP_H * Patch::ROW_BYTES + left * WINDOW_BYTES +
                                 group_in_tile * Config::PITCH_C * SIZE;
      const auto store = [&](const Phase<Config>& phase, const Fragment& fragment) {
        store_fragment<Config, Epilogue>(params, fragment, runs, [&](int i) {
          return tile.pixel(params, phase, n, top + i / 2, left + Fragment::pixel(lane / 4 + i % 2 * 8));
        });
      };
      if constexpr (Config::JOINT_PHASES) {
        Fragment fragments[FRAGMENTS] = {};
        unrolled<Config::S + 1>([&](auto column) { mma_column<decltype(column)::VALUE>(fragments, filters, corner); });
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS; ++i) store(phase_in_column(i, lane % 4 * 2), fragments[i]);
      } else {
        Phase<Config>::each([&](const Phase<Config>& phase, u32 index) {
          Fragment fragment{};
          each_filter_plane(phase, corner, [&](int t, const char* windows) {
            mma(fragment, phase, filters + (index * Config::T + t) * GEMM_K * SIZE, windows);
          });
          store(phase, fragment);
        });
      }
    }
  }

 protected:
  static constexpr int MAX_HOISTED_PASSES = 12;
  static constexpr int WINDOW_BYTES = Config::STEP_W * Patch::PIXEL_BYTES;  // from one window to the next

  static DEVICE bool has_group(int group) { return Config::GROUPS % Config::TILE_G == 0 || group < Config::GROUPS; }

  static DEVICE void mma(Fragment& fragment, const Phase<Config>& phase, const char* weights, const char* windows) {
    // With many passes, offsets that the compiler hoists out of the loops would take more registers than there are.
    int lane = threadIdx.x % 32;
    if constexpr (Window::PASSES > MAX_HOISTED_PASSES || Window::BY_LDMATRIX) ptx::pin_register(lane);
    int own = filter_lane_offset(threadIdx.x % 32);
    ptx::pin_register(own);
    weights += own;
    constexpr int ROWS = Window::ROWS_PER_PASS, STEP = Config::STEP_H, INPUT_ROWS = (HEIGHT - 1) * STEP + ROWS;
    unrolled<Window::PASSES>([&](auto pass) {
      constexpr int PASS = decltype(pass)::VALUE;
      u32 pixels[INPUT_ROWS][4];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (!phase.has({r, Window::tap(K_BLOCK * PASS).s})) break;
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) {
          const int row = i * STEP + r;
          if (r < STEP || i == HEIGHT - 1) {  // the other rows were read for an earlier r
            read_pixels(pixels[row], windows + row * Patch::ROW_BYTES, K_BLOCK * PASS, lane);
          }
        }
        mma_k_block(fragment, pixels + r, weights + 32 * (r * Window::PASSES + PASS));
      }
    });
  }

  static DEVICE Phase<Config> phase_in_column(u32 fragment, u32 column) {
    Phase<Config> phase = Phase<Config>::at(fragment * PHASES_PER_MMA);
    if (column >= PHASE_COLUMNS) phase.w = Config::PhaseW::at(1);
    return phase;
  }

  // The phases' windows begin within one pixel of each other. This takes one column of the rectangle that covers them
  // all. Where only one phase of a pair has taps, the other's columns must not get even a product with zero, as that
  // could be NaN.
  template <int COLUMN>
  static DEVICE void mma_column(Fragment (&fragments)[FRAGMENTS], const char* weights, const char* corner) {
    const auto has_taps = [](const Phase<Config>& phase) { return within(COLUMN - phase.w.shift, phase.w.taps); };
    const u32 lane = threadIdx.x % 32;
    if constexpr (Config::PAIRED_PHASES) {
      const bool first_has = has_taps(Phase<Config>::at(0)), second_has = has_taps(Phase<Config>::at(1));
      if (first_has && second_has) return mma_taps<COLUMN>(fragments, weights, corner, lane / 4);
      if (!first_has && !second_has) return;
      Fragment lone[FRAGMENTS] = {};
      mma_taps<COLUMN>(lone, weights, corner, first_has ? 0 : PHASE_COLUMNS);
      if (!has_taps(phase_in_column(0, lane % 4 * 2))) return;
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) fragments[i].add(lone[i]);
    } else {
      mma_taps<COLUMN>(fragments, weights, corner, 0);
    }
  }

  // Gives each fragment of the patch to every phase that has a tap there. This lane reads the weights of the phase in
  // `own_column`.
  template <int COLUMN>
  static DEVICE void mma_taps(Fragment (&fragments)[FRAGMENTS], const char* weights, const char* corner,
                              u32 own_column) {
    const int lane = threadIdx.x % 32;
    weights += filter_lane_offset(lane) + own_column / PHASE_COLUMNS * GEMM_K * SIZE;
#pragma unroll 2
    for (int c = 0; c < Config::PITCH_C; c += K_BLOCK) {
      const char* const windows = corner + COLUMN * Patch::PIXEL_BYTES + c * SIZE;
      u32 pixels[HEIGHT + Config::R][4];
      int rows_read = 0;
#pragma unroll
      for (int i = 0; i < (Config::R + 1) * FRAGMENTS; ++i) {
        const int top = i / FRAGMENTS, index = i % FRAGMENTS;
        const Phase<Config> phase = phase_in_column(index, own_column);
        const Tap<Config> tap{top - phase.h.shift, COLUMN - phase.w.shift};
        if (!within(tap.r, phase.h.taps) || !(Config::PAIRED_PHASES || within(tap.s, phase.w.taps))) continue;
#pragma unroll
        for (int row = top; row < top + HEIGHT; ++row) {
          if (row >= rows_read) read_pixels(pixels[row], windows + row * Patch::ROW_BYTES, 0, lane);
        }
        rows_read = top + HEIGHT;
        const int k = index * PHASES_PER_MMA * GEMM_K + tap.index() * Config::PITCH_C + c;
        mma_k_block(fragments[index], pixels + top, weights + k * SIZE);
      }
    }
  }

  // `pixels` holds that k-block for consecutive rows of the input, and `weights` already includes the lane's offset.
  static DEVICE void mma_k_block(Fragment& fragment, const u32 (*pixels)[4], const char* weights) {
#pragma unroll
    for (int j = 0; j < MMAS_N; j += 2) {
      u32 filters[4];
      read_filters(filters, weights + 8 * j * Config::FILTER_BYTES);
#pragma unroll
      for (int i = 0; i < HEIGHT; ++i) {
        fragment.acc[i][j].mma(pixels[i * Config::STEP_H], filters[0], filters[1]);
        if constexpr (MMAS_N > 1) fragment.acc[i][j + 1].mma(pixels[i * Config::STEP_H], filters[2], filters[3]);
      }
    }
  }

  // Reads the A fragment: the k-block that begins at k, of 16 windows in one row.
  static DEVICE void read_pixels(u32 (&a)[4], const char* windows, int k, u32 lane) {
    const auto offset = [](int at) { return Window::offset(at); };
    if constexpr (Window::BY_LDMATRIX) {
      ptx::ldmatrix_x4(a, ptx::shared_address(windows) + Fragment::pixel(lane % 16) * WINDOW_BYTES +
                              Window::template pick<2>(k, lane / 16, offset));
      if (!Window::valid(k + K_BLOCK / 2)) a[2] = a[3] = 0;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* const window = windows + (Fragment::pixel(lane / 4) + Fragment::pixel(i % 2 * 8)) * WINDOW_BYTES;
        const int first = k + i / 2 * (K_BLOCK / 2);
        a[i] = *reinterpret_cast<const u32*>(window + int(Window::template pick<4>(first, lane % 4, offset))) &
               Window::template pick<4>(first, lane % 4, [](int at) { return Window::mask(at); });
      }
    }
  }

  // Reads the B fragments: one k-block of 16 filters, or of the only 8.
  static DEVICE void read_filters(u32 (&b)[4], const char* own) {
    if constexpr (MMAS_N > 1) {
      ptx::ldmatrix_x4(b, ptx::shared_address(own));
    } else {
      const u32* const words = reinterpret_cast<const u32*>(own);
      b[0] = words[0], b[1] = words[4];
    }
  }
  static DEVICE int filter_lane_offset(u32 lane) {
    if constexpr (MMAS_N > 1) return (lane / 16 * 8 + lane % 8) * Config::FILTER_BYTES + lane / 8 % 2 * 16;
    else return lane / 4 * Config::FILTER_BYTES + lane % 4 * 4;
  }
};
