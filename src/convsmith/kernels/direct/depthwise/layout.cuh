// How a thread of the depthwise family reads a row of a tile in shared memory.
//
// Config:
//   THREAD_G: the groups that one thread owns.
#include "core/vector.cuh"

// COUNT adjacent channels of each of PIXELS adjacent pixels, converted to the accumulator's type.
template <class Config, class SmemTile, int PIXELS, int COUNT>
struct ThreadRow {
  typename Config::Accumulator pixels[PIXELS][COUNT];

  static DEVICE ThreadRow read(const char* corner, int row) {
    ThreadRow result;
#pragma unroll
    for (int j = 0; j < PIXELS; ++j) {
      read_run<typename Config::Element>(corner + row * SmemTile::ROW_BYTES + j * SmemTile::PIXEL_BYTES,
                                         result.pixels[j]);
    }
    return result;
  }
};

// The inputs in one row that a thread's THREAD_W windows cover.
template <class Config>
using InputRow = ThreadRow<Config, typename Config::Patch, (Config::THREAD_W - 1) * Config::STEP_W + Config::S,
                           Config::THREAD_G * Config::C>;
