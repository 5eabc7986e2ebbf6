// The wgmma family: a warp-specialised, persistent implicit GEMM for Hopper.
//
//   pixel producer  (1 thread) --TMA--> pixel ring  --+
//                                                     +--> consumer warpgroups: wgmma --> epilogue --> store
//   filter producer (1 thread) --TMA--> filter ring --+
//
// Filters are the instruction's M and pixels its N. N may be any multiple of 8 where M is fixed at 64, so the host can
// size the tiles to fill the last wave. A team of one or two warpgroups owns a tile; two teams take turns at the tensor
// cores, so that one's epilogue hides behind the other's multiplication. With split-K, a cluster shares one tile.
//
// A Tile says what is loaded into the rings, and so which direction this is.
#include "prefetch.cuh"
#include "ring.cuh"
#include "warpgroup_stores.cuh"

template <class Config, class Epilogue>
struct WarpSpecialisedGemm {
  using Params = typename Config::Params;
  using Work = Tile<Config>;
  using Pixels = typename Work::Pixels;
  using Store = Choose<Config::PERSISTENT, PieceStore<Config, Epilogue>, StagedStore<Config, Epilogue>>;
  static constexpr int TEAMS = Config::TEAMS, TEAM_THREADS = Seat<Config>::TEAM_THREADS;
  static constexpr int CONSUMER_WARPS = TEAMS * TEAM_THREADS / 32, FILTER_BYTES = Config::TILE_N * ROW_BYTES;
  static constexpr int SLAB_STEPS = Pixels::SLAB_STEPS;
  static_assert(Pixels::SLAB_BYTES <= Config::SLAB_PITCH, "a slab must fit the stage that the host laid out");

  const Params& params;
  const u32 shared = ptx::shared_address(ptx::shared_memory());
  Ring<Config::PIXEL_STAGES, Config::SLAB_PITCH> pixel_ring{shared + Config::PIXEL_RING,
                                                            shared + Config::PIXEL_BARRIERS};
  Ring<Config::FILTER_STAGES, FILTER_BYTES, Config::KEEP_FILTERS> filter_ring{shared + Config::FILTER_RING,
                                                                              shared + Config::FILTER_BARRIERS};

  DEVICE void run() {
    ptx::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const u32 warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == CONSUMER_WARPS) set_up(pixel_ring, params.x_map, params.x_prefetch);
    if (warp == CONSUMER_WARPS + 1) set_up(filter_ring, params.f_map, params.f_prefetch);
    if constexpr (Config::TMA_STORE) {
      if (warp == 0 && ptx::elect_one()) Store::set_up(params);
    }
    ptx::sync_block();  // the rings' barriers are ready

    if (warp < CONSUMER_WARPS) {
      consume({warp / 4, warp % 4, threadIdx.x % 32});
    } else {
      if (ptx::elect_one()) {
        if (warp == CONSUMER_WARPS) produce_pixels();
        else produce_filters();
      }
      Store::accompany();
    }
  }

 private:
  template <class AnyRing>
  static DEVICE void set_up(const AnyRing& ring, const TensorMap& map, const Span& span) {
    if (!ptx::elect_one()) return;
    ptx::prefetch_map(map);
    ring.initialise(TEAM_THREADS / 32);
    prefetch_share(span);
  }

  // Visits every STRIDE-th of this block's tiles, from the `first`. The first is located while earlier grids still run.
  template <int STRIDE, bool ONLY_ONE, bool WAITS = true, class Visit>
  DEVICE void each_tile(int first, Visit visit) const {
    int index = blockIdx.x + first * gridDim.x;
    Work tile = Work::at(params, index);
    tile.pin();
    if constexpr (WAITS) ptx::wait_for_earlier_grids();
    if constexpr (ONLY_ONE) {
      visit(tile, index);
    } else {
      for (; index < params.tiles; index += STRIDE * gridDim.x, tile = Work::at(params, index)) visit(tile, index);
    }
  }

  DEVICE void produce_pixels() {
    each_tile<1, !Config::PERSISTENT>(0, [&](const Work& tile, int) {
      const Slabs slabs = tile.slabs(params);
#pragma unroll 1
      for (int slab = slabs.begin; slab < slabs.end; ++slab, pixel_ring.advance()) {
        pixel_ring.claim(Pixels::SLAB_BYTES);
        tile.load_pixels(params, pixel_ring.data(), pixel_ring.full(), slab);
      }
    });
  }

  // With KEEP_FILTERS the ring holds every step, and the grid is sized so that a block's filters never change.
  // Filters that no launch writes fill the ring while earlier grids still run.
  DEVICE void produce_filters() {
    each_tile<1, !Config::PERSISTENT || Config::KEEP_FILTERS, !Config::FIXED_WEIGHT>(0, [&](const Work& tile, int) {
      const Slabs slabs = tile.slabs(params);
#pragma unroll 1
      for (int step = slabs.begin * SLAB_STEPS; step < slabs.end * SLAB_STEPS; ++step, filter_ring.advance()) {
        filter_ring.claim(FILTER_BYTES);
        tile.load_filters(params, filter_ring.data(), filter_ring.full(), step);
      }
    });
  }

  DEVICE void consume(const Seat<Config> seat) {
    Store store{params, seat};
    const int team = TEAMS > 1 ? seat.team() : 0;
    if (team == 1) skip_tile(blockIdx.x);
    each_tile<TEAMS, !Config::PERSISTENT>(team, [&](const Work& tile, int index) {
      typename Seat<Config>::Sums sums;
      const Slabs slabs = tile.slabs(params);
      store.prepare(tile);
      // A barrier's parity tells only two laps apart, so a team stays off the rings until the other is through.
      if (TEAMS > 1 && index != int(blockIdx.x)) ptx::barrier_sync(TURN_BARRIER + team, 2 * TEAM_THREADS);
      start_multiplying(seat, sums, slabs);
      const bool hands_over = TEAMS > 1 && index + int(gridDim.x) < params.tiles;
      if (hands_over) ptx::barrier_arrive(TURN_BARRIER + 1 - team, 2 * TEAM_THREADS);
      finish_multiplying(sums, slabs);
      if constexpr (TEAMS > 1) skip_tile(index + gridDim.x);
      store.store(tile, sums);
    });
    store.drain();
  }

  DEVICE void skip_tile(int index) {
    const int slabs = Work::at(params, index).slabs(params).end;
    pixel_ring.skip(slabs);
    filter_ring.skip(slabs * SLAB_STEPS);
  }

  DEVICE void start_multiplying(const Seat<Config> seat, typename Seat<Config>::Sums& sums, const Slabs& slabs) {
    if constexpr (Config::PHASED) each_sum(sums, [](f32& sum) { sum = 0; });  // a phase may have no taps
    if constexpr (Work::SKIPPED) {
      multiply_slabs<0>(seat, sums, slabs.begin, slabs.begin, lesser(slabs.end, slabs.overlapping));
      multiply_slabs<Work::SKIPPED>(seat, sums, slabs.begin, greater(slabs.begin, slabs.overlapping), slabs.end);
    } else {
      multiply_slabs<0>(seat, sums, slabs.begin, slabs.begin, slabs.end);
    }
  }

  // Keeps one step in flight: each step is issued before the one ahead of it is awaited and its stages released.
  template <int FIRST_SLICE>
  DEVICE void multiply_slabs(const Seat<Config> seat, typename Seat<Config>::Sums& sums, int first_slab, int begin,
                             int end) {
    // A slice is 16 terms: 32 bytes of each row, or 16 turned rows.
    constexpr int FILTER_SLICE = (Config::FILTERS_TURNED ? 16 * ROW_BYTES : 32) >> 4;
    constexpr int PIXEL_SLICE = (Pixels::TURNED ? 16 * ROW_BYTES : 32) >> 4;
#pragma unroll 1
    for (int slab = begin; slab < end; ++slab, pixel_ring.advance()) {
      pixel_ring.await();
#pragma unroll(SLAB_STEPS <= 9 ? SLAB_STEPS : 1)
      for (int step = 0; step < SLAB_STEPS; ++step, filter_ring.advance()) {
        const bool continues = slab > first_slab || step > 0;
        const u64 pixels = Pixels::descriptor(pixel_ring.data(), seat.part(), step);
        const u64 filters = matrix_descriptor(filter_ring.data() + seat.band_filter(0) * ROW_BYTES, 8 * ROW_BYTES);
        filter_ring.await();
        ptx::wgmma_fence();
#pragma unroll
        for (int slice = FIRST_SLICE; slice < Work::SLICES; ++slice) {
#pragma unroll
          for (int band = 0; band < Seat<Config>::BANDS; ++band) {
            ptx::wgmma<typename Config::Element, Config::WARPGROUP_M, Config::FILTERS_TURNED, Pixels::TURNED>(
                sums[band], filters + band * (BOX_BYTES >> 4) + slice * FILTER_SLICE, pixels + slice * PIXEL_SLICE,
                continues || slice > FIRST_SLICE);
          }
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (continues) filter_ring.release_previous();
        if (continues && step == 0) pixel_ring.release_previous();
      }
    }
  }

  DEVICE void finish_multiplying(typename Seat<Config>::Sums& sums, const Slabs& slabs) const {
    ptx::wgmma_wait<0>();
    if (!Config::PHASED || slabs.begin < slabs.end) {
      filter_ring.release_previous();
      pixel_ring.release_previous();
    }
    each_sum(sums, [](f32& sum) { ptx::pin_register(sum); });
  }

  template <class Visit>
  static DEVICE void each_sum(typename Seat<Config>::Sums& sums, Visit visit) {
#pragma unroll
    for (auto& band : sums) {
#pragma unroll
      for (f32& sum : band) visit(sum);
    }
  }
};

template <class Config, class Epilogue>
DEVICE void wgmma(const typename Config::Params& params) {
  WarpSpecialisedGemm<Config, Epilogue>{params}.run();
}
