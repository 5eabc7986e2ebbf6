// The wgmma_chain family: two pointwise layers in one warp-specialised, persistent kernel for Hopper. They are an MLP,
// or the end of one bottleneck block and the start of the next.
//
//   four producers (1 thread each) --TMA--> pipelines of pixels, of the two weights, and of the hidden residual
//                                           --> consumer warpgroups, 64 pixels each
//
// A consumer takes the hidden channels in chunks. It expands a chunk from its pixels, applies the first epilogue, and
// hands the chunk to the projection straight from its registers. While one consumer is in that epilogue, the others
// keep the tensor cores busy. Pixels are wgmma's M here, as only its first operand can come from registers.
//
// The pipeline of pixels gives each tile two stages in turn: one for its input, and one for its residual and its
// result. If a later step reads the hidden values too, each chunk of them has a stage in the last pipeline.
//
// Config:
//   C, C_ROW_BYTES, K_ROW_BYTES: the input's channels; and the swizzled row of a box of the input, and of the result.
//   HIDDEN, TILE_HIDDEN: the channels between the layers, and those of one chunk.
//   STORES_HIDDEN: whether those values are stored.
//   HAS_HIDDEN_RESIDUAL, HAS_RESIDUAL: whether each layer has an operand that varies by pixel.
//   FIRST_SOURCE_SCALAR: where the scalars of the first layer's epilogue begin.
//   KEEP_WEIGHTS: whether the weights' pipelines hold every chunk, and are loaded once.
//   ISSUES_TOGETHER: whether there are registers to issue a chunk's projection together with the next expansion.
//   PIXEL_STAGES, WEIGHT_STAGES, HIDDEN_STAGES: the depths of the pipelines.
//   EXPAND_OFFSET, PROJECT_OFFSET, HIDDEN_OFFSET, EXPAND_OPERANDS_OFFSET, OPERANDS_OFFSET, BARRIER_OFFSET: where each
//     begins in shared memory, after the pixels.
// Params:
//   x_map, expand_map, project_map, hidden_residual_map, residual_map: the tensor maps of the matrices that are loaded.
//   hidden_map, y_map: those of the matrices that are stored, whose boxes have 16 rows.
//   source_operands: the arrays that the first layer's epilogue reads.
#include "chain/sm90/epilogue.cuh"
#include "core/pdl.cuh"

struct SourceFunction;

template <class Config, class Epilogue, class Function>
struct WarpSpecialisedChain {
  using Element = typename Config::Element;
  using Warpgroups = Consumers<Config>;
  using Hidden = StagedEpilogue<Config, Function, Config::HIDDEN, Config::TILE_HIDDEN, 128,
                                Config::EXPAND_OPERANDS_OFFSET, Config::FIRST_SOURCE_SCALAR>;
  using Final =
      StagedEpilogue<Config, Epilogue, Config::K, Config::TILE_N, Config::K_ROW_BYTES, Config::OPERANDS_OFFSET, 0>;
  static constexpr int TILE_M = 64 * Config::WARPGROUPS, TILE_HIDDEN = Config::TILE_HIDDEN;
  static constexpr int CHUNKS = ceil_div(Config::HIDDEN, TILE_HIDDEN), WEIGHT_STAGES = Config::WEIGHT_STAGES;
  using PixelStage = BoxedStage<TILE_M, Config::C, Config::C_ROW_BYTES>;
  using ExpandStage = BoxedStage<TILE_HIDDEN, Config::C, Config::C_ROW_BYTES>;
  using ProjectStage = BoxedStage<Config::TILE_N, TILE_HIDDEN, 128>;
  using Results = typename Final::Accumulators;
  static constexpr int OPERANDS_BARRIER = 1 + Config::WARPGROUPS;  // after those of the turns

  const typename Config::Params& params;
  const u32 smem = ptx::shared_address(ptx::shared_memory());
  Pipeline<Config::PIXEL_STAGES, math::max(PixelStage::BYTES, Final::Stage::BYTES), false> pixels{
      smem, smem + Config::BARRIER_OFFSET};
  Pipeline<WEIGHT_STAGES, ExpandStage::BYTES, Config::KEEP_WEIGHTS> expanding{
      smem + Config::EXPAND_OFFSET, pixels.barriers + 16 * Config::PIXEL_STAGES};
  Pipeline<WEIGHT_STAGES, ProjectStage::BYTES, Config::KEEP_WEIGHTS> projecting{
      smem + Config::PROJECT_OFFSET, expanding.barriers + 16 * WEIGHT_STAGES};
  Pipeline<Config::HIDDEN_STAGES, Hidden::Stage::BYTES, false> staging{smem + Config::HIDDEN_OFFSET,
                                                                       projecting.barriers + 16 * WEIGHT_STAGES};

  DEVICE void run() {
    Pdl<Config>::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const int warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == 0) Warpgroups::set_up(pixels, params.x_map);
    if (warp == 1) Warpgroups::set_up(expanding, params.expand_map);
    if (warp == 2) Warpgroups::set_up(projecting, params.project_map);
    if constexpr (Config::STORES_HIDDEN) {
      if (warp == 3) Warpgroups::set_up(staging, params.hidden_map);
    }
    ptx::sync_block();  // the mbarriers are initialised

    if (warp < Warpgroups::WARPS) {
      Warpgroups::take_registers();
      consume(warp);
    } else {
      Warpgroups::give_registers();
      if (ptx::elect_one()) produce(warp - Warpgroups::WARPS);
    }
  }

 private:
  // Calls `visit(first pixel)` for each of the block's tiles, or for its first only.
  template <bool ONLY_ONE = false, class Visit>
  DEVICE void each_tile(Visit visit) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < params.tiles; index += gridDim.x) {
      visit(int(in_order(params, index, params.tiles)) * TILE_M);
      if (ONLY_ONE) break;
    }
  }
  // Calls `visit(first pixel, first hidden channel)`.
  template <bool ONLY_ONE_TILE, class Visit>
  DEVICE void each_chunk(Visit visit) const {
    each_tile<ONLY_ONE_TILE>([&](int pixel) {
#pragma unroll 1
      for (int channel = 0; channel < Config::HIDDEN; channel += TILE_HIDDEN) visit(pixel, channel);
    });
  }

  // The weights are constants, so their producers do not wait for the previous grid.
  DEVICE void produce(int producer) {
    if (producer == 0) {
      ptx::prefetch_map(params.y_map);
      Pdl<Config>::wait();
      each_tile([&](int pixel) {
        PixelStage::load(pixels, params.x_map, {0, pixel});
        if constexpr (Config::HAS_RESIDUAL) {
          Final::Stage::load(pixels, params.residual_map, {0, pixel});
        } else {
          pixels.producer_acquire(0);
          pixels.advance();
        }
      });
    } else if (producer == 1) {
      each_chunk<Config::KEEP_WEIGHTS>(
          [&](int, int channel) { ExpandStage::load(expanding, params.expand_map, {0, channel}); });
    } else if (producer == 2) {
      each_chunk<Config::KEEP_WEIGHTS>(
          [&](int, int channel) { ProjectStage::load(projecting, params.project_map, {channel}); });
    } else if constexpr (Config::HAS_HIDDEN_RESIDUAL) {
      Pdl<Config>::wait();
      each_chunk<false>(
          [&](int pixel, int channel) { Hidden::Stage::load(staging, params.hidden_residual_map, {channel, pixel}); });
    }
  }

  DEVICE void consume(int warp) {
    const int warpgroup = warp / 4;
    Hidden::load_operands(params.source_operands);
    Pdl<Config>::wait();
    Final::load_operands(params.operands);
    ptx::barrier_sync(OPERANDS_BARRIER, 32 * Warpgroups::WARPS);
    Warpgroups::begin_turns(warpgroup);
    each_tile([&](int pixel) {
      Results results = {};
      compute(warp, pixel + 16 * warp, results);
      store(warp, pixel + 16 * warp, results);
    });
    Warpgroups::end_turns(warpgroup);
  }

  DEVICE void compute(int warp, int first_pixel, Results& results) {
    const int warpgroup = warp / 4;
    typename Hidden::Accumulators hidden;
    typename Hidden::Packed packed;
    if constexpr (PTXAS_NEEDS_ZEROED_ACCUMULATORS) {
#pragma unroll
      for (f32& each : hidden) each = 0;
    }

    pixels.consumer_wait();
    expanding.consumer_wait();
    Warpgroups::await_turn(warpgroup);
    issue_expansion(warpgroup, hidden);
    Warpgroups::pass_turn(warpgroup);
    await_product<0>(hidden, expanding);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS - 1; ++chunk) {
      activate(warp, first_pixel, chunk, hidden, packed);
      expanding.consumer_wait();
      Warpgroups::await_turn(warpgroup);
      issue_projection(packed, results);
      if constexpr (!Config::ISSUES_TOGETHER) await_product<0>(results, projecting);
      issue_expansion(warpgroup, hidden);
      Warpgroups::pass_turn(warpgroup);
      if constexpr (Config::ISSUES_TOGETHER) await_product<1>(results, projecting);
      await_product<0>(hidden, expanding);
      release_staging();
    }
    pixels.consumer_release();
    pixels.advance();
    activate(warp, first_pixel, CHUNKS - 1, hidden, packed);
    issue_projection(packed, results);
    await_product<0>(results, projecting);
    release_staging();
  }

  DEVICE void activate(int warp, int first_pixel, int chunk, typename Hidden::Accumulators& hidden,
                       typename Hidden::Packed& packed) const {
    const Hidden epilogue{staging.data(), warp};
    if constexpr (Config::HAS_HIDDEN_RESIDUAL) staging.consumer_wait();
    epilogue.apply(params, chunk * TILE_HIDDEN, hidden, packed);
    if constexpr (Config::STORES_HIDDEN) epilogue.store(params.hidden_map, first_pixel, chunk * TILE_HIDDEN, packed);
    projecting.consumer_wait();
  }

  // Without a residual this pipeline has no producer, and only the warp itself writes its rows.
  DEVICE void release_staging() {
    if constexpr (Config::STORES_HIDDEN) Hidden::await_store();
    if constexpr (Config::HAS_HIDDEN_RESIDUAL) {
      staging.consumer_release();
      staging.advance();
    }
  }

  DEVICE void store(int warp, int first_pixel, Results& results) {
    const Final epilogue{pixels.data(), warp};
    typename Final::Packed packed;
    pixels.consumer_wait();
    epilogue.apply(params, 0, results, packed);
    epilogue.store(params.y_map, first_pixel, 0, packed);
    Final::await_store();
    pixels.consumer_release();
    pixels.advance();
  }

  DEVICE void issue_expansion(int warpgroup, typename Hidden::Accumulators& hidden) const {
    const u64 a = PixelStage::along_rows(pixels.data(), 64 * warpgroup),
              b = ExpandStage::along_rows(expanding.data(), 0);
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < ceil_div(Config::C, 16); ++k_block) {
      ptx::wgmma<Element, Element, TILE_HIDDEN, false, false>(hidden, a + PixelStage::step_along(k_block),
                                                              b + ExpandStage::step_along(k_block), k_block > 0);
    }
    ptx::wgmma_commit();
  }

  DEVICE void issue_projection(typename Hidden::Packed& packed, Results& results) const {
    const u64 b = ProjectStage::along_rows(projecting.data(), 0);
    pin(results);
#pragma unroll
    for (auto& k_block : packed) pin(k_block);
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < TILE_HIDDEN / 16; ++k_block) {
      ptx::wgmma_from_registers<Element, Config::TILE_N, false>(results, packed[k_block],
                                                                b + ProjectStage::step_along(k_block));
    }
    ptx::wgmma_commit();
  }
};

template <class Config, class Epilogue, class Function = SourceFunction>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedChain<Config, Epilogue, Function>{params}.run();
}
