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
  constexpr int BATCH = math::max(Fragment::BATCH, WIDTH);
  static_assert(Fragment::ROWS % BATCH == 0 && BATCH % WIDTH == 0, "a batch must hold whole vectors and divide ROWS");
#pragma unroll
  for (int batch = 0; batch < Fragment::ROWS; batch += BATCH) {
    typename Out::Value values[BATCH / WIDTH][Fragment::RUNS][WIDTH][Fragment::RUN];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        typename Config::Accumulator acc[Fragment::RUN];
        fragment.read(batch + i, j, acc);
        Out::apply(params, pixel_of(batch + i).clamped, runs[j], acc, values[i / WIDTH][j][i % WIDTH]);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i += WIDTH) {
      const PredicatedPixel<Config> first = pixel_of(batch + i);
      if (!first.valid) continue;
      const auto offset = first.pixel.offset_in(params.y);
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        if (WIDTH > 1 && (!RAGGED || pixel_of(batch + i + WIDTH - 1).valid)) {
          Out::store_transposed(params, offset, runs[j], values[i / WIDTH][j]);
        } else {
#pragma unroll
          for (int k = 0; k < math::max(WIDTH - 1, 1); ++k) {
            if (k == 0 || pixel_of(batch + i + k).valid) {
              Out::store(params, offset + k, runs[j], values[i / WIDTH][j][k]);
            }
          }
        }
      }
    }
  }
}
