#include "transforms/partials.cuh"

// After split-K. Where few results have many shares, TEAM threads divide each one's among them.
template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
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
