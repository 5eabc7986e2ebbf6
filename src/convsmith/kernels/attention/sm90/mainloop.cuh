// The wgmma family of attention: a warp-specialised, persistent kernel for Hopper, on the plan of FlashAttention-3.
//
//   producer (1 thread) --TMA--> pipelines of queries, keys and values --> consumer warpgroups, 64 queries each
//
// The exponentials take as long as the two products at a width of 64, so the aim is to run both at once. A consumer
// issues the scores of the next keys together with the product of the previous weights and values, and computes the
// next softmax while the second of those runs. The weights go to wgmma straight from registers. In the ping-pong
// schedule, the consumers also take turns to issue, so that the products of one run during the softmax of another.
//
// Config:
//   KEY_ROW_BYTES, VALUE_ROW_BYTES: the swizzled row of a TMA box. A wider operand is made of several boxes.
//   QUERY_STAGES, KEY_STAGES: the depth of the pipelines. That of the values is as deep as that of the keys.
//   KEY_OFFSET, VALUE_OFFSET, STAGING_OFFSET, BARRIER_OFFSET: where each begins in shared memory, after the queries.
//   QUERY_AXIS, KEY_AXIS, VALUE_AXIS: which axis of each tensor map counts the tokens.
// Params:
//   query_map, key_map, value_map: the tensor maps. Axis 0 runs along a row, and the two other axes choose the head.
//     A head's coordinates on those two follow the offsets of the arrays in its Point.
#include "attention/softmax.cuh"
#include "attention/store.cuh"
#include "gemm/sm90/back_to_back.cuh"

template <class Config>
struct WarpSpecialisedAttention {
  using Element = typename Config::Element;
  using Tile = AttentionTile<Config>;
  using Warpgroups = Consumers<Config>;
  static constexpr int TILE_KEYS = Config::TILE_KEYS;
  using QueryStage = BoxedStage<Config::TILE_QUERIES, Config::WIDTH, Config::KEY_ROW_BYTES>;
  using KeyStage = BoxedStage<TILE_KEYS, Config::WIDTH, Config::KEY_ROW_BYTES>;
  using ValueStage = BoxedStage<TILE_KEYS, Config::TILE_VALUES, Config::VALUE_ROW_BYTES>;
  using Scores = f32[TILE_KEYS / 2];
  using Weights = u32[TILE_KEYS / 16][4];
  using Results = f32[Config::TILE_VALUES / 2];

  const typename Config::Params& params;
  const u32 smem = ptx::shared_address(ptx::shared_memory());
  Pipeline<Config::QUERY_STAGES, QueryStage::BYTES, false> queries{smem, smem + Config::BARRIER_OFFSET};
  Pipeline<Config::KEY_STAGES, KeyStage::BYTES, false> keys{smem + Config::KEY_OFFSET,
                                                            queries.barriers + 16 * Config::QUERY_STAGES};
  Pipeline<Config::KEY_STAGES, ValueStage::BYTES, false> values{smem + Config::VALUE_OFFSET,
                                                                keys.barriers + 16 * Config::KEY_STAGES};

  DEVICE void run() {
    Pdl<Config>::launch_dependents();
    // The shuffle tells the compiler that a warp agrees on its role, which keeps descriptors in uniform registers.
    const int warp = ptx::shuffle(threadIdx.x / 32, 0);
    if (warp == 0) Warpgroups::set_up(queries, params.query_map);
    if (warp == 1) Warpgroups::set_up(keys, params.key_map);
    if (warp == 2) Warpgroups::set_up(values, params.value_map);
    ptx::sync_block();  // the mbarriers are initialised

    if (warp < Warpgroups::WARPS) {
      Warpgroups::take_registers();
      consume(warp);
    } else {
      Warpgroups::give_registers();
      if (warp == Warpgroups::WARPS && ptx::elect_one()) produce();
    }
  }

 private:
  template <class Stage, int TOKEN_AXIS, class AnyPipeline, class Offset>
  static DEVICE void load(AnyPipeline& pipeline, const TensorMap& map, const Offset* head, int token, int column) {
    const auto at = [&](int axis) { return axis == TOKEN_AXIS ? token : int(head[axis - 1 - (axis > TOKEN_AXIS)]); };
    Stage::load(pipeline, map, {column, at(1), at(2), at(3)});
  }

  // Loads in the order of use. The first keys go before the queries, whose stage is freed later than theirs.
  DEVICE void produce() {
    Pdl<Config>::wait();
#pragma unroll 1
    for (int index = blockIdx.x; index < params.tiles; index += gridDim.x) {
      const Tile tile = Tile::at(params, index);
      const auto* const head = tile.head.offsets + Config::ARRAYS - 6;
      int key = (tile.key_tiles - 1) * TILE_KEYS;
      load<KeyStage, Config::KEY_AXIS>(keys, params.key_map, head + 2, key, 0);
      load<QueryStage, Config::QUERY_AXIS>(queries, params.query_map, head, tile.first_query, 0);
#pragma unroll 1
      for (; key >= 0; key -= TILE_KEYS) {
        if (key > 0) load<KeyStage, Config::KEY_AXIS>(keys, params.key_map, head + 2, key - TILE_KEYS, 0);
        load<ValueStage, Config::VALUE_AXIS>(values, params.value_map, head + 4, key, tile.first_column);
      }
    }
  }

  DEVICE void consume(int warp) {
    const int warpgroup = warp / 4;
    Pdl<Config>::wait();
    Warpgroups::begin_turns(warpgroup);
#pragma unroll 1
    for (int index = blockIdx.x; index < params.tiles; index += gridDim.x) {
      const Tile tile = Tile::at(params, index);
      const int first_query = tile.first_query + 16 * warp;
      Results results = {};
      attend(tile, warpgroup, first_query, results);
      store_result(params, tile, first_query, results, ptx::shared_memory() + Config::STAGING_OFFSET);
    }
    Warpgroups::end_turns(warpgroup);
  }

  DEVICE void attend(const Tile& tile, int warpgroup, int first_query, Results& results) {
    OnlineSoftmax<Config> softmax;
    Scores scores;
    Weights weights;
    int first_key = (tile.key_tiles - 1) * TILE_KEYS;
    if constexpr (PTXAS_NEEDS_ZEROED_ACCUMULATORS) {
#pragma unroll
      for (f32& score : scores) score = 0;
    }

    queries.consumer_wait();
    keys.consumer_wait();
    Warpgroups::await_turn(warpgroup);
    issue_scores(warpgroup, scores);
    Warpgroups::pass_turn(warpgroup);
    await_product<0>(scores, keys);
    softmax.template update<true>(params, tile, first_query, first_key, scores);
    pack_fragment<Element>(scores, weights);
    if (first_key > 0) keys.consumer_wait();

#pragma unroll 1
    while (first_key > 0) {
      first_key -= TILE_KEYS;
      Warpgroups::await_turn(warpgroup);
      issue_scores(warpgroup, scores);
      issue_values(weights, results);
      Warpgroups::pass_turn(warpgroup);
      await_product<1>(scores, keys);
      softmax.template update<false>(params, tile, first_query, first_key, scores);
      pin(scores);
      // ptxas would move the wait for the values' product above the softmax, but it moves nothing past this loop.
      if (first_key > 0) keys.consumer_wait();
      await_product<0>(results, values);
      softmax.rescale(results);
      pack_fragment<Element>(scores, weights);
    }

    queries.consumer_release();
    queries.advance();
    issue_values(weights, results);
    softmax.finish();
    await_product<0>(results, values);
    softmax.rescale(results);
  }

  DEVICE void issue_scores(int warpgroup, Scores& scores) const {
    const u64 a = QueryStage::along_rows(queries.data(), 64 * warpgroup), b = KeyStage::along_rows(keys.data(), 0);
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < ceil_div(Config::WIDTH, 16); ++k_block) {
      ptx::wgmma<Element, Element, TILE_KEYS, false, false>(scores, a + QueryStage::step_along(k_block),
                                                            b + KeyStage::step_along(k_block), k_block > 0);
    }
    ptx::wgmma_commit();
  }

  DEVICE void issue_values(Weights& weights, Results& results) const {
    const u64 b = ValueStage::across_rows(values.data());
    values.consumer_wait();
    pin(results);
#pragma unroll
    for (auto& k_block : weights) pin(k_block);
    ptx::wgmma_fence();
#pragma unroll
    for (int k_block = 0; k_block < TILE_KEYS / 16; ++k_block) {
      ptx::wgmma_from_registers<Element, Element, Config::TILE_VALUES, true>(results, weights[k_block],
                                                                             b + ValueStage::step_across(k_block));
    }
    ptx::wgmma_commit();
  }
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  WarpSpecialisedAttention<Config>{params}.run();
}
