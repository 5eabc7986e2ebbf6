// Winograd's F(2x2, 3x3): a tile of 2x2 outputs takes 16 products for each channel, where the direct method takes 36.
//
// One launch transforms each tile's 4x4 inputs, and each 3x3 filter, into 16 points. At each point, the sum over the
// channels is a matrix product, which a GEMM kernel runs as one of 16 groups. A last launch transforms the sums back.
//
// Config:
//   RUN: the consecutive threads that take consecutive tiles. It is 1 unless the array is contiguous along its tiles,
//     as an image in NCHW is along its pixels.
// Params:
//   points: that array. Its channels are those of each point in turn, and its width counts the tiles.
//   tiles: their number, rounded up to whole vectors.
//   tiles_down, tiles_across: those along the height and the width of one image.
#include "core/pdl.cuh"
#include "epilogue/epilogue.cuh"

// One thread's work: a tile, in one of so many channels.
template <class Config, u32 CHANNELS>
struct WinogradTile {
  using Params = typename Config::Params;
  using Offset = typename Config::Offset;
  int index, channel;
  Pixel<Config> corner;  // its first output

  // The GEMM takes the tiles from first to last. Both transforms go the other way, so each launch begins with what the
  // one before has left in L2.
  static DEVICE WinogradTile of_thread(const Params& params) {
    const u32 thread = (gridDim.x - 1 - blockIdx.x) * Config::THREADS + threadIdx.x;
    const int index = thread / (Config::RUN * CHANNELS) * Config::RUN + thread % Config::RUN;
    int image = index;
    const int across = params.tiles_across.divmod(image), down = params.tiles_down.divmod(image);
    return {index, int(thread / Config::RUN % CHANNELS), {image, 2 * down, 2 * across}};
  }

  DEVICE bool exists(const Params& params) const { return index < params.tiles; }

  DEVICE f32* point(const Params& params, int i) const {
    const int offset = (i * CHANNELS + channel) * int(params.points.c) + index * int(params.points.w);
    return static_cast<f32*>(params.points.data) + offset;
  }

  // The input of channel c at this row and column of the tile's windows. It is zero in the padding.
  DEVICE f32 input(const Params& params, int c, int row, int column) const {
    const Pixel<Config> at{corner.n, corner.p + row - params.pad_top, corner.q + column - params.pad_left};
    if (at.n >= params.n || !within(at.p, params.h) || !within(at.q, params.w)) return 0;
    return static_cast<const f32*>(params.x.data)[at.offset_in(params.x) + Offset(c) * Offset(params.x.c)];
  }
};

template <class Config>
DEVICE f32 weight_at(const typename Config::Params& params, int filter, int channel, int r, int s) {
  const Tap<Config> tap = Tap<Config>{r, s}.weight();
  const View& f = params.f;
  return static_cast<const f32*>(f.data)[filter * f.n + channel * f.c + tap.r * f.h + tap.s * f.w];
}

// Applies `along(line, result)` down each column of a square, and then along each row of what that gives.
template <int FROM, int TO, class Along>
DEVICE void transform_square(const f32 (&square)[FROM * FROM], f32 (&result)[TO * TO], Along along) {
  f32 columns[FROM][TO];
#pragma unroll
  for (int j = 0; j < FROM; ++j) along([&](int i) { return square[i * FROM + j]; }, columns[j]);
#pragma unroll
  for (int i = 0; i < TO; ++i) along([&](int j) { return columns[j][i]; }, result + i * TO);
}
