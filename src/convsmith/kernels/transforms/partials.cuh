// Adds partial accumulators that an earlier launch left in the workspace, and applies the epilogue. The order of the
// additions is fixed, so results are deterministic. A thread serves one run of TILE_N channels at one pixel.
//
// Config:
//   X_BY_PIXEL: whether the partial accumulators are contiguous along their pixels. They are `params.x`.
#include "core/pdl.cuh"
#include "epilogue/epilogue.cuh"

template <class Config, class Epilogue>
struct PartialReducer {
  using Accumulator = typename Config::Accumulator;
  static constexpr int RUN = Config::TILE_N;
  using Partial = Vec<Accumulator, RUN>;
  using Out = Output<Config, Epilogue, RUN>;
  const typename Config::Params& params;
  Pixel<Config> pixel;
  int first_channel;
  bool valid;
  Accumulator acc[RUN] = {};

  // Consecutive indices follow the contiguous axis of the partials. Returns once the previous grid has written them.
  static DEVICE PartialReducer at(const typename Config::Params& params, u64 wide_index) {
    using Index = make_unsigned_t<typename Config::Offset>;
    constexpr Index RUNS = Config::K / RUN;
    const bool valid = wide_index < u64(params.pixels) * RUNS;
    const Index index = valid ? wide_index : 0;
    const Index m = Config::X_BY_PIXEL ? index % params.pixels : index / RUNS;
    const int run = Config::X_BY_PIXEL ? index / params.pixels : index % RUNS;
    Pdl<Config>::sync();
    return {params, Pixel<Config>::of_result(params, m), run * RUN, valid};
  }

  DEVICE Partial load(i64 offset) const {
    const Accumulator* const partials = static_cast<const Accumulator*>(params.x.data);
    return Partial::load(partials + offset + first_channel * (RUN > 1 ? 1 : params.x.c));
  }
  DEVICE void add(const Partial& partial) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) acc[i] += partial.words[i];
  }
  DEVICE void store() {
    if (!valid) return;
    const auto run = Out::channels(params, 0, first_channel);
    typename Out::Value values[RUN];
    Out::apply(params, pixel, run, acc, values);
    Out::store(params, pixel.offset_in(params.y), run, values);
  }
};
