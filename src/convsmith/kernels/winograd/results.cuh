// The last launch of the winograd family, which transforms the sums back and applies the epilogue.
#include "winograd/tile.cuh"

// The transforms subtract inputs from each other, so they would turn an infinity into NaN, and may overflow early.
template <class Config, class Tile>
DEVICE f32 computed_directly(const typename Config::Params& params, const Tile& tile, int row, int column) {
  f32 sum = 0;
#pragma unroll 1
  for (int i = 0; i < 9 * Config::C; ++i) {
    const int c = i / 9, r = i / 3 % 3, s = i % 3;
    sum = ptx::fma(tile.input(params, c, row + r, column + s), weight_at<Config>(params, tile.channel, c, r, s), sum);
  }
  return sum;
}

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Out = Output<Config, Epilogue, 1>;
  const auto tile = WinogradTile<Config, Config::K>::of_thread(params);
  Pdl<Config>::sync();
  if (!tile.exists(params) || tile.corner.n >= params.n) return;
  f32 points[16], sums[4];
#pragma unroll
  for (int i = 0; i < 16; ++i) points[i] = *tile.point(params, i);
  transform_square<4, 2>(points, sums, [](auto m, f32* y) { y[0] = m(0) + m(1) + m(2), y[1] = m(1) - m(2) - m(3); });

  const auto pixel = [&](int i) { return Pixel<Config>{tile.corner.n, tile.corner.p + i / 2, tile.corner.q + i % 2}; };
  const auto exists = [&](int i) { return pixel(i).p < int(params.p.value) && pixel(i).q < int(params.q.value); };
  const auto channel = Out::channels(params, 0, tile.channel);
  constexpr int WIDTH = math::gcd(2, Config::Y_PIXEL_VECTOR);  // a planar result takes each row of a tile in one store
  typename Out::Value values[4 / WIDTH][WIDTH][1];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!exists(i)) continue;
    const bool is_finite = sums[i] * 0 == 0;
    const f32 accumulator[] = {is_finite ? sums[i] : computed_directly<Config>(params, tile, i / 2, i % 2)};
    Out::apply(params, pixel(i), channel, accumulator, values[i / WIDTH][i % WIDTH]);
  }
#pragma unroll
  for (int i = 0; i < 4; i += WIDTH) {
    if (exists(i)) Out::store_transposed(params, pixel(i).offset_in(params.y), channel, values[i / WIDTH]);
  }
}
