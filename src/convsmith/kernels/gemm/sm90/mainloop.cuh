// The wgmma family's mainloop: a warp-specialised, persistent implicit GEMM for Hopper.
//
//   pixel producer  (1 thread) --TMA--> pixel pipeline  --+
//                                                         +--> consumer warpgroups: wgmma --> epilogue --> store
//   filter producer (1 thread) --TMA--> filter pipeline --+
//
// The operands are swapped: filters are wgmma's M, and pixels are its N. That N may be any multiple of 8, while M is
// always 64, so the host can size the tiles to fill the last wave. A consumer is one warpgroup, or two that cooperate
// on a tile. In the ping-pong schedule, two consumers take turns at the tensor cores, so that one's epilogue hides
// behind the other's mainloop. With split-K, the blocks of a cluster divide the reduction of one tile. Where a stage
// must be rewritten before wgmma can read it, further warps do that; see transform.cuh.
//
// The Transform that a kernel names applies to the convolution's input, if that has 16 bits or 8. Float32 takes a
// Tf32Transform on both pipelines. A Prologue rewrites the input too, but the consumer runs it; one that
// GIVES_FRAGMENTS leaves its results in registers, as fused_wgrad.cuh describes.
//
// Config:
//   CONSUMERS: 2 in the ping-pong schedule, and otherwise 1.
//   PERSISTENT: whether a block can compute many tiles, through a SubtileStore. If not, it has a StagedStore.
//   ONE_TILE: whether no block has more than one tile.
//   RESIDENT: whether the pipelines also hold all of that tile's k-tiles, so that no stage is ever released. With a
//     small tile, the loop's own waits and releases take longer than its wgmmas.
//   HAS_POOL: whether a PooledStore takes the place of the SubtileStore.
//   SPLIT_K: the blocks of a cluster.
//   PRECISION, PROMOTES: the math mode, and whether each k-tile is accumulated apart and then added in float32.
//   FILTERS_TRANSPOSED: whether the filter operand is MN-major.
//   KEEP_FILTERS: whether the filter pipeline holds every k-tile, and is loaded once for all the block's tiles.
//   FIXED_WEIGHT: whether no launch writes the weight, so that it can be loaded before the PDL wait.
//   PIXEL_STAGES, FILTER_STAGES, PIXEL_STAGE_BYTES: the depth of each pipeline, and the room for one load of pixels.
//   FILTER_OFFSET: where the filter stages begin in shared memory. The pixel stages come first.
//   PIXEL_BARRIERS, FILTER_BARRIERS: where each pipeline's mbarriers begin.
//
// A Tile says what is loaded, and so which direction this is. fprop_tile.cuh and wgrad_tile.cuh define one each:
//     using Pixels;                         see tma/load.cuh
//     static constexpr int K_BLOCKS;        the wgmma instructions along a k-tile
//     static constexpr int SKIPPED_K_BLOCKS;
//     Pixels pixels; int group, first_filter;
//     static Tile at(params, u32 index);
//     void pin();                           keeps the compiler from moving the work of `at` below the PDL wait
//     LoadRange loads(params) const;
//     void load_pixels(params, u32 stage, u32 barrier, int load) const;
//     void load_filters(params, u32 stage, u32 barrier, int k_tile) const;
//     static constexpr int WINDOW_ROWS;     the rows of a stage that the im2col mode loads from the input
//     WindowRow window_row(params, int k_tile, int row) const;
//
// A Store takes the accumulators to the result. There are three, with this interface:
//     void prepare(const Tile&);            before the mainloop, which hides its loads
//     void store(const Tile&, const Accumulators&);
//     void consumer_tail();                 after the last tile
//     static void producer_tail();          by the other warps, before they exit
#include "gemm/sm90/pooled_store.cuh"
#include "gemm/sm90/staged_store.cuh"
#include "gemm/sm90/subtile_store.cuh"
#include "gemm/sm90/tf32_transform.cuh"
#include "gemm/tile_scheduler.cuh"
#include "gemm/tma/pipeline.cuh"

// The loads of pixels that make up one block's part of a tile's reduction. From `overlapping` on, their first
// SKIPPED_K_BLOCKS repeat earlier channels.
struct LoadRange {
  int begin, overlapping, end;
};

// In place of a StagePrologue, which prologue.cuh defines.
template <class Config>
struct NoPrologue {
  static constexpr bool GIVES_FRAGMENTS = false;
  const typename Config::Params& params;

  template <class Tile>
  DEVICE void prepare(const Tile&, int) {}
  DEVICE void apply(u32, int) {}
};

template <class Config, class Epilogue, class Tile, class Transform, class Prologue = NoPrologue<Config>,
          class Statistics = NoStatistics>
struct WarpSpecialisedGemm {
  using Params = typename Config::Params;
  using Pixels = typename Tile::Pixels;
  using Coords = ConsumerCoords<Config>;
  using Accumulators = typename Coords::Accumulators;
  using PersistentStore = conditional_t<Config::HAS_POOL, PooledStore<Config, Epilogue, Tile>,
                                        SubtileStore<Config, Epilogue, Tile, Statistics>>;
  using Store = conditional_t<Config::PERSISTENT, PersistentStore, StagedStore<Config, Epilogue, Tile>>;
  static constexpr int CONSUMERS = Config::CONSUMERS, CONSUMER_THREADS = Coords::CONSUMER_THREADS;
  static constexpr int CONSUMER_WARPS = CONSUMERS * CONSUMER_THREADS / 32;  // the producer warps follow these
  static constexpr int PIXEL_BYTES = Config::PIXEL_STAGE_BYTES, FILTER_BYTES = Config::TILE_N * Config::ROW_BYTES;
  static constexpr int K_TILES_PER_LOAD = Pixels::K_TILES_PER_LOAD;
  static_assert(Pixels::LOAD_BYTES <= PIXEL_BYTES, "a load must fit the stage that the host laid out");

  static constexpr bool FLOAT32 = sizeof(typename Config::Element) == 4;
  static constexpr bool TF32X3 = Config::PRECISION == Precision::tf32x3;
  static constexpr int COPIES = TF32X3 ? 2 : 1;  // in a stage: the values, and then their remainders
  template <int BYTES, int STAGE_BYTES, bool TRANSPOSED, bool IS_INPUT>
  using TransformOf = conditional_t<FLOAT32, Tf32Transform<Config, BYTES, TRANSPOSED, TF32X3 ? STAGE_BYTES : 0>,
                                    conditional_t<IS_INPUT, Transform, NoTransform<Config>>>;
  using PixelTransform = TransformOf<Pixels::LOAD_BYTES, PIXEL_BYTES, Pixels::TRANSPOSED, !Config::WGRAD>;
  using FilterTransform = TransformOf<FILTER_BYTES, FILTER_BYTES, Config::FILTERS_TRANSPOSED, Config::WGRAD>;

  const Params& params;
  const u32 smem = ptx::shared_address(ptx::shared_memory());
  Pipeline<Config::PIXEL_STAGES, COPIES * PIXEL_BYTES, Config::RESIDENT, PixelTransform::WARPS> pixel_pipeline{
      smem, smem + Config::PIXEL_BARRIERS};
  Pipeline<Config::FILTER_STAGES, COPIES * FILTER_BYTES, Config::KEEP_FILTERS || Config::RESIDENT,
           FilterTransform::WARPS>
      filter_pipeline{smem + Config::FILTER_OFFSET, smem + Config::FILTER_BARRIERS};

  DEVICE void run() {
    Pdl<Config>::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const u32 warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == CONSUMER_WARPS) set_up(pixel_pipeline, params.x_map, params.x_prefetch);
    if (warp == CONSUMER_WARPS + 1) set_up(filter_pipeline, params.f_map, params.f_prefetch);
    if constexpr (Config::TMA_STORE) {
      if (warp == 0 && ptx::elect_one()) Store::set_up(params);
    }
    ptx::sync_block();  // the mbarriers are initialised

    if (warp < CONSUMER_WARPS) {
      consume({warp / 4, warp % 4, threadIdx.x % 32});
    } else {
      if (PixelTransform::WARPS + FilterTransform::WARPS > 0 && warp >= CONSUMER_WARPS + 2) {
        if (warp < CONSUMER_WARPS + 2 + PixelTransform::WARPS) transform<PixelTransform, ONE_TILE>(pixel_pipeline, 1);
        else if (warp >= CONSUMER_WARPS + 4 - FilterTransform::WARPS)
          transform<FilterTransform, ONE_FILTER_TILE>(filter_pipeline, K_TILES_PER_LOAD);
      } else if (ptx::elect_one()) {
        if (warp == CONSUMER_WARPS) produce_pixels();
        else produce_filters();
      }
      Store::producer_tail();
    }
  }

 private:
  // With KEEP_FILTERS, the host sizes the grid so that all of a block's tiles have the same filters.
  static constexpr bool ONE_TILE = Config::ONE_TILE, ONE_FILTER_TILE = ONE_TILE || Config::KEEP_FILTERS;

  template <class AnyPipeline>
  static DEVICE void set_up(const AnyPipeline& pipeline, const TensorMap& map, const Span& span) {
    if (!ptx::elect_one()) return;
    ptx::prefetch_map(map);
    pipeline.initialise(CONSUMER_THREADS / 32);
    prefetch_block_part(span);
  }

  DEVICE void produce_pixels() {
    each_scheduled_tile<Config, Tile, 1, ONE_TILE>(params, 0, [&](const Tile& tile, int) {
      const LoadRange loads = tile.loads(params);
#pragma unroll 1
      for (int load = loads.begin; load < loads.end; ++load, pixel_pipeline.advance()) {
        pixel_pipeline.producer_acquire(Pixels::LOAD_BYTES);
        tile.load_pixels(params, pixel_pipeline.data(), pixel_pipeline.full(), load);
      }
    });
  }

  DEVICE void produce_filters() {
    each_scheduled_tile<Config, Tile, 1, ONE_FILTER_TILE, !Config::FIXED_WEIGHT>(params, 0, [&](const Tile& tile, int) {
      const LoadRange loads = tile.loads(params);
#pragma unroll 1
      for (int k = loads.begin * K_TILES_PER_LOAD; k < loads.end * K_TILES_PER_LOAD; ++k, filter_pipeline.advance()) {
        filter_pipeline.producer_acquire(FILTER_BYTES);
        tile.load_filters(params, filter_pipeline.data(), filter_pipeline.full(), k);
      }
    });
  }

  template <class Own, bool ONLY_ONE, class AnyPipeline>
  DEVICE void transform(AnyPipeline& pipeline, int stages_per_load) {
    if constexpr (Own::WARPS > 0) {
      each_scheduled_tile<Config, Tile, 1, ONLY_ONE, Own::READS_GLOBAL_MEMORY>(params, 0, [&](const Tile& tile, int) {
        const LoadRange loads = tile.loads(params);
#pragma unroll 1
        for (int i = loads.begin * stages_per_load; i < loads.end * stages_per_load; ++i, pipeline.advance()) {
          Own own{{params}};
          own.prepare(tile, i);
          pipeline.transform(own);
        }
      });
    }
  }

  DEVICE void consume(const Coords coords) {
    Store store{params, coords};
    const int consumer = CONSUMERS > 1 ? coords.consumer() : 0;
    if (consumer == 1) skip_tile(blockIdx.x);
    each_scheduled_tile<Config, Tile, CONSUMERS, ONE_TILE>(params, consumer, [&](const Tile& tile, int index) {
      Accumulators acc;
      const LoadRange loads = tile.loads(params);
      store.prepare(tile);
      // A phase bit tells only two passes apart, so a consumer stays off the pipelines until the other has issued all
      // its wgmmas.
      if (CONSUMERS > 1 && index != int(blockIdx.x)) ptx::barrier_sync(ORDER_BARRIER + consumer, 2 * CONSUMER_THREADS);
      if constexpr (Prologue::GIVES_FRAGMENTS) mma_from_registers(coords, tile, acc, loads);
      else mma(coords, tile, acc, loads);
      const bool other_has_tile = CONSUMERS > 1 && index + int(gridDim.x) < params.tiles;
      if (other_has_tile) ptx::barrier_arrive(ORDER_BARRIER + 1 - consumer, 2 * CONSUMER_THREADS);
      mma_tail(acc, loads);
      if constexpr (CONSUMERS > 1) skip_tile(index + gridDim.x);
      store.store(tile, acc);
    });
    store.consumer_tail();
  }

  // Moves this thread's positions in the pipelines past a tile that the other consumer computes.
  DEVICE void skip_tile(int index) {
    const int loads = Tile::at(params, index).loads(params).end;
    pixel_pipeline.skip(loads);
    filter_pipeline.skip(loads * K_TILES_PER_LOAD);
  }

  DEVICE void mma(const Coords coords, const Tile& tile, Accumulators& acc, const LoadRange& loads) {
    if constexpr (Config::PHASED || Config::PROMOTES || PTXAS_NEEDS_ZEROED_ACCUMULATORS) {
      each_accumulator([&](int atom, int i) { acc[atom][i] = 0; });
    }
    if constexpr (Tile::SKIPPED_K_BLOCKS > 0) {
      mma_loads<0>(coords, tile, acc, loads.begin, loads.begin, math::min(loads.end, loads.overlapping));
      mma_loads<Tile::SKIPPED_K_BLOCKS>(coords, tile, acc, loads.begin, math::max(loads.begin, loads.overlapping),
                                        loads.end);
    } else {
      mma_loads<0>(coords, tile, acc, loads.begin, loads.begin, loads.end);
    }
  }

  // Keeps one k-tile in flight: each is issued before the previous one is waited for and its stages are released.
  // RESIDENT pipelines need neither the wait nor the release.
  //
  // Tensor cores round their accumulator toward zero, and keep only 13 bits of it for float8. Where that would show,
  // each k-tile starts from zero and is promoted by ordinary additions, while another warpgroup uses the tensor cores.
  template <int FIRST_K_BLOCK>
  DEVICE void mma_loads(const Coords coords, const Tile& tile, Accumulators& acc, int first_load, int begin, int end) {
#pragma unroll 1
    for (int load = begin; load < end; ++load, pixel_pipeline.advance()) {
      Prologue prologue{params};
      prologue.prepare(tile, load);
      pixel_pipeline.consumer_wait();
      prologue.apply(pixel_pipeline.data(), CONSUMERS > 1 ? coords.consumer() : 0);
#pragma unroll(K_TILES_PER_LOAD <= 9 && !Config::PROMOTES ? K_TILES_PER_LOAD : 1)
      for (int k_tile = 0; k_tile < K_TILES_PER_LOAD; ++k_tile, filter_pipeline.advance()) {
        if constexpr (Config::PROMOTES) {
          Accumulators partial;
          issue_k_tile<FIRST_K_BLOCK>(coords, partial, k_tile, false);
          ptx::wgmma_wait<0>();
          filter_pipeline.consumer_release();
          if (k_tile == K_TILES_PER_LOAD - 1) pixel_pipeline.consumer_release();
          each_accumulator([&](int atom, int i) { ptx::pin_register(partial[atom][i]); });
          each_accumulator([&](int atom, int i) { acc[atom][i] += partial[atom][i]; });
        } else {
          const bool accumulates = load > first_load || k_tile > 0;
          issue_k_tile<FIRST_K_BLOCK>(coords, acc, k_tile, accumulates);
          if constexpr (!Config::RESIDENT) ptx::wgmma_wait<1>();
          if (accumulates) filter_pipeline.consumer_release_previous();
          if (accumulates && k_tile == 0) pixel_pipeline.consumer_release_previous();
        }
      }
    }
  }

  // Each k-tile is waited for at once, as ptxas would reuse the registers of one that is in flight when the loop
  // repeats. The layers that gain from this prologue are bound by memory, and so leave the tensor cores idle anyway.
  DEVICE void mma_from_registers(const Coords coords, const Tile& tile, Accumulators& acc, const LoadRange& loads) {
    Prologue prologue{params, coords};
    each_accumulator([&](int atom, int i) { acc[atom][i] = 0; });
#pragma unroll 1
    for (int load = loads.begin; load < loads.end; ++load, pixel_pipeline.advance(), filter_pipeline.advance()) {
      typename Prologue::Fragments fragments;
      prologue.prepare(tile, load);
      filter_pipeline.consumer_wait();
      prologue.read(filter_pipeline.data(), fragments);
      const u64 pixels = matrix_descriptor<Config::ROW_BYTES>(Pixels::operand(pixel_pipeline.data(), 0, 0));
      pixel_pipeline.consumer_wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < Coords::ATOMS * Tile::K_BLOCKS; ++i) {
        const int atom = i % Coords::ATOMS, k_block = i / Coords::ATOMS;
        ptx::wgmma_from_registers<typename Config::Element, typename Config::Element, Config::WARPGROUP_M, true>(
            acc[atom], fragments[atom][k_block], pixels + k_block * (16 * Config::ROW_BYTES >> 4));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      filter_pipeline.consumer_release();
      pixel_pipeline.consumer_release();
    }
  }

  template <int FIRST_K_BLOCK>
  DEVICE void issue_k_tile(const Coords coords, Accumulators& acc, int k_tile, bool accumulates) const {
    const u64 pixels =
        matrix_descriptor<Config::ROW_BYTES>(Pixels::operand(pixel_pipeline.data(), coords.part_m(), k_tile));
    const u64 filters = matrix_descriptor<Config::ROW_BYTES>(
        {filter_pipeline.data() + coords.atom_filter(0) * Config::ROW_BYTES, 8 * Config::ROW_BYTES});
    filter_pipeline.consumer_wait();
    ptx::wgmma_fence();
    if constexpr (TF32X3) {  // the two small products come first, so that they lose no bits to the large one
      issue_k_blocks<FIRST_K_BLOCK>(acc, filters + (FILTER_BYTES >> 4), pixels, accumulates);
      issue_k_blocks<FIRST_K_BLOCK>(acc, filters, pixels + (PIXEL_BYTES >> 4), true);
    }
    issue_k_blocks<FIRST_K_BLOCK>(acc, filters, pixels, accumulates || TF32X3);
    ptx::wgmma_commit();
  }

  template <int FIRST_K_BLOCK>
  static DEVICE void issue_k_blocks(Accumulators& acc, u64 filters, u64 pixels, bool accumulates) {
    // A transform has already transposed float32, and a row of an NCW input.
    constexpr bool TRANS_A = Config::FILTERS_TRANSPOSED && !FLOAT32;
    constexpr bool TRANS_B = Pixels::TRANSPOSED && PixelTransform::WARPS == 0;
    // A k-block is 32 bytes of every row, or 16 rows of a transposed operand.
    constexpr int FILTER_STEP = (TRANS_A ? 16 * Config::ROW_BYTES : 32) >> 4;
    constexpr int PIXEL_STEP = (TRANS_B ? 16 * Config::ROW_BYTES : 32) >> 4;
#pragma unroll
    for (int k_block = FIRST_K_BLOCK; k_block < Tile::K_BLOCKS; ++k_block) {
#pragma unroll
      for (int atom = 0; atom < Coords::ATOMS; ++atom) {
        ptx::wgmma<typename Config::Weight, typename Config::Element, Config::WARPGROUP_M, TRANS_A, TRANS_B>(
            acc[atom], filters + atom * (64 * Config::ROW_BYTES >> 4) + k_block * FILTER_STEP,
            pixels + k_block * PIXEL_STEP, accumulates || k_block > FIRST_K_BLOCK);
      }
    }
  }

  // Waits for the last k-tile, and releases its stages.
  DEVICE void mma_tail(Accumulators& acc, const LoadRange& loads) const {
    if constexpr (!Config::PROMOTES && !Prologue::GIVES_FRAGMENTS) {
      ptx::wgmma_wait<0>();
      if (!Config::PHASED || loads.begin < loads.end) {  // a phase may have no taps
        filter_pipeline.consumer_release_previous();
        pixel_pipeline.consumer_release_previous();
      }
    }
    if constexpr (!Config::PROMOTES) each_accumulator([&](int atom, int i) { ptx::pin_register(acc[atom][i]); });
  }

  template <class Visit>
  static DEVICE void each_accumulator(Visit visit) {
#pragma unroll
    for (int atom = 0; atom < Coords::ATOMS; ++atom) {
#pragma unroll
      for (int i = 0; i < Config::WARPGROUP_M / 2; ++i) visit(atom, i);
    }
  }
};
