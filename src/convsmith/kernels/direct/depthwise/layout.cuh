// A row of a thread's pixels in a table, widened: COUNT neighbouring channels of each.
#include "core/vector.cuh"

template <class Config, class Table, int PIXELS, int COUNT>
struct GroupRow {
  typename Config::Sum pixels[PIXELS][COUNT];

  static DEVICE GroupRow read(const char* corner, int row) {
    GroupRow result;
#pragma unroll
    for (int j = 0; j < PIXELS; ++j) {
      read_run<typename Config::Element>(corner + row * Table::ROW_BYTES + j * Table::PIXEL_BYTES, result.pixels[j]);
    }
    return result;
  }
};

// The inputs that THREAD_W windows cover, in THREAD_G groups.
template <class Config>
using WindowRow = GroupRow<Config, typename Config::Patch, (Config::THREAD_W - 1) * Config::STEP_W + Config::S,
                           Config::THREAD_G * Config::C>;
