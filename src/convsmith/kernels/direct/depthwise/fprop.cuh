// The depthwise family: groups so narrow that one thread can own them, on ordinary multiply-adds.
//
// A thread computes THREAD_H x THREAD_W outputs of THREAD_G groups. Consecutive threads take consecutive groups, so a
// warp's reads of the patch and its stores to a channels-last result are contiguous. The epilogue sees all filters as
// one group: K counts them all, and GROUP_K counts those of one real group.
//
// Config:
//   WEIGHT_LINE_BYTES: the stride of the weights in shared memory. A line holds one weight of every filter in the tile.
#include "direct/depthwise/layout.cuh"
#include "direct/mainloop.cuh"
#include "direct/stencil.cuh"

template <class Config, class Epilogue>
struct DepthwiseFprop {
  using Element = typename Config::Element;
  using Accumulator = typename Config::Accumulator;
  static constexpr int C = Config::C, HEIGHT = Config::THREAD_H, WIDTH = Config::THREAD_W;
  static constexpr int INPUTS = Config::THREAD_G * C, OUTPUTS = Config::THREAD_G * Config::GROUP_K;  // channels
  static constexpr u32 LANES = Config::TILE_G / Config::THREAD_G, DOWN = Config::TILE_H / HEIGHT;
  static constexpr int GEMM_K = Tap<Config>::COUNT * C;
  using Patch = typename Config::Patch;
  using Row = InputRow<Config>;
  using Out = Output<Config, Epilogue, OUTPUTS>;

  struct Fragment {
    static constexpr int ROWS = HEIGHT * WIDTH, RUNS = 1, RUN = OUTPUTS, ADJACENT = 1, BATCH = WIDTH;
    Accumulator acc[ROWS][RUN];
    DEVICE void read(int i, int, Accumulator (&values)[RUN]) const {
#pragma unroll
      for (int k = 0; k < RUN; ++k) values[k] = acc[i][k];
    }
  };

  const typename Config::Params& params;
  const u32 channel_tile;

  DEVICE int first_channel() const { return channel_tile * (Config::TILE_G * C); }

  // The weights are transposed, and converted to the accumulator's type.
  DEVICE void load_weights(char* weights) const {
    copy_to_smem<Config, Config::TILE_N, sizeof(Accumulator), Phase<Config>::COUNT * GEMM_K>(
        weights, static_cast<const typename Config::Weight*>(params.f.data), Vec<Accumulator, 1>{},
        [&](int i) {
          constexpr u32 K = Config::GROUP_K;
          const u32 filter = channel_tile * Config::TILE_N + i;
          return PartialOffset<Config>::at(filter_offset<Config, K>(params.f, filter / K, filter % K), 1,
                                           Config::K % Config::TILE_N == 0 || filter < Config::K);
        },
        [&](u32 line) {
          return CopyColumn<Config>{weight_at(params, line / GEMM_K, Tap<Config>::at(line % GEMM_K / C), line % C),
                                    line * Config::WEIGHT_LINE_BYTES};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const OutputTile<Config>& tile) const {
    const u32 lane = threadIdx.x % LANES;
    const int top = threadIdx.x / LANES % DOWN * HEIGHT, left = threadIdx.x / (LANES * DOWN) * WIDTH;
    if (left >= Config::TILE_W || !tile.pixel(params, n, top, left).valid) return;
    const typename Out::Channels runs[] = {Out::channels(params, 0, channel_tile * Config::TILE_N + lane * OUTPUTS)};
    patch += top * Config::STEP_H * Patch::ROW_BYTES + left * Config::STEP_W * Patch::PIXEL_BYTES +
             lane * INPUTS * sizeof(Element);
    weights += lane * OUTPUTS * sizeof(Accumulator);

    Phase<Config>::each([&](const Phase<Config>& phase, u32 index) {
      Fragment fragment{};
      each_filter_plane(phase, patch, [&](int t, const char* windows) {
        slide_down<HEIGHT, Config::STEP_H, Config::R, Config::UNROLLED>(
            phase.h.taps, [&](int i) { return Row::read(windows, i); },
            [&](const Row& row, int i, int r) {
              const u32 line = index * GEMM_K + Tap<Config>{r, 0, t}.index() * C;
              add_row(fragment.acc + i * WIDTH, row, weights + line * Config::WEIGHT_LINE_BYTES, phase.w.taps);
            });
      });
      store_fragment<Config, Epilogue>(params, fragment, runs, [&](int i) {
        return tile.pixel(params, phase, n, top + i / WIDTH, left + i % WIDTH);
      });
    });
  }

 private:
  // Multiplies one row of the input by one row of the filter, whose weights begin at `lines`.
  static DEVICE void add_row(Accumulator (*acc)[OUTPUTS], const Row& row, const char* lines, int taps) {
#pragma unroll
    for (int line = 0; line < Config::S * C; ++line) {
      if (line >= taps * C) break;
      Accumulator weights[OUTPUTS];
      read_run<Accumulator>(lines + line * Config::WEIGHT_LINE_BYTES, weights);
#pragma unroll
      for (int k = 0; k < OUTPUTS; ++k) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          const Accumulator value = row.pixels[j * Config::STEP_W + line / C][k / Config::GROUP_K * C + line % C];
          acc[j][k] = ptx::fma(value, weights[k], acc[j][k]);
        }
      }
    }
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_fprop<Config, DepthwiseFprop<Config, Epilogue>>(params);
}
