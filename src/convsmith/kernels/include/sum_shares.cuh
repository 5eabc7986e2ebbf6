// The second launch of a split-K plan: adds the shares' partial sums in a fixed order, then applies the epilogue.
// A thread serves one run of TILE_N filters at one pixel.
#include "output.cuh"

template <class Config, class Epilogue>
DEVICE void sum_shares(const typename Config::Params& params) {
  using Sum = typename Config::Sum;
  using Count = typename Config::Count;
  constexpr int RUN = Config::TILE_N, RUNS = Config::K / RUN;
  using Out = Output<Config, Epilogue, RUN>;
  if constexpr (Config::DEPENDENT) {
    ptx::launch_dependents();
    ptx::wait_for_earlier_grids();
  }

  const u64 index = u64(blockIdx.x) * Config::THREADS + threadIdx.x;
  const Count m = index / (RUNS * Config::GROUPS);
  if (m >= params.pixels) return;
  const auto run = Out::filters(params, index / RUNS % Config::GROUPS, index % RUNS * RUN);

  const i64 share_stride = i64(params.pixels) * (Config::K * Config::GROUPS);
  const Sum* partial = static_cast<const Sum*>(params.partial.data) + index * RUN;
  Sum sums[RUN] = {};
#pragma unroll 4
  for (int share = 0; share < params.shares; ++share, partial += share_stride) {
    const auto pack = Pack<Sum, RUN>::load(partial);
#pragma unroll
    for (int i = 0; i < RUN; ++i) sums[i] += pack.words[i];
  }

  const auto pixel = Pixel<Config>::of_result(params, m);
  Out::finish(params, pixel, run, sums);
  Out::write(params, pixel.offset_in(params.y), run, sums);
}
