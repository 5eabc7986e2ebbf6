// The wgmma_chain family: two pointwise layers in one warp-specialised, persistent kernel for Hopper. They are an MLP,
// or the end of one bottleneck block and the start of the next. A dense layer may lead them, as lead.cuh describes, and
// the second of them may then be absent.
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
//   Element, HiddenElement: the types that the two pointwise layers read. In 8 bits, each may be signed or not.
//   HAS_LEAD, PROJECTS: whether there is a leading layer, and whether there is a second pointwise one.
//   C, C_ROW_BYTES, K_ROW_BYTES: the input's channels; and the swizzled row of a box of the input, and of the result.
//   HIDDEN, TILE_HIDDEN: the channels between the layers, and those of one chunk.
//   HIDDEN_ROW_BYTES: the swizzled row of a box of a chunk.
//   STORES_HIDDEN: whether the hidden values are stored.
//   HAS_HIDDEN_RESIDUAL, HAS_RESIDUAL: whether each layer has an operand that varies by pixel.
//   FIRST_SOURCE_SCALAR: where the scalars of the first layer's epilogue begin.
//   KEEP_WEIGHTS: whether the weights' pipelines hold every chunk, and are loaded once.
//   ISSUES_TOGETHER: whether there are registers to issue a chunk's projection together with the next expansion.
//   PIXEL_STAGES, EXPAND_STAGES, PROJECT_STAGES, HIDDEN_STAGES: the depths of the pipelines.
//   EXPAND_OFFSET, PROJECT_OFFSET, HIDDEN_OFFSET, EXPAND_OPERANDS_OFFSET, OPERANDS_OFFSET, BARRIER_OFFSET: where each
//     begins in shared memory, after the pixels.
// Params:
//   x_map, expand_map, project_map, hidden_residual_map, residual_map: the tensor maps of the matrices that are loaded.
//   hidden_map, y_map: those of the matrices that are stored, whose boxes have 16 rows.
//   source_operands: the arrays that the first layer's epilogue reads.
#include "chain/sm90/lead.cuh"
#include "core/pdl.cuh"

struct LeadFunction;
struct SourceFunction;

template <class Config, class Epilogue, class Function>
struct WarpSpecialisedChain {
  using Element = typename Config::Element;
  using HiddenElement = typename Config::HiddenElement;
  using Weight = typename Config::Weight;
  using Warpgroups = Consumers<Config>;
  using Lead = LeadLayer<Config, LeadFunction>;
  using Hidden = StagedEpilogue<Config, Function, HiddenElement, Config::HIDDEN, Config::TILE_HIDDEN,
                                Config::HIDDEN_ROW_BYTES, Config::EXPAND_OPERANDS_OFFSET, Config::FIRST_SOURCE_SCALAR>;
  using Final = StagedEpilogue<Config, Epilogue, typename Config::Result, Config::K, Config::TILE_N,
                               Config::K_ROW_BYTES, Config::OPERANDS_OFFSET, 0>;
  static constexpr int TILE_M = 64 * Config::WARPGROUPS, TILE_HIDDEN = Config::TILE_HIDDEN;
  static constexpr int CHUNKS = ceil_div(Config::HIDDEN, TILE_HIDDEN), K_BLOCK = 32 / sizeof(Element);
  using PixelStage = BoxedStage<TILE_M, Config::C, Config::C_ROW_BYTES, sizeof(Element)>;
  using ExpandStage = FilterStage<Config, TILE_HIDDEN, Config::C, Config::C_ROW_BYTES>;
  using ProjectStage = FilterStage<Config, Config::TILE_N, TILE_HIDDEN, Config::HIDDEN_ROW_BYTES>;
  using Results = typename Final::Accumulators;
  static constexpr int OPERANDS_BARRIER = 1 + Config::WARPGROUPS;  // after those of the turns
  static constexpr int FIRST_LEAD_BARRIER = OPERANDS_BARRIER + 1;
  // If not, the last pipeline has no producer, and only a warp itself writes its rows of the one stage.
  static constexpr bool PRODUCES_HIDDEN = Config::HAS_HIDDEN_RESIDUAL || (Config::HAS_LEAD && Config::STORES_HIDDEN);

  const typename Config::Params& params;
  const u32 smem = ptx::shared_address(ptx::shared_memory());
  Pipeline<Config::PIXEL_STAGES, math::max(PixelStage::BYTES, Final::Stage::BYTES), false> pixels{
      smem, smem + Config::BARRIER_OFFSET};
  Pipeline<Config::EXPAND_STAGES, ExpandStage::BYTES, Config::KEEP_WEIGHTS> expanding{
      smem + Config::EXPAND_OFFSET, pixels.barriers + 16 * Config::PIXEL_STAGES};
  Pipeline<Config::PROJECT_STAGES, ProjectStage::BYTES, Config::KEEP_WEIGHTS> projecting{
      smem + Config::PROJECT_OFFSET, expanding.barriers + 16 * Config::EXPAND_STAGES};
  Pipeline<Config::HIDDEN_STAGES, Hidden::Stage::BYTES, false> staging{
      smem + Config::HIDDEN_OFFSET, projecting.barriers + 16 * Config::PROJECT_STAGES};

  DEVICE void run() {
    Pdl<Config>::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const int warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == 0) Warpgroups::set_up(pixels, params.x_map);
    if (warp == 1) Warpgroups::set_up(expanding, params.expand_map);
    if constexpr (Config::PROJECTS) {
      if (warp == 2) Warpgroups::set_up(projecting, params.project_map);
    }
    if constexpr (Config::STORES_HIDDEN) {
      if (warp == 3) Warpgroups::set_up(staging, params.hidden_map);
    } else if constexpr (Config::HAS_LEAD) {
      if (warp == 3) Warpgroups::set_up(staging, params.lead_map);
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
  // Calls `visit(first hidden channel)`.
  template <class Visit>
  static DEVICE void each_chunk(Visit visit) {
#pragma unroll 1
    for (int channel = 0; channel < Config::HIDDEN; channel += TILE_HIDDEN) visit(channel);
  }

  // The weights are constants, so their producers do not wait for the previous grid.
  DEVICE void produce(int producer) {
    if (producer == 0) {
      produce_pixels();
    } else if (producer == 1) {
      each_tile<Config::KEEP_WEIGHTS>([&](int) {
        if constexpr (Config::HAS_LEAD) Lead::load_weights(params, expanding);
        each_chunk([&](int channel) { ExpandStage::load(expanding, params.expand_map, 0, channel); });
      });
    } else if (producer == 2) {
      if constexpr (Config::PROJECTS) {
        each_tile<Config::KEEP_WEIGHTS>([&](int) {
          each_chunk([&](int channel) { ProjectStage::load(projecting, params.project_map, channel, 0); });
        });
      }
    } else if constexpr (PRODUCES_HIDDEN || Config::HAS_LEAD) {
      produce_hidden();
    }
  }

  // For a stage that the consumers fill.
  template <class AnyPipeline>
  static DEVICE void hand_over(AnyPipeline& pipeline) {
    pipeline.producer_acquire(0);
    pipeline.advance();
  }

  DEVICE void produce_pixels() {
    if constexpr (Config::PROJECTS) ptx::prefetch_map(params.y_map);
    Pdl<Config>::wait();
    each_tile([&](int pixel) {
      if constexpr (Config::HAS_LEAD) hand_over(pixels);
      else PixelStage::load(pixels, params.x_map, {0, pixel});
      if constexpr (Config::HAS_RESIDUAL) Final::Stage::load(pixels, params.residual_map, {0, pixel});
      else if constexpr (Config::PROJECTS) hand_over(pixels);
    });
  }

  DEVICE void produce_hidden() {
    Pdl<Config>::wait();
    each_tile([&](int pixel) {
      if constexpr (Config::HAS_LEAD) Lead::load_windows(params, staging, pixel);
      each_chunk([&](int channel) {
        if constexpr (Config::HAS_HIDDEN_RESIDUAL)
          Hidden::Stage::load(staging, params.hidden_residual_map, {channel, pixel});
        else if constexpr (PRODUCES_HIDDEN) hand_over(staging);
      });
    });
  }

  // The operands of every layer but the last are constants.
  DEVICE void consume(int warp) {
    const int warpgroup = warp / 4;
    if constexpr (Config::HAS_LEAD) Lead::Epilogue::load_operands(params.lead_operands);
    if constexpr (!Config::PROJECTS) Pdl<Config>::wait();
    Hidden::load_operands(params.source_operands);
    if constexpr (Config::PROJECTS) {
      Pdl<Config>::wait();
      Final::load_operands(params.operands);
    }
    ptx::barrier_sync(OPERANDS_BARRIER, 32 * Warpgroups::WARPS);
    Warpgroups::begin_turns(warpgroup);
    each_tile([&](int pixel) {
      if constexpr (Config::HAS_LEAD) lead(warp);
      if constexpr (Config::PROJECTS) {
        Results results = {};
        compute(warp, pixel + 16 * warp, results);
        store(warp, pixel + 16 * warp, results);
      } else {
        expand_only(warp, pixel + 16 * warp);
      }
    });
    Warpgroups::end_turns(warpgroup);
  }

  DEVICE void lead(int warp) {
    typename Lead::Epilogue::Accumulators acc = {};
    typename Lead::Epilogue::Packed packed;
    Lead::multiply(warp / 4, staging, expanding, acc);
    const typename Lead::Epilogue epilogue{pixels.data(), warp};
    epilogue.apply(params, 0, acc, packed);
    pixels.consumer_wait();
    epilogue.write(packed);
    ptx::barrier_sync(FIRST_LEAD_BARRIER + warp / 4, 128);
  }

  // A chunk's store is awaited after the next chunk's product.
  DEVICE void expand_only(int warp, int first_pixel) {
    typename Hidden::Accumulators hidden = {};
    typename Hidden::Packed packed;
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      expand(warp / 4, hidden);
      if (chunk > 0) release_staging();
      activate(warp, first_pixel, chunk, hidden, packed);
    }
    pixels.consumer_release();
    pixels.advance();
    release_staging();
  }

  DEVICE void expand(int warpgroup, typename Hidden::Accumulators& hidden) {
    expanding.consumer_wait();
    Warpgroups::await_turn(warpgroup);
    issue_expansion(warpgroup, hidden);
    Warpgroups::pass_turn(warpgroup);
    await_product<0>(hidden, expanding);
  }

  DEVICE void compute(int warp, int first_pixel, Results& results) {
    const int warpgroup = warp / 4;
    typename Hidden::Accumulators hidden;
    typename Hidden::Packed packed;
    if constexpr (PTXAS_NEEDS_ZEROED_ACCUMULATORS) {
#pragma unroll
      for (auto& each : hidden) each = 0;
    }

    pixels.consumer_wait();
    expand(warpgroup, hidden);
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
    if constexpr (PRODUCES_HIDDEN) staging.consumer_wait();
    epilogue.apply(params, chunk * TILE_HIDDEN, hidden, packed);
    if constexpr (Config::STORES_HIDDEN) epilogue.store(params.hidden_map, first_pixel, chunk * TILE_HIDDEN, packed);
    if constexpr (Config::PROJECTS) projecting.consumer_wait();
  }

  DEVICE void release_staging() {
    if constexpr (Config::STORES_HIDDEN) Hidden::await_store();
    if constexpr (PRODUCES_HIDDEN) {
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
    for (int k_block = 0; k_block < ceil_div(Config::C, K_BLOCK); ++k_block) {
      ptx::wgmma<Element, Weight, TILE_HIDDEN, false, false>(hidden, a + PixelStage::step_along(k_block),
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
    for (int k_block = 0; k_block < TILE_HIDDEN / K_BLOCK; ++k_block) {
      ptx::wgmma_from_registers<HiddenElement, Weight, Config::TILE_N, false>(results, packed[k_block],
                                                                              b + ProjectStage::step_along(k_block));
    }
    ptx::wgmma_commit();
  }
};

template <class Config, class Epilogue, class Function = SourceFunction>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedChain<Config, Epilogue, Function>{params}.run();
}
