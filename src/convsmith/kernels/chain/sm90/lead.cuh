// A dense layer of any window ahead of the chain, such as a bottleneck block's 3x3. Its results become the pixels that
// the expansion reads, and never leave shared memory.
//
// It has no pipelines of its own. A k-tile's windows fit the stage of a chunk of hidden values, and its weights that
// of the expansion's, so they pass through those two pipelines ahead of each tile's chunks.
//
// Config:
//   Lead: the layer's LeadShape.
// Params:
//   x_map, lead_map: the im2col map of the input, and the map of the weight.
//   lead_operands: the arrays that its epilogue reads. They vary only by channel.
//   p, q, pad_top, pad_left: as in any convolution.
#include "chain/sm90/epilogue.cuh"

// The channels and the window are as in any convolution, and the filters are the chain's C. The last two numbers say
// where the epilogue's operands begin in shared memory, and where its scalars begin.
template <class Input_, int TILE_K_, int C_, int R_, int S_, int STRIDE_H_, int STRIDE_W_, int DILATION_H_,
          int DILATION_W_, int OPERANDS_OFFSET_, int FIRST_SCALAR_>
struct LeadShape {
  using Input = Input_;
  static constexpr int TILE_K = TILE_K_;
  static constexpr int C = C_, R = R_, S = S_, STRIDE_H = STRIDE_H_, STRIDE_W = STRIDE_W_, DILATION_H = DILATION_H_;
  static constexpr int DILATION_W = DILATION_W_, OPERANDS_OFFSET = OPERANDS_OFFSET_, FIRST_SCALAR = FIRST_SCALAR_;
};

template <class Config, class Function>
struct LeadLayer {
  using Params = typename Config::Params;
  using Shape = typename Config::Lead;
  static constexpr int SIZE = sizeof(typename Shape::Input), TILE_K = Shape::TILE_K, ROW_BYTES = SIZE * TILE_K;
  static constexpr int FILTERS = round_up(Config::C, 32 / SIZE), TAPS = Shape::R * Shape::S;
  static constexpr int K_TILES = TAPS * ceil_div(Shape::C, TILE_K);
  using Epilogue = StagedEpilogue<Config, Function, typename Config::Element, Config::C, FILTERS, Config::C_ROW_BYTES,
                                  Shape::OPERANDS_OFFSET, Shape::FIRST_SCALAR>;
  using WindowStage = BoxedStage<64 * Config::WARPGROUPS, TILE_K, ROW_BYTES, SIZE>;
  using WeightStage = FilterStage<Config, FILTERS, TILE_K, ROW_BYTES>;

  template <class Windows>
  static DEVICE void load_windows(const Params& params, Windows& pipeline, int first_pixel) {
    int image = first_pixel;
    const int left = params.q.divmod(image) * Shape::STRIDE_W - params.pad_left;
    const int top = params.p.divmod(image) * Shape::STRIDE_H - params.pad_top;
    each_k_tile([&](int channel, int r, int s) {
      pipeline.producer_acquire(WindowStage::BYTES);
      ptx::tma_load_im2col(pipeline.data(), params.x_map, pipeline.full(), {channel, left, top, image},
                           {u16(s * Shape::DILATION_W), u16(r * Shape::DILATION_H)});
      pipeline.advance();
    });
  }

  // In 8 bits, a k-tile that passes a tap's last channel reads on into the next tap, where the windows are zero.
  template <class Weights>
  static DEVICE void load_weights(const Params& params, Weights& pipeline) {
    each_k_tile([&](int channel, int r, int s) {
      if constexpr (SIZE == 2) WeightStage::Boxes::load(pipeline, params.lead_map, {channel, s, r});
      else WeightStage::load(pipeline, params.lead_map, (r * Shape::S + s) * Shape::C + channel, 0);
    });
  }

  // Keeps one k-tile in flight: each is issued before the previous one is waited for and its stages are released.
  template <class Windows, class Weights>
  static DEVICE void multiply(int warpgroup, Windows& windows, Weights& weights, typename Epilogue::Accumulators& acc) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < K_TILES; ++k_tile, windows.advance(), weights.advance()) {
      const u64 a = WindowStage::along_rows(windows.data(), 64 * warpgroup);
      const u64 b = WeightStage::along_rows(weights.data(), 0);
      windows.consumer_wait();
      weights.consumer_wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int k_block = 0; k_block < ROW_BYTES / 32; ++k_block) {
        const int step = WindowStage::step_along(k_block);
        ptx::wgmma<typename Shape::Input, typename Config::Weight, FILTERS, false, false>(acc, a + step, b + step,
                                                                                          true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (k_tile > 0) windows.consumer_release_previous(), weights.consumer_release_previous();
    }
    ptx::wgmma_wait<0>();
    pin(acc);
    windows.consumer_release_previous(), weights.consumer_release_previous();
  }

 private:
  template <class Visit>
  static DEVICE void each_k_tile(Visit visit) {
#pragma unroll 1
    for (u32 i = 0; i < K_TILES; ++i) visit(i / TAPS * TILE_K, i % TAPS / Shape::S, i % Shape::S);
  }
};
