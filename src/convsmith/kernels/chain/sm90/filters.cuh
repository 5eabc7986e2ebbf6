// A stage of one layer's weight, and the order of the filters in it.
//
// wgmma gives a lane two adjacent columns of every eight. In 16 bits those are one word of the layer's result, which is
// what the next product's A fragment and a store both need. A word of 8-bit results has four adjacent filters. So the
// first half of the stage then takes filters 0 and 1 of every four, and the second half takes filters 2 and 3.
//
// Config:
//   Weight: the type of all the weights.
#include "gemm/sm90/back_to_back.cuh"

template <class Config, int FILTERS, int TERMS, int ROW_BYTES>
struct FilterStage : BoxedStage<FILTERS, TERMS, ROW_BYTES, sizeof(typename Config::Weight)> {
  using Boxes = BoxedStage<FILTERS, TERMS, ROW_BYTES, sizeof(typename Config::Weight)>;

  // In 8 bits, the map's last three axes split a filter's index into its lowest bit, its next bit, and the rest.
  template <class AnyPipeline>
  static DEVICE void load(AnyPipeline& pipeline, const TensorMap& map, int term, int filter) {
    if constexpr (sizeof(typename Config::Weight) == 2) {
      Boxes::load(pipeline, map, {term, filter});
    } else {
      pipeline.producer_acquire(Boxes::BYTES);
#pragma unroll
      for (int i = 0; i < 2 * Boxes::BOXES; ++i) {
        ptx::tma_load(pipeline.data() + i * Boxes::BOX_BYTES / 2, map, pipeline.full(),
                      {term + i / 2 * ROW_BYTES, 0, i % 2, filter / 4});
      }
      pipeline.advance();
    }
  }
};

// Which of a lane's accumulators becomes element j of one of its words of results, in a layer of so many FILTERS. The
// words alternate between the lane's two rows.
template <int FILTERS>
DEVICE constexpr int accumulator_in(int word, int j) {
  return j / 2 * (FILTERS / 4) + 2 * word + j % 2;
}
