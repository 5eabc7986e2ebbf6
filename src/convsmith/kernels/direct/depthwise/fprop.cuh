// The depthwise family: groups so narrow that a thread can own them whole, on ordinary multiply-adds.
//
// A thread takes THREAD_G groups at THREAD_H by THREAD_W outputs. Neighbouring threads take neighbouring groups, so a
// warp's reads of the patch and writes of a channels-last result are contiguous. To the output map, all the filters are
// one group: K counts them all, and GROUP_K those of one.
#include "direct/depthwise/layout.cuh"
#include "direct/mainloop.cuh"
#include "direct/stencil.cuh"

template <class Config, class Epilogue>
struct GroupStencil {
  using Element = typename Config::Element;
  using Sum = typename Config::Sum;
  static constexpr int C = Config::C, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int INPUTS = Config::THREAD_G * C, OUTPUTS = Config::THREAD_G * Config::GROUP_K;
  static constexpr u32 LANES = Config::TILE_G / Config::THREAD_G, DOWN = Config::TILE_H / HEIGHT;
  static constexpr int TERMS = Config::R * Config::S * C;
  using Patch = typename Config::Patch;
  using Row = WindowRow<Config>;

  struct Fragment {
    static constexpr int ROWS = HEIGHT * WIDTH, RUNS = 1, RUN = OUTPUTS, ADJACENT = 1, BATCH = WIDTH;
    Sum sums[ROWS][RUN];
    DEVICE void read(int i, int, Sum (&values)[RUN]) const {
#pragma unroll
      for (int k = 0; k < RUN; ++k) values[k] = sums[i][k];
    }
  };

  const typename Config::Params& params;
  const u32 slab;

  DEVICE int first_channel() const { return slab * (Config::TILE_G * C); }

  // Widened, and turned so that a line holds one term of all the slab's filters.
  DEVICE void load_weights(char* weights) const {
    copy_table<Config, Config::TILE_N, sizeof(Sum), Phase<Config>::COUNT * TERMS>(
        weights, static_cast<const typename Config::Weight*>(params.f.data), Pack<Sum, 1>{},
        [&](int i) {
          constexpr u32 K = Config::GROUP_K;
          const u32 filter = slab * Config::TILE_N + i;
          return Line<Config>::at(filter_offset<Config, K>(params.f, filter / K, filter % K), 1,
                                  Config::K % Config::TILE_N == 0 || filter < Config::K);
        },
        [&](u32 term) {
          return Column<Config>{weight_at(params, term / TERMS, Tap<Config>::at(term % TERMS / C), term % C),
                                term * Config::TERM_BYTES};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const Rectangle<Config>& rectangle) const {
    const u32 lane = threadIdx.x % LANES;
    const int top = threadIdx.x / LANES % DOWN * HEIGHT, left = threadIdx.x / (LANES * DOWN) * WIDTH;
    if (left >= Config::TILE_W || !rectangle.site(params, n, top, left).exists) return;
    const typename Output<Config, Epilogue, OUTPUTS>::Filters runs[] = {
        Output<Config, Epilogue, OUTPUTS>::filters(params, 0, slab * Config::TILE_N + lane * OUTPUTS)};
    patch += top * Config::STEP_H * Patch::ROW_BYTES + left * Config::STEP_W * Patch::PIXEL_BYTES +
             lane * INPUTS * sizeof(Element);
    weights += lane * OUTPUTS * sizeof(Sum);

    Phase<Config>::each([&](const Phase<Config>& phase, u32 index) {
      const char* const windows = patch + phase.down.shift * Patch::ROW_BYTES + phase.across.shift * Patch::PIXEL_BYTES;
      Fragment fragment{};
      slide_down<HEIGHT, Config::STEP_H, Config::R, Config::UNROLLED>(
          phase.down.taps, [&](int i) { return Row::read(windows, i); },
          [&](const Row& row, int t, int r) {
            const char* const terms = weights + (index * TERMS + r * Config::S * C) * Config::TERM_BYTES;
            add_row(fragment.sums + t * WIDTH, row, terms, phase.across.taps);
          });
      store_fragment<Config, Epilogue>(params, fragment, runs, [&](int i) {
        return rectangle.site(params, phase, n, top + i / WIDTH, left + i % WIDTH);
      });
    });
  }

 private:
  static DEVICE void add_row(Sum (*sums)[OUTPUTS], const Row& row, const char* terms, int taps) {
#pragma unroll
    for (int term = 0; term < Config::S * C; ++term) {
      if (term >= taps * C) break;
      Sum weights[OUTPUTS];
      read_run<Sum>(terms + term * Config::TERM_BYTES, weights);
#pragma unroll
      for (int k = 0; k < OUTPUTS; ++k) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          const Sum value = row.pixels[j * Config::STEP_W + term / C][k / Config::GROUP_K * C + term % C];
          sums[j][k] = ptx::fma(value, weights[k], sums[j][k]);
        }
      }
    }
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  convolve_patches<Config, GroupStencil<Config, Epilogue>>(params);
}
