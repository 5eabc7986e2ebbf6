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
// A Tile says what is loaded into the rings, and so which direction this is. Where float32 needs work before wgmma can
// read it, each ring has one more warp, its refiner.
#include "core/pdl.cuh"
#include "gemm/sm90/tf32_transform.cuh"
#include "gemm/tma/pipeline.cuh"
#include "gemm/sm90/store.cuh"

// A tile's first wgmma ignores its accumulators, so they need no initial value. The ptxas of CUDA 12.8 takes such an
// undefined register for a write in the middle of the pipeline, and then serialises every wgmma (its warning C7515).
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
constexpr bool PTXAS_NEEDS_ZEROED_ACCUMULATORS = true;
#else
constexpr bool PTXAS_NEEDS_ZEROED_ACCUMULATORS = false;
#endif

template <class Config, class Epilogue>
struct WarpSpecialisedGemm {
  using Params = typename Config::Params;
  using Work = Tile<Config>;
  using Pixels = typename Work::Pixels;
  using Store = Choose<Config::PERSISTENT, PieceStore<Config, Epilogue>, StagedStore<Config, Epilogue>>;
  using Sums = typename Seat<Config>::Sums;
  static constexpr int TEAMS = Config::TEAMS, TEAM_THREADS = Seat<Config>::TEAM_THREADS;
  static constexpr int CONSUMER_WARPS = TEAMS * TEAM_THREADS / 32, FILTER_BYTES = Config::TILE_N * Config::ROW_BYTES;
  static constexpr int SLAB_STEPS = Pixels::SLAB_STEPS;
  static_assert(Pixels::SLAB_BYTES <= Config::SLAB_PITCH, "a slab must fit the stage that the host laid out");

  // For tf32x3 a stage has a second half, for the remainders.
  static constexpr bool WIDE = sizeof(typename Config::Element) == 4, SPLITS = Config::PRECISION == Precision::tf32x3;
  using PixelRefiner = Refiner<Pixels::SLAB_BYTES, WIDE && Pixels::TURNED, SPLITS * Config::SLAB_PITCH>;
  using FilterRefiner = Refiner<FILTER_BYTES, WIDE && Config::FILTERS_TURNED, SPLITS * FILTER_BYTES>;

  const Params& params;
  const u32 shared = ptx::shared_address(ptx::shared_memory());
  Ring<Config::PIXEL_STAGES, (1 + SPLITS) * Config::SLAB_PITCH, false, PixelRefiner::NEEDED> pixel_ring{
      shared + Config::PIXEL_RING, shared + Config::PIXEL_BARRIERS};
  Ring<Config::FILTER_STAGES, (1 + SPLITS) * FILTER_BYTES, Config::KEEP_FILTERS, FilterRefiner::NEEDED> filter_ring{
      shared + Config::FILTER_RING, shared + Config::FILTER_BARRIERS};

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
      if ((PixelRefiner::NEEDED || FilterRefiner::NEEDED) && warp >= CONSUMER_WARPS + 2) {
        if (warp == CONSUMER_WARPS + 2) refine<PixelRefiner, !Config::PERSISTENT>(pixel_ring, 1);
        else refine<FilterRefiner, !Config::PERSISTENT || Config::KEEP_FILTERS>(filter_ring, SLAB_STEPS);
      } else if (ptx::elect_one()) {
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

  template <class AnyRefiner, bool ONLY_ONE, class AnyRing>
  DEVICE void refine(AnyRing& ring, int stages_per_slab) {
    if constexpr (AnyRefiner::NEEDED) {
      each_tile<1, ONLY_ONE, false>(0, [&](const Work& tile, int) {
        const Slabs slabs = tile.slabs(params);
#pragma unroll 1
        for (int i = slabs.begin * stages_per_slab; i < slabs.end * stages_per_slab; ++i, ring.advance())
          ring.refine(AnyRefiner{});
      });
    }
  }

  DEVICE void consume(const Seat<Config> seat) {
    Store store{params, seat};
    const int team = TEAMS > 1 ? seat.team() : 0;
    if (team == 1) skip_tile(blockIdx.x);
    each_tile<TEAMS, !Config::PERSISTENT>(team, [&](const Work& tile, int index) {
      Sums sums;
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

  DEVICE void start_multiplying(const Seat<Config> seat, Sums& sums, const Slabs& slabs) {
    if constexpr (Config::PHASED || Config::PROMOTES || PTXAS_NEEDS_ZEROED_ACCUMULATORS)
      each_sum([&](int band, int i) { sums[band][i] = 0; });
    if constexpr (Work::SKIPPED) {
      multiply_slabs<0>(seat, sums, slabs.begin, slabs.begin, lesser(slabs.end, slabs.overlapping));
      multiply_slabs<Work::SKIPPED>(seat, sums, slabs.begin, greater(slabs.begin, slabs.overlapping), slabs.end);
    } else {
      multiply_slabs<0>(seat, sums, slabs.begin, slabs.begin, slabs.end);
    }
  }

  // Keeps one step in flight: each step is issued before the one ahead of it is awaited and its stages released.
  //
  // Tensor cores round a sum toward zero, and keep only 13 bits of one of float8 products. Where that would show, they
  // sum each step alone, and ordinary additions promote it to the total while another warpgroup multiplies.
  template <int FIRST_SLICE>
  DEVICE void multiply_slabs(const Seat<Config> seat, Sums& sums, int first_slab, int begin, int end) {
#pragma unroll 1
    for (int slab = begin; slab < end; ++slab, pixel_ring.advance()) {
      pixel_ring.await();
#pragma unroll(SLAB_STEPS <= 9 && !Config::PROMOTES ? SLAB_STEPS : 1)
      for (int step = 0; step < SLAB_STEPS; ++step, filter_ring.advance()) {
        if constexpr (Config::PROMOTES) {
          Sums part;
          issue_step<FIRST_SLICE>(seat, part, step, false);
          ptx::wgmma_wait<0>();
          filter_ring.release();
          if (step == SLAB_STEPS - 1) pixel_ring.release();
          each_sum([&](int band, int i) { ptx::pin_register(part[band][i]); });
          each_sum([&](int band, int i) { sums[band][i] += part[band][i]; });
        } else {
          const bool continues = slab > first_slab || step > 0;
          issue_step<FIRST_SLICE>(seat, sums, step, continues);
          ptx::wgmma_wait<1>();
          if (continues) filter_ring.release_previous();
          if (continues && step == 0) pixel_ring.release_previous();
        }
      }
    }
  }

  template <int FIRST_SLICE>
  DEVICE void issue_step(const Seat<Config> seat, Sums& sums, int step, bool continues) const {
    const u64 pixels = Pixels::descriptor(pixel_ring.data(), seat.part(), step);
    const u64 filters = matrix_descriptor<Config>(filter_ring.data() + seat.band_filter(0) * Config::ROW_BYTES);
    filter_ring.await();
    ptx::wgmma_fence();
    if constexpr (SPLITS) {  // the small products go first, and lose nothing to the large
      issue_slices<FIRST_SLICE>(sums, filters + (FILTER_BYTES >> 4), pixels, continues);
      issue_slices<FIRST_SLICE>(sums, filters, pixels + (Config::SLAB_PITCH >> 4), true);
    }
    issue_slices<FIRST_SLICE>(sums, filters, pixels, continues || SPLITS);
    ptx::wgmma_commit();
  }

  template <int FIRST_SLICE>
  static DEVICE void issue_slices(Sums& sums, u64 filters, u64 pixels, bool continues) {
    constexpr bool TURNS_FILTERS = Config::FILTERS_TURNED && !WIDE, TURNS_PIXELS = Pixels::TURNED && !WIDE;
    // A slice is 32 bytes of each row, or 16 turned rows.
    constexpr int FILTER_SLICE = (TURNS_FILTERS ? 16 * Config::ROW_BYTES : 32) >> 4;
    constexpr int PIXEL_SLICE = (TURNS_PIXELS ? 16 * Config::ROW_BYTES : 32) >> 4;
#pragma unroll
    for (int slice = FIRST_SLICE; slice < Work::SLICES; ++slice) {
#pragma unroll
      for (int band = 0; band < Seat<Config>::BANDS; ++band) {
        ptx::wgmma<typename Config::Weight, typename Config::Element, Config::WARPGROUP_M, TURNS_FILTERS, TURNS_PIXELS>(
            sums[band], filters + band * (64 * Config::ROW_BYTES >> 4) + slice * FILTER_SLICE,
            pixels + slice * PIXEL_SLICE, continues || slice > FIRST_SLICE);
      }
    }
  }

  DEVICE void finish_multiplying(Sums& sums, const Slabs& slabs) const {
    if constexpr (!Config::PROMOTES) {
      ptx::wgmma_wait<0>();
      if (!Config::PHASED || slabs.begin < slabs.end) {  // a phase may have no taps
        filter_ring.release_previous();
        pixel_ring.release_previous();
      }
      each_sum([&](int band, int i) { ptx::pin_register(sums[band][i]); });
    }
  }

  template <class Visit>
  static DEVICE void each_sum(Visit visit) {
#pragma unroll
    for (int band = 0; band < Seat<Config>::BANDS; ++band) {
#pragma unroll
      for (int i = 0; i < Config::WARPGROUP_M / 2; ++i) visit(band, i);
    }
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedGemm<Config, Epilogue>{params}.run();
}
