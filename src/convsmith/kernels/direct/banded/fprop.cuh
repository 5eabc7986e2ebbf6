// The banded family: depthwise layers with wide filters, on tensor cores.
//
// Sliding one row of a filter along the input is a product with a banded (Toeplitz) matrix. Each channel has its own
// matrix, so one mma.sync serves one channel, at 16 segments of 8 outputs. A warp takes 8 channels, which are one
// vector of the patch and of the result, so nothing is transposed in memory.
//
// A quad (4 lanes) computes two adjacent segments in each of THREAD_H rows, which share the input rows that they read.
//
// Config:
//   THREAD_H: the rows of outputs that a quad computes.
//   QUADS_H: how many of a warp's 8 quads lie along the height. The others lie along the width.
//   WEIGHT_LINE_BYTES: the stride of the weights in shared memory. A line holds one tap of every channel in the tile.
//   STAGED: whether results pass through shared memory, so that the stores fill whole sectors.
//   UNROLLED: whether the loop over the filter's rows is unrolled.
#include "core/warp_mma.cuh"
#include "direct/mainloop.cuh"

template <class Config, class Epilogue>
struct BandedFprop {
  using Element = typename Config::Element;
  using Patch = typename Config::Patch;
  static constexpr int CHANNELS = 8, HEIGHT = Config::THREAD_H, R = Config::R, S = Config::S;
  static constexpr u32 WARP_H = Config::QUADS_H * HEIGHT, WARP_W = 8 / Config::QUADS_H * 16;
  static constexpr u32 VECTORS = Config::TILE_G / CHANNELS, DOWN = Config::TILE_H / WARP_H;
  static constexpr u32 WARP_TILES = DOWN * (Config::TILE_W / WARP_W);
  static constexpr int SPANS = ceil_div(S + 7, 8);  // a span is 8 inputs; the windows of a segment cover so many
  static constexpr int ODD_SPANS = SPANS % 2 * 3;   // these are taken together, and the others two at a time
  static constexpr int LINE_BYTES = Config::WEIGHT_LINE_BYTES, FILTER_ROW_BYTES = (S + 1) * LINE_BYTES;
  using Vector = Vec<Element, CHANNELS>;
  using Out = Output<Config, Epilogue, CHANNELS>;

  struct Fragment {
    static constexpr int ROWS = 4 * HEIGHT, RUNS = 1, RUN = CHANNELS, ADJACENT = 2, BATCH = 2;
    WarpMma<Config> mmas[HEIGHT][CHANNELS];

    static DEVICE int column(u32 i) { return i % 4 / 2 * 8 + i % 2; }  // relative to the lane's first
    DEVICE void read(int i, int, f32 (&values)[RUN]) const {
#pragma unroll
      for (int c = 0; c < RUN; ++c) values[c] = mmas[i / 4][c][i % 4];
    }
  };

  // A lane's two elements of a span, for each channel. They are columns t and t + 4, so a quad reads adjacent pixels.
  struct Pairs {
    u32 words[CHANNELS];

    static DEVICE Pairs read(const char* first, const char* second) {
      const Vector low = Vector::load(first), high = Vector::load(second);
      Pairs pairs;
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        pairs.words[c] = ptx::permute_bytes(low.words[c / 2], high.words[c / 2], c % 2 ? 0x7632 : 0x5410);
      }
      return pairs;
    }
  };

  const typename Config::Params& params;
  const u32 channel_tile;

  DEVICE int first_channel() const { return channel_tile * Config::TILE_G; }

  // A line of zeros follows each row of the filter. It stands for every element of the matrix that is off the band.
  DEVICE void load_weights(char* weights) const {
    copy_to_smem<Config, Config::TILE_G, sizeof(Element), R*(S + 1)>(
        weights, static_cast<const Element*>(params.f.data), Vec<Element, 1>{},
        [&](int i) {
          const u32 filter = first_channel() + i;
          return PartialOffset<Config>::at(filter_offset<Config, 1>(params.f, filter, 0), 1, filter < Config::K);
        },
        [&](u32 line) {
          const Tap<Config> tap = Tap<Config>::at(line - line / (S + 1));
          return CopyColumn<Config>{weight_at(params, 0, tap, 0, line % (S + 1) < S), line * LINE_BYTES};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const OutputTile<Config>& tile) const {
#pragma unroll 1
    for (u32 item = threadIdx.x / 32; item < VECTORS * WARP_TILES; item += Config::THREADS / 32) {
      u32 lane = thread() % 32;
      const u32 warp_tile = item / VECTORS, channel = item % VECTORS * CHANNELS;
      const auto pixel = [&](int i) { return pixel_of(tile, n, warp_tile, lane, i); };
      if (first_channel() + channel >= Config::K || !pixel_of(tile, n, warp_tile, 0, 0).valid) continue;
      const char* const taps = weights + channel * sizeof(Element);
      const char* const inputs = patch + top_of(warp_tile, lane) * Patch::ROW_BYTES +
                                 left_of(warp_tile, lane) * Patch::PIXEL_BYTES + channel * sizeof(Element);

      Fragment fragment{};
#pragma unroll 1
      for (int span = 0; span < SPANS - ODD_SPANS; span += 2) add_spans<2>(fragment, inputs, taps, span);
      if constexpr (ODD_SPANS > 0) add_spans<ODD_SPANS>(fragment, inputs, taps, SPANS - ODD_SPANS);
      lane = thread() % 32;
      if (!is_finite(fragment)) fragment = recompute_by_taps(inputs + lane % 4 * 2 * Patch::PIXEL_BYTES, taps);

      const typename Out::Channels runs[] = {Out::channels(params, 0, first_channel() + channel)};
      if constexpr (Config::STAGED) {
#pragma unroll
        for (int i = 0; i < Fragment::ROWS; ++i) {
          f32 acc[CHANNELS];
          typename Out::Value values[CHANNELS];
          fragment.read(i, 0, acc);
          Out::apply(params, pixel(i).clamped, runs[0], acc, values);
          Out::template downcast<CHANNELS>(values).store(staged(warp_tile, lane, i, channel));
        }
      } else {
        store_fragment<Config, Epilogue>(params, fragment, runs, pixel);
      }
    }
    if constexpr (Config::STAGED) store_staged(tile, n);
  }

 private:
  // Without the pin, the compiler would hoist every address out of the loops, and run out of registers.
  static DEVICE u32 thread() {
    int index = threadIdx.x;
    ptx::pin_register(index);
    return index;
  }

  static DEVICE int top_of(u32 warp_tile, u32 lane) {
    return warp_tile % DOWN * WARP_H + lane / 4 % Config::QUADS_H * HEIGHT;
  }
  static DEVICE int left_of(u32 warp_tile, u32 lane) {
    return warp_tile / DOWN * WARP_W + lane / 4 / Config::QUADS_H * 16;
  }
  DEVICE PredicatedPixel<Config> pixel_of(const OutputTile<Config>& tile, int n, u32 warp_tile, u32 lane, u32 i) const {
    const int column = left_of(warp_tile, lane) + lane % 4 * 2 + Fragment::column(i);
    return tile.pixel(params, n, top_of(warp_tile, lane) + i / 4, column);
  }

  // A warp has only half a sector of each pixel. So the warps' results meet in shared memory, after the weights.
  static DEVICE char* staged(u32 warp_tile, u32 lane, u32 i, u32 channel) {
    const u32 pixel = (warp_tile * Fragment::ROWS + i) * 32 + lane;
    return ptx::shared_memory() + R * FILTER_ROW_BYTES + pixel * LINE_BYTES + channel * 2;
  }

  DEVICE void store_staged(const OutputTile<Config>& tile, int n) const {
    using Result = typename Config::Result;
    ptx::sync_block();
#pragma unroll 1
    for (u32 item = thread(); item < WARP_TILES * 64 * VECTORS; item += Config::THREADS) {
      const u32 channel = item % VECTORS * CHANNELS, pixel = item / VECTORS;
      const u32 lane = pixel / 2 % 32, warp_tile = pixel / 64;
      if (first_channel() + channel >= Config::K) continue;
      Result* const origin = static_cast<Result*>(params.y.data) + first_channel() + channel;
#pragma unroll
      for (u32 pair = 0; pair < Fragment::ROWS / 2; ++pair) {
        const u32 i = 2 * pair + pixel % 2;
        const PredicatedPixel<Config> at = pixel_of(tile, n, warp_tile, lane, i);
        if (!at.valid) continue;
        Vec<Result, CHANNELS>::load(staged(warp_tile, lane, i, channel)).store(origin + at.pixel.offset_in(params.y));
      }
    }
  }

  // Accumulates COUNT spans of every row of the filter. The right segment's spans are the left one's, shifted by one.
  template <int COUNT>
  static DEVICE void add_spans(Fragment& fragment, const char* inputs, const char* taps, int first) {
    const int quad = thread() % 32 / 4, column = 8 * first + thread() % 4;
    // Beyond the last window, any input will do.
    const auto input_at = [&](int j) { return inputs + math::min(column + j, S + 14) * Patch::PIXEL_BYTES; };
    const auto tap_at = [&](int j) { return taps + math::min<u32>(column + j - quad, S) * LINE_BYTES; };
    Pairs bands[HEIGHT][COUNT + 1] = {};  // the B fragments of the last HEIGHT rows of the filter

    // An `inner` row of the input meets a row of the filter for every row of accumulators, and needs no checks.
    const auto add_rows = [&](int top, bool inner) {
#pragma unroll
      for (int slot = 0; slot < HEIGHT; ++slot) {
        const int i = top + slot, down = i * Patch::ROW_BYTES, row = i * FILTER_ROW_BYTES;
        if (!inner && i >= R + HEIGHT - 1) break;
        Pairs spans[COUNT + 2] = {};
#pragma unroll
        for (int j = 0; j <= COUNT; ++j) {
          spans[j] = Pairs::read(input_at(8 * j) + down, input_at(8 * j + 4) + down);
          if (j < COUNT && (inner || i < R)) bands[slot][j] = Pairs::read(tap_at(8 * j) + row, tap_at(8 * j + 4) + row);
        }
#pragma unroll
        for (int h = 0; h < HEIGHT; ++h) {
          if (!inner && u32(i - h) >= R) continue;
#pragma unroll
          for (int j = 0; j < COUNT; j += 2) {
            mma(fragment.mmas[h], spans + j, bands[(slot - h + HEIGHT) % HEIGHT] + j, j + 1 == COUNT);
          }
        }
      }
    };
    constexpr int INNER_END = math::max(R / HEIGHT, 1) * HEIGHT;
    ptx::sync_warp();  // this also keeps the compiler from holding on to what another call has read
    add_rows(0, false);
#pragma unroll(Config::UNROLLED ? R : ceil_div(3, HEIGHT))
    for (int top = HEIGHT; top < INNER_END; top += HEIGHT) add_rows(top, true);
#pragma unroll
    for (int top = INNER_END; top < R + HEIGHT - 1; top += HEIGHT) add_rows(top, false);
  }

  // A k-block is two spans. If the first is `alone`, the band of the second is zeros.
  static DEVICE void mma(WarpMma<Config> (&mmas)[CHANNELS], const Pairs* spans, const Pairs* band, bool alone) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const u32 a[] = {spans[0].words[c], spans[1].words[c], spans[1].words[c], spans[2].words[c]};
      if (alone && is_same_v<Element, f16>) mmas[c].mma_half_block(a[0], a[1], band[0].words[c]);
      else mmas[c].mma(a, band[0].words[c], band[1].words[c]);
    }
  }

  static DEVICE bool is_finite(const Fragment& fragment) {
    f32 zeros[4] = {};
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * CHANNELS; ++i) {
      zeros[i % 4] = ptx::fma(fragment.mmas[i / 4 % HEIGHT][i / Fragment::ROWS][i % 4], 0.f, zeros[i % 4]);
    }
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }

  // The zeros off the band carry a NaN or an infinity into outputs whose windows do not contain it. So a lane whose
  // accumulators are not all finite computes them again, tap by tap.
  static DEVICE Fragment recompute_by_taps(const char* inputs, const char* taps) {
    Fragment fragment{};
#pragma unroll 1
    for (u32 tap = 0; tap < R * S; ++tap) {
      const Vector weights = Vector::load(taps + (tap + tap / S) * LINE_BYTES);
      const char* const window = inputs + tap / S * Patch::ROW_BYTES + tap % S * Patch::PIXEL_BYTES;
#pragma unroll
      for (int i = 0; i < Fragment::ROWS; ++i) {
        const Vector values =
            Vector::load(window + i / 4 * Patch::ROW_BYTES + Fragment::column(i) * Patch::PIXEL_BYTES);
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
          f32& acc = fragment.mmas[i / 4][c].acc[i % 4];
          acc = ptx::fma(values.template get<f32>(c), weights.template get<f32>(c), acc);
        }
      }
    }
    return fragment;
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  direct_fprop<Config, BandedFprop<Config, Epilogue>>(params);
}
