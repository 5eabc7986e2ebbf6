// Converts many weights to another type, and lays each out channels-last, in one launch.
//
// A block takes ITEMS * THREADS consecutive elements of one result, which is filters x taps x channels. The source is
// filters x channels x taps. A weight that is channels-last already counts as having one tap.
//
// Config:
//   Source, Result: the types of the elements.
//   WEIGHTS: how many the launch takes.
//   ITEMS: the elements of one thread. All are loaded before any is stored.
// Params:
//   sources, results, sizes: for each weight, its two arrays and the number of their elements.
//   taps, channels: those of each weight.
//   first_blocks: the first block of each weight.
#include "core/pdl.cuh"
#include "core/vector.cuh"

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Source = typename Config::Source;
  using Result = typename Config::Result;
  int weight = 0;
#pragma unroll
  for (int i = 1; i < Config::WEIGHTS; ++i) weight += int(blockIdx.x) >= params.first_blocks[i];
  const int first = (blockIdx.x - params.first_blocks[weight]) * Config::ITEMS * Config::THREADS + threadIdx.x;
  const int size = params.sizes[weight];
  const Divisor taps = params.taps[weight], channels = params.channels[weight];
  const auto* const source = static_cast<const Source*>(params.sources[weight]);
  auto* const result = static_cast<Result*>(params.results[weight]);
  Pdl<Config>::sync();

  f32 values[Config::ITEMS];
#pragma unroll
  for (int i = 0; i < Config::ITEMS; ++i) {
    int filter = math::min<int>(first + i * Config::THREADS, size - 1);
    const int channel = channels.divmod(filter), tap = taps.divmod(filter);
    const int offset = (filter * int(channels.value) + channel) * int(taps.value) + tap;
    values[i] = Vec<Source, 1>::load(source + offset).template get<f32>(0);
  }
#pragma unroll
  for (int i = 0; i < Config::ITEMS; ++i) {
    if (const int index = first + i * Config::THREADS; index < size)
      Vec<Result, 1>::cast(values + i).store(result + index);
  }
}
