// Runs the epilogue on a thread's accumulators and stores them straight from its registers.
//
// A Fragment is those accumulators, as ROWS pixels of RUNS runs of RUN adjacent channels:
//     static constexpr int ROWS, RUNS, RUN;
//     static constexpr int ADJACENT;        its rows come in aligned sets of so many adjacent pixels
//     static constexpr int BATCH;           so many rows may have their operands' loads in flight together
//     void read(int row, int run, Accumulator (&values)[RUN]) const;
#include "epilogue/epilogue.cuh"

// mma.sync gives a lane the columns 2t and 2t + 1 of every 8. This is the filter to load into each column, so that a
// lane's columns hold runs of RUN adjacent filters, and it can store vectors with no trip through shared memory.
template <int RUN>
DEVICE int filter_in_column(int column) {
  constexpr int LANE_BITS = 6, TILE_BITS = 4 * RUN - 8;  // these two bit fields change places
  return (column & ~(LANE_BITS | TILE_BITS)) | (column & LANE_BITS) * (RUN / 2) | (column & TILE_BITS) >> 2;
}

// The pixel of a row of a tile, which may overhang the result.
template <class Config>
struct PredicatedPixel {
  Pixel<Config> pixel;
  Pixel<Config> clamped;  // always inside the result, so that loads need no branch
  bool valid;
};

// `pixel_of(row)` returns a PredicatedPixel. If RAGGED, the result's edge may cut through a set of ADJACENT pixels.
template <class Config, class Epilogue, bool RAGGED = false, class Fragment, class Channels, class PixelOf>
DEVICE void store_fragment(const typename Config::Params& params, const Fragment& fragment,
                           const Channels (&runs)[Fragment::RUNS], PixelOf pixel_of) {
  using Out = Output<Config, Epilogue, Fragment::RUN>;
  constexpr int WIDTH = math::gcd(Fragment::ADJACENT, Config::Y_PIXEL_VECTOR);
  // If one vector spans more rows than a batch may, then a batch takes fewer runs, to need no more registers.
  constexpr int ROWS = math::max(Fragment::BATCH, WIDTH);
  constexpr int RUNS = math::gcd(Fragment::RUNS, ceil_div(Fragment::RUNS * Fragment::BATCH, ROWS));
  constexpr int BATCHES_ACROSS = Fragment::RUNS / RUNS;
  static_assert(Fragment::ROWS % ROWS == 0 && ROWS % WIDTH == 0, "a batch must hold whole vectors and divide the rows");
#pragma unroll
  for (int batch = 0; batch < Fragment::ROWS / ROWS * BATCHES_ACROSS; ++batch) {
    const int top = batch / BATCHES_ACROSS * ROWS, left = batch % BATCHES_ACROSS * RUNS;
    typename Out::Value values[ROWS / WIDTH][RUNS][WIDTH][Fragment::RUN];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < RUNS; ++j) {
        typename Config::Accumulator acc[Fragment::RUN];
        fragment.read(top + i, left + j, acc);
        Out::apply(params, pixel_of(top + i).clamped, runs[left + j], acc, values[i / WIDTH][j][i % WIDTH]);
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; i += WIDTH) {
      const PredicatedPixel<Config> first = pixel_of(top + i);
      if (!first.valid) continue;
      const auto offset = first.pixel.offset_in(params.y);
#pragma unroll
      for (int j = 0; j < RUNS; ++j) {
        if (WIDTH > 1 && (!RAGGED || pixel_of(top + i + WIDTH - 1).valid)) {
          Out::store_transposed(params, offset, runs[left + j], values[i / WIDTH][j]);
        } else {
#pragma unroll
          for (int k = 0; k < math::max(WIDTH - 1, 1); ++k) {
            if (k == 0 || pixel_of(top + i + k).valid) {
              Out::store(params, offset + k, runs[left + j], values[i / WIDTH][j][k]);
            }
          }
        }
      }
    }
  }
}
