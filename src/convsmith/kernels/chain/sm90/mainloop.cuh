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
// Config:
//   C, C_ROW_BYTES: the input's channels, and the swizzled row of a box of them.
//   RESIDUAL: the index of the first layer's operand that varies by pixel, or -1.
//   KEEP_WEIGHTS: whether the weights' pipelines hold every chunk, and are loaded once.
//   ISSUES_TOGETHER: whether there are registers to issue a chunk's projection together with the next expansion.
//   PIXEL_STAGES, WEIGHT_STAGES, HIDDEN_STAGES: the depths of the pipelines.
//   EXPAND_OFFSET, PROJECT_OFFSET, HIDDEN_OFFSET, BARRIER_OFFSET: where each begins in shared memory, after the pixels.
// Params:
//   x_map, expand_map, project_map, residual_map: the tensor maps, each of a matrix.
#include "chain/sm90/hidden.cuh"
#include "chain/sm90/store.cuh"
#include "core/pdl.cuh"

struct SourceFunction;

template <class Config, class Epilogue, class Function>
struct WarpSpecialisedChain {
  using Element = typename Config::Element;
  using Team = Consumers<Config>;
  using Hidden = HiddenChunk<Config, Function>;
  static constexpr int TILE_M = 64 * Config::WARPGROUPS, TILE_HIDDEN = Config::TILE_HIDDEN;
  static constexpr int CHUNKS = ceil_div(Config::HIDDEN, TILE_HIDDEN), WEIGHT_STAGES = Config::WEIGHT_STAGES;
  using PixelStage = BoxedStage<TILE_M, Config::C, Config::C_ROW_BYTES>;
  using ExpandStage = BoxedStage<TILE_HIDDEN, Config::C, Config::C_ROW_BYTES>;
  using ProjectStage = BoxedStage<Config::TILE_N, TILE_HIDDEN, 128>;
  using Results = f32[Config::TILE_N / 2];

  const typename Config::Params& params;
  const u32 smem = ptx::shared_address(ptx::shared_memory());
  Pipeline<Config::PIXEL_STAGES, PixelStage::BYTES, false, false> pixels{smem, smem + Config::BARRIER_OFFSET};
  Pipeline<WEIGHT_STAGES, ExpandStage::BYTES, Config::KEEP_WEIGHTS, false> expanding{
      smem + Config::EXPAND_OFFSET, pixels.barriers + 16 * Config::PIXEL_STAGES};
  Pipeline<WEIGHT_STAGES, ProjectStage::BYTES, Config::KEEP_WEIGHTS, false> projecting{
      smem + Config::PROJECT_OFFSET, expanding.barriers + 16 * WEIGHT_STAGES};
  Pipeline<Config::HIDDEN_STAGES, Hidden::Stage::BYTES, false, false> staging{smem + Config::HIDDEN_OFFSET,
                                                                              projecting.barriers + 16 * WEIGHT_STAGES};

  DEVICE void run() {
    Pdl<Config>::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const int warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == 0) Team::set_up(pixels, params.x_map);
    if (warp == 1) Team::set_up(expanding, params.expand_map);
    if (warp == 2) Team::set_up(projecting, params.project_map);
    if constexpr (Config::STORES_HIDDEN) {
      if (warp == 3) Team::set_up(staging, params.hidden_map);
    }
    ptx::sync_block();  // the mbarriers are initialised

    if (warp < Team::WARPS) {
      Team::take_registers();
      consume(warp);
    } else {
      Team::give_registers();
      if (ptx::elect_one()) produce(warp - Team::WARPS);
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
      Pdl<Config>::wait();
      each_tile([&](int pixel) { PixelStage::load(pixels, params.x_map, {0, pixel}); });
    } else if (producer == 1) {
      each_chunk<Config::KEEP_WEIGHTS>(
          [&](int, int channel) { ExpandStage::load(expanding, params.expand_map, {0, channel}); });
    } else if (producer == 2) {
      each_chunk<Config::KEEP_WEIGHTS>(
          [&](int, int channel) { ProjectStage::load(projecting, params.project_map, {channel}); });
    } else if constexpr (Config::RESIDUAL >= 0) {
      Pdl<Config>::wait();
      each_chunk<false>(
          [&](int pixel, int channel) { Hidden::Stage::load(staging, params.residual_map, {channel, pixel}); });
    }
  }

  DEVICE void consume(int warp) {
    const int warpgroup = warp / 4;
    Pdl<Config>::wait();
    Team::begin_turns(warpgroup);
    each_tile([&](int pixel) {
      Results results = {};
      compute(warp, pixel + 16 * warp, results);
      store_result<Config, Epilogue>(params, pixel + 16 * warp, results);
    });
    Team::end_turns(warpgroup);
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
    Team::await_turn(warpgroup);
    issue_expansion(warpgroup, hidden);
    Team::pass_turn(warpgroup);
    await_product<0>(hidden, expanding);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS - 1; ++chunk) {
      activate(warp, first_pixel, chunk, hidden, packed);
      expanding.consumer_wait();
      Team::await_turn(warpgroup);
      issue_projection(packed, results);
      if constexpr (!Config::ISSUES_TOGETHER) await_product<0>(results, projecting);
      issue_expansion(warpgroup, hidden);
      Team::pass_turn(warpgroup);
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
    char* const rows = ptx::shared_memory() + (staging.data() - smem) + 16 * 128 * warp;
    if constexpr (Config::RESIDUAL >= 0) staging.consumer_wait();
    Hidden::activate(params, chunk * TILE_HIDDEN, rows, hidden, packed);
    if constexpr (Config::STORES_HIDDEN) Hidden::store(params, first_pixel, chunk * TILE_HIDDEN, rows, packed);
    projecting.consumer_wait();
  }

  // Waits until TMA has read the warp's rows. Without a residual there is no producer, and nothing else writes them.
  DEVICE void release_staging() {
    if constexpr (Config::STORES_HIDDEN) {
      if (threadIdx.x % 32 == 0) ptx::tma_store_wait<0>();
      if constexpr (Config::RESIDUAL >= 0) staging.consumer_release();
      else ptx::sync_warp();
      staging.advance();
    }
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
