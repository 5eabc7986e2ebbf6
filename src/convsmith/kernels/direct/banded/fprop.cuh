// The banded family: depthwise layers with wide filters, on tensor cores.
//
// One row of a filter, shifted by a column at a time, is a banded matrix: a product with it slides that row along the
// input. Each channel has its own, so an instruction serves one channel, at 16 stretches of 8 outputs. A warp takes 8
// channels, which are one vector of the patch and of the result, and so nothing is transposed in memory.
//
// A quad of lanes owns two stretches side by side, in each of THREAD_H rows, which share the rows of input that they
// read. The 8 quads lie QUADS_H down, and the rest across.
#include "direct/mainloop.cuh"
#include "core/warp_mma.cuh"

template <class Config, class Epilogue>
struct BandedProduct {
  using Element = typename Config::Element;
  using Patch = typename Config::Patch;
  static constexpr int CHANNELS = 8, HEIGHT = Config::THREAD_H, R = Config::R, S = Config::S;
  static constexpr u32 PIECE_H = Config::QUADS_H * HEIGHT, PIECE_W = 8 / Config::QUADS_H * 16;
  static constexpr u32 VECTORS = Config::TILE_G / CHANNELS, DOWN = Config::TILE_H / PIECE_H;
  static constexpr u32 PIECES = DOWN * (Config::TILE_W / PIECE_W);
  static constexpr int SPANS = ceil_div(S + 7, 8);  // of 8 inputs, under the windows of a stretch
  static constexpr int ODD_SPANS = SPANS % 2 * 3;   // the others go two at a time
  static constexpr int FILTER_ROW_BYTES = (S + 1) * Config::TERM_BYTES;
  using Vector = Pack<Element, CHANNELS>;
  using Out = Output<Config, Epilogue, CHANNELS>;

  struct Fragment {
    static constexpr int ROWS = 4 * HEIGHT, RUNS = 1, RUN = CHANNELS, ADJACENT = 2, BATCH = 2;
    Product<Config> products[HEIGHT][CHANNELS];

    static DEVICE int column(u32 i) { return i % 4 / 2 * 8 + i % 2; }  // from the lane's first
    DEVICE void read(int i, int, f32 (&values)[RUN]) const {
#pragma unroll
      for (int c = 0; c < RUN; ++c) values[c] = products[i / 4][c][i % 4];
    }
  };

  // A lane's two terms of a span, for each channel. They are those of columns t and t + 4, so a quad reads neighbours.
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
  const u32 slab;

  DEVICE int first_channel() const { return slab * Config::TILE_G; }

  // A line holds one tap of all the slab's channels. A line of zeros follows each row, for all that is off the band.
  DEVICE void load_weights(char* weights) const {
    copy_table<Config, Config::TILE_G, sizeof(Element), R*(S + 1)>(
        weights, static_cast<const Element*>(params.f.data), Pack<Element, 1>{},
        [&](int i) {
          const u32 filter = first_channel() + i;
          return Line<Config>::at(filter_offset<Config, 1>(params.f, filter, 0), 1, filter < Config::K);
        },
        [&](u32 line) {
          const Tap<Config> tap = Tap<Config>::at(line - line / (S + 1));
          return Column<Config>{weight_at(params, 0, tap, 0, line % (S + 1) < S), line * Config::TERM_BYTES};
        });
  }

  DEVICE void compute(const char* weights, const char* patch, int n, const Rectangle<Config>& rectangle) const {
#pragma unroll 1
    for (u32 turn = threadIdx.x / 32; turn < VECTORS * PIECES; turn += Config::THREADS / 32) {
      u32 lane = thread() % 32;
      const u32 piece = turn / VECTORS, channel = turn % VECTORS * CHANNELS;
      const auto site = [&](int i) { return site_of(rectangle, n, piece, lane, i); };
      if (first_channel() + channel >= Config::K || !site_of(rectangle, n, piece, 0, 0).exists) continue;
      const char* const taps = weights + channel * sizeof(Element);
      const char* const inputs = patch + top_of(piece, lane) * Patch::ROW_BYTES +
                                 left_of(piece, lane) * Patch::PIXEL_BYTES + channel * sizeof(Element);

      Fragment fragment{};
#pragma unroll 1
      for (int span = 0; span < SPANS - ODD_SPANS; span += 2) add_spans<2>(fragment, inputs, taps, span);
      if constexpr (ODD_SPANS > 0) add_spans<ODD_SPANS>(fragment, inputs, taps, SPANS - ODD_SPANS);
      lane = thread() % 32;
      if (!is_finite(fragment)) fragment = by_windows(inputs + lane % 4 * 2 * Patch::PIXEL_BYTES, taps);

      const typename Out::Filters runs[] = {Out::filters(params, 0, first_channel() + channel)};
      if constexpr (Config::STAGED) {
#pragma unroll
        for (int i = 0; i < Fragment::ROWS; ++i) {
          f32 sums[CHANNELS];
          typename Out::Value values[CHANNELS];
          fragment.read(i, 0, sums);
          Out::finish(params, site(i).readable, runs[0], sums, values);
          Out::template narrowed<CHANNELS>(values).store(staged(piece, lane, i, channel));
        }
      } else {
        store_fragment<Config, Epilogue>(params, fragment, runs, site);
      }
    }
    if constexpr (Config::STAGED) write_staged(rectangle, n);
  }

 private:
  // Left to itself, the compiler would work out every address ahead of the loops, and run out of registers.
  static DEVICE u32 thread() {
    int index = threadIdx.x;
    ptx::pin_register(index);
    return index;
  }

  static DEVICE int top_of(u32 piece, u32 lane) { return piece % DOWN * PIECE_H + lane / 4 % Config::QUADS_H * HEIGHT; }
  static DEVICE int left_of(u32 piece, u32 lane) { return piece / DOWN * PIECE_W + lane / 4 / Config::QUADS_H * 16; }
  DEVICE Site<Config> site_of(const Rectangle<Config>& rectangle, int n, u32 piece, u32 lane, u32 i) const {
    const int column = left_of(piece, lane) + lane % 4 * 2 + Fragment::column(i);
    return rectangle.site(params, n, top_of(piece, lane) + i / 4, column);
  }

  // A warp has only half a sector of each pixel. So results meet in shared memory, and leave with their neighbours.
  static DEVICE char* staged(u32 piece, u32 lane, u32 i, u32 channel) {
    const u32 pixel = (piece * Fragment::ROWS + i) * 32 + lane;
    return ptx::shared_memory() + R * FILTER_ROW_BYTES + pixel * Config::TERM_BYTES + channel * 2;
  }

  DEVICE void write_staged(const Rectangle<Config>& rectangle, int n) const {
    using Result = typename Config::Result;
    ptx::sync_block();
#pragma unroll 1
    for (u32 item = thread(); item < PIECES * 64 * VECTORS; item += Config::THREADS) {
      const u32 channel = item % VECTORS * CHANNELS, pixel = item / VECTORS, lane = pixel / 2 % 32, piece = pixel / 64;
      if (first_channel() + channel >= Config::K) continue;
      Result* const origin = static_cast<Result*>(params.y.data) + first_channel() + channel;
#pragma unroll
      for (u32 pair = 0; pair < Fragment::ROWS / 2; ++pair) {
        const u32 i = 2 * pair + pixel % 2;
        const Site<Config> site = site_of(rectangle, n, piece, lane, i);
        if (!site.exists) continue;
        Pack<Result, CHANNELS>::load(staged(piece, lane, i, channel)).store(origin + site.pixel.offset_in(params.y));
      }
    }
  }

  // Adds COUNT spans of every row of the filter. The right stretch's spans are the left one's, one further on.
  template <int COUNT>
  static DEVICE void add_spans(Fragment& fragment, const char* inputs, const char* taps, int first) {
    const int quad = thread() % 32 / 4, column = 8 * first + thread() % 4;
    // Beyond the last window, any input will do.
    const auto input_at = [&](int j) { return inputs + lesser(column + j, S + 14) * Patch::PIXEL_BYTES; };
    const auto tap_at = [&](int j) { return taps + lesser<u32>(column + j - quad, S) * Config::TERM_BYTES; };
    Pairs bands[HEIGHT][COUNT + 1] = {};  // of the filter's last HEIGHT rows

    // Each of the `inner` rows of input meets a row of the filter for every row of sums.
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
            multiply(fragment.products[h], spans + j, bands[(slot - h + HEIGHT) % HEIGHT] + j, j + 1 == COUNT);
          }
        }
      }
    };
    constexpr int INNER_END = greater(R / HEIGHT, 1) * HEIGHT;
    ptx::sync_warp();  // which also keeps the compiler from holding on to what another call read
    add_rows(0, false);
#pragma unroll(Config::UNROLLED ? R : ceil_div(3, HEIGHT))
    for (int top = HEIGHT; top < INNER_END; top += HEIGHT) add_rows(top, true);
#pragma unroll
    for (int top = INNER_END; top < R + HEIGHT - 1; top += HEIGHT) add_rows(top, false);
  }

  // By two spans, of which the second is zeros if the first is `alone`.
  static DEVICE void multiply(Product<Config> (&products)[CHANNELS], const Pairs* spans, const Pairs* band,
                              bool alone) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const u32 a[] = {spans[0].words[c], spans[1].words[c], spans[1].words[c], spans[2].words[c]};
      if (alone && same_type<Element, f16>) products[c].add_half(a[0], a[1], band[0].words[c]);
      else products[c].add(a, band[0].words[c], band[1].words[c]);
    }
  }

  static DEVICE bool is_finite(const Fragment& fragment) {
    f32 zeros[4] = {};
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * CHANNELS; ++i) {
      zeros[i % 4] = ptx::fma(fragment.products[i / 4 % HEIGHT][i / Fragment::ROWS][i % 4], 0.f, zeros[i % 4]);
    }
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }

  // The zeros off the band carry a NaN or an infinity beyond its windows. A lane that met one sums again, tap by tap.
  static DEVICE Fragment by_windows(const char* inputs, const char* taps) {
    Fragment fragment{};
#pragma unroll 1
    for (u32 tap = 0; tap < R * S; ++tap) {
      const Vector weights = Vector::load(taps + (tap + tap / S) * Config::TERM_BYTES);
      const char* const window = inputs + tap / S * Patch::ROW_BYTES + tap % S * Patch::PIXEL_BYTES;
#pragma unroll
      for (int i = 0; i < Fragment::ROWS; ++i) {
        const Vector values =
            Vector::load(window + i / 4 * Patch::ROW_BYTES + Fragment::column(i) * Patch::PIXEL_BYTES);
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
          f32& sum = fragment.products[i / 4][c].sums[i % 4];
          sum = ptx::fma(values.template get<f32>(c), weights.template get<f32>(c), sum);
        }
      }
    }
    return fragment;
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  convolve_patches<Config, BandedProduct<Config, Epilogue>>(params);
}
