// Sends a thread's sums through the output map, straight from its registers.
#include "epilogue/epilogue.cuh"

// mma.sync gives a lane columns 2t and 2t + 1 of each 8. This is the filter to put in each column, so that a lane's
// columns are runs of RUN neighbouring filters: as long as a vector of the result, and no longer.
template <int RUN>
DEVICE int filter_in_column(int column) {
  constexpr int LANE_BITS = 6, TILE_BITS = 4 * RUN - 8;  // the two fields change places
  return (column & ~(LANE_BITS | TILE_BITS)) | (column & LANE_BITS) * (RUN / 2) | (column & TILE_BITS) >> 2;
}

template <class Config>
struct Site {
  Pixel<Config> pixel, readable;  // the second is inside the result even if the site does not exist
  bool exists;
};

// A Fragment has ROWS pixels of RUNS runs of RUN filters, which `read` gives. Its rows come in aligned sets of ADJACENT
// neighbouring pixels, and BATCH rows may have their operands in flight together. If the result is RAGGED, its edge may
// cut through a vector of pixels.
template <class Config, class Epilogue, bool RAGGED = false, class Fragment, class Filters, class SiteOf>
DEVICE void store_fragment(const typename Config::Params& params, const Fragment& fragment,
                           const Filters (&runs)[Fragment::RUNS], SiteOf site_of) {
  using Out = Output<Config, Epilogue, Fragment::RUN>;
  constexpr int WIDTH = common_divisor(Fragment::ADJACENT, Config::Y_PIXEL_VECTOR);
  constexpr int BATCH = greater(Fragment::BATCH, WIDTH);
  static_assert(Fragment::ROWS % BATCH == 0 && BATCH % WIDTH == 0, "batches must be whole, and hold whole vectors");
#pragma unroll
  for (int batch = 0; batch < Fragment::ROWS; batch += BATCH) {
    typename Out::Value values[BATCH / WIDTH][Fragment::RUNS][WIDTH][Fragment::RUN];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        typename Config::Sum sums[Fragment::RUN];
        fragment.read(batch + i, j, sums);
        Out::finish(params, site_of(batch + i).readable, runs[j], sums, values[i / WIDTH][j][i % WIDTH]);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i += WIDTH) {
      const Site<Config> site = site_of(batch + i);
      if (!site.exists) continue;
      const auto offset = site.pixel.offset_in(params.y);
#pragma unroll
      for (int j = 0; j < Fragment::RUNS; ++j) {
        if (WIDTH > 1 && (!RAGGED || site_of(batch + i + WIDTH - 1).exists)) {
          Out::write_across(params, offset, runs[j], values[i / WIDTH][j]);
        } else {
#pragma unroll
          for (int k = 0; k < greater(WIDTH - 1, 1); ++k) {
            if (k == 0 || site_of(batch + i + k).exists)
              Out::write(params, offset + k, runs[j], values[i / WIDTH][j][k]);
          }
        }
      }
    }
  }
}
