// A store that takes the maximum of each 2x2 window of results, and writes only that.
//
// In a patch, a thread holds two adjacent pixels of every row, so each window lies in the registers of one thread. A
// quarter of the results is little enough to store from there, whatever their type and layout.
//
// Config:
//   POOLS_FIRST: whether the epilogue never decreases. It then runs after the pool, on a quarter of the values.
// Params:
//   y: the pool's result. An odd last row or column of the convolution's has no window.
#include "epilogue/epilogue.cuh"
#include "gemm/sm90/consumer.cuh"

template <class Config, class Epilogue, class Tile>
struct PooledStore {
  using Coords = ConsumerCoords<Config>;
  using Out = Output<Config, Epilogue, 1>;
  const typename Config::Params& params;
  const Coords coords;
  typename Out::Channels channels[Coords::ATOMS][2];

  DEVICE void prepare(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2 * Coords::ATOMS; ++i) {
      channels[i / 2][i % 2] = Out::channels(params, tile.group, tile.first_filter + coords.filter(i / 2, i % 2));
    }
  }

  DEVICE void store(const Tile& tile, const typename Coords::Accumulators& acc) const {
    const auto corner = tile.pixels.pixel(params, coords.part_m() * Config::WARPGROUP_M + coords.lane % 4 * 2);
    if (corner.q + 1 >= int(params.q.value)) return;
#pragma unroll
    for (int row = 0; row < Config::WARPGROUP_M / 16; ++row) {
      if (corner.p + 2 * row + 1 >= int(params.p.value)) break;
      const auto offset = Pixel<Config>{corner.n, corner.p / 2 + row, corner.q / 2}.offset_in(params.y);
#pragma unroll
      for (int i = 0; i < 2 * Coords::ATOMS; ++i) {
        const auto& channel = channels[i / 2][i % 2];
        Out::store(params, offset, channel, {pooled(acc[i / 2] + 8 * row + 2 * (i % 2), channel)});
      }
    }
  }

  static DEVICE void consumer_tail() {}
  static DEVICE void producer_tail() {}

 private:
  // The window's second row is four accumulators on.
  DEVICE auto pooled(const typename Config::Accumulator* window, const typename Out::Channels& channel) const {
    const auto greatest = [&](auto of) {
      return ptx::maximum(ptx::maximum(of(window[0]), of(window[1])), ptx::maximum(of(window[4]), of(window[5])));
    };
    const auto finished = [&](auto sum) { return Epilogue::apply(sum, channel.operands[0], params.scalars); };
    if constexpr (Config::POOLS_FIRST) return finished(greatest([](auto sum) { return sum; }));
    else return greatest(finished);
  }
};
