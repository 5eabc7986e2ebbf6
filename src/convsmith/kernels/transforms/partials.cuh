// The launches that finish what an earlier one left in the workspace: they add sums in a fixed order, and apply the
// epilogue. The partial sums are `x`. A thread serves one run of TILE_N filters at one pixel of the result.
#include "epilogue/epilogue.cuh"

template <class Config, class Epilogue>
struct Finisher {
  using Sum = typename Config::Sum;
  static constexpr int RUN = Config::TILE_N;
  using Out = Output<Config, Epilogue, RUN>;
  const typename Config::Params& params;
  Pixel<Config> pixel;
  int first;
  bool exists;
  Sum sums[RUN] = {};

  // Neighbouring indices follow the partial sums' contiguous axis.
  static DEVICE Finisher at(const typename Config::Params& params, u64 wide_index) {
    using Index = Choose<sizeof(typename Config::Offset) == 4, u32, u64>;
    constexpr Index RUNS = Config::K / RUN;
    const bool exists = wide_index < u64(params.pixels) * RUNS;
    const Index index = exists ? wide_index : 0;
    const Index m = Config::X_BY_PIXEL ? index % params.pixels : index / RUNS;
    const int run = Config::X_BY_PIXEL ? index / params.pixels : index % RUNS;
    if constexpr (Config::DEPENDENT) {
      ptx::launch_dependents();
      ptx::wait_for_earlier_grids();
    }
    return {params, Pixel<Config>::of_result(params, m), run * RUN, exists};
  }

  DEVICE Pack<Sum, RUN> partial(i64 offset) const {
    return Pack<Sum, RUN>::load(static_cast<const Sum*>(params.x.data) + offset + first * (RUN > 1 ? 1 : params.x.c));
  }
  DEVICE void add(const Pack<Sum, RUN>& pack) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) sums[i] += pack.words[i];
  }
  DEVICE void finish() {
    if (!exists) return;
    const auto run = Out::filters(params, 0, first);
    typename Out::Value values[RUN];
    Out::finish(params, pixel, run, sums, values);
    Out::write(params, pixel.offset_in(params.y), run, values);
  }
};
