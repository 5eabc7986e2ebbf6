// The first launch of the winograd family, which transforms the filters and the input.
//
// Params:
//   filter_points: the transformed filters. They are contiguous along the filters of all the points.
//   filter_blocks: the blocks that write those. They come first in the grid.
#include "winograd/tile.cuh"

template <class Config>
DEVICE void transform_filter(const typename Config::Params& params, u32 index) {
  const u32 filter = index % Config::K, channel = index / Config::K;
  if (channel >= Config::C) return;
  f32 weights[9], points[16];
#pragma unroll
  for (int i = 0; i < 9; ++i) weights[i] = weight_at<Config>(params, filter, channel, i / 3, i % 3);
  transform_square<3, 4>(weights, points, [](auto g, f32* u) {
    u[0] = g(0), u[1] = (g(0) + g(2) + g(1)) / 2, u[2] = (g(0) + g(2) - g(1)) / 2, u[3] = g(2);
  });
  f32* const own = static_cast<f32*>(params.filter_points.data) + channel * 16 * Config::K + filter;
#pragma unroll
  for (int i = 0; i < 16; ++i) own[i * Config::K] = points[i];
}

template <class Config>
DEVICE void transform_input(const typename Config::Params& params) {
  const auto tile = WinogradTile<Config, Config::C>::of_thread(params);
  if (!tile.exists(params)) return;
  f32 inputs[16], points[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) inputs[i] = tile.input(params, tile.channel, i / 4, i % 4);
  transform_square<4, 4>(inputs, points, [](auto d, f32* v) {
    v[0] = d(0) - d(2), v[1] = d(1) + d(2), v[2] = d(2) - d(1), v[3] = d(1) - d(3);
  });
#pragma unroll
  for (int i = 0; i < 16; ++i) *tile.point(params, i) = points[i];
}

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  Pdl<Config>::sync();
  if (int(blockIdx.x) < params.filter_blocks)
    transform_filter<Config>(params, blockIdx.x * Config::THREADS + threadIdx.x);
  else transform_input<Config>(params);
}
