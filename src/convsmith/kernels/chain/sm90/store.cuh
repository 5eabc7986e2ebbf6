// Takes a warp's fragment of the result through the epilogue, and stores it straight from the registers.
//
// Params:
//   pixels: those of the whole problem, which lie evenly.
#include "core/fragment.cuh"
#include "core/shuffle.cuh"
#include "epilogue/epilogue.cuh"

// A lane holds 2 of every 8 columns. Adjacent lanes first trade, so that each has a run of 4 among every 16, and a quad
// accesses whole sectors.
template <class Config, class Epilogue>
DEVICE void store_result(const typename Config::Params& params, int first_pixel,
                         const f32 (&fragment)[Config::TILE_N / 2]) {
  using Out = Output<Config, Epilogue, 4>;
  constexpr int RUNS = Config::TILE_N / 16;
  const bool is_odd = threadIdx.x % 2;
  const auto channels = [&](int run) {
    return Out::channels(params, 0, 16 * run + 8 * is_odd + threadIdx.x % 4 / 2 * 4);
  };
  const auto pixel = [&](int half) {
    return Pixel<Config>{0, 0, math::min(first_pixel + lane_row(half), params.pixels - 1)};
  };

  typename Out::Value values[RUNS][2][4];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const auto own = channels(run);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      f32 acc[4];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const f32 left = fragment[8 * run + 2 * half + j], right = fragment[8 * run + 2 * half + j + 4];
        const f32 received = shuffle_xor(is_odd ? left : right, 1);
        acc[j] = is_odd ? received : left;
        acc[j + 2] = is_odd ? right : received;
      }
      Out::apply(params, pixel(half), own, acc, values[run][half]);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_pixel + lane_row(half) >= params.pixels) break;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      Out::store(params, pixel(half).offset_in(params.y), channels(run), values[run][half]);
    }
  }
}
