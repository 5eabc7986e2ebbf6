// The launches that finish what an earlier one left in the workspace: they add sums in a fixed order, and apply the
// epilogue. The partial sums are `x`. A thread serves one run of TILE_N filters at one pixel of the result.
#include "output.cuh"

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

// After split-K. Where few results have many shares, TEAM threads divide each one's among them.
template <class Config, class Epilogue>
DEVICE void sum_shares(const typename Config::Params& params) {
  using Partial = Pack<typename Config::Sum, Config::TILE_N>;
  constexpr u32 TEAM = Config::TEAM, TEAMS = Config::THREADS / TEAM, BATCH = 8;
  auto finisher = Finisher<Config, Epilogue>::at(params, u64(blockIdx.x) * TEAMS + threadIdx.x % TEAMS);
  const i64 offset = finisher.pixel.offset_in(params.x);
#pragma unroll 1
  for (int first = threadIdx.x / TEAMS; first < params.shares; first += BATCH * TEAM) {
    Partial batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int share = first + i * TEAM;
      if (share < params.shares) batch[i] = finisher.partial(offset + share * params.share_stride);
    }
#pragma unroll
    for (const Partial& partial : batch) finisher.add(partial);
  }

  if constexpr (TEAM > 1) {
    Partial* const own = reinterpret_cast<Partial*>(ptx::shared_memory()) + threadIdx.x;
    *own = Partial::of(finisher.sums);
    ptx::sync_block();
    if (threadIdx.x >= TEAMS) return;
#pragma unroll
    for (u32 member = 1; member < TEAM; ++member) finisher.add(own[member * TEAMS]);
  }
  finisher.finish();
}
