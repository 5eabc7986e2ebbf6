// The mainloop of the stem, depthwise and banded families, which keep weights in shared memory while patches pass by.
//
// A block owns one channel tile: TILE_G groups, or some of the filters of one group. It loads their weights once, and
// then computes one output tile after another. A patch is channels-last in shared memory, whatever the input's strides.
// One patch serves all the phases of a transposed convolution, each of which has its own weights.
//
// In wgrad, a block keeps the channel tile's accumulators where fprop keeps weights, and a tile of the output's
// gradient arrives with each patch. Each block writes one split of split-K.
//
// Config:
//   TILE_G, CHANNEL_TILES: the groups in a channel tile, and the number of channel tiles.
//   Patch, Gradients: the layouts (see smem_tile.cuh) of a patch and, in wgrad, of a tile of the gradient.
//   STAGES: with 2, the next patch arrives during the work on this one. With 1, other blocks fill that gap.
//   STAGES_OFFSET, STAGE_BYTES: where the stages begin in shared memory, after the weights, and the size of one.
//   GRADIENTS_OFFSET: where the gradients begin within a stage, after the patch.
//   FIXED_WEIGHT: whether no launch writes the weight, so that it can be loaded before the PDL wait.
//   TILE_FILTERS: in wgrad, the filters of a channel tile.
//   PARTS: in wgrad, the sets of threads that divide a tile's pixels. Each set has accumulators of its own.
//   RAGGED: in wgrad, whether a thread's pixels can overhang the output.
//
// A TileOp does the arithmetic, for one plane of a tile at a time. It is constructed from the parameters and the index
// of its channel tile.
//     int first_channel() const;
// For fprop and dgrad:
//     void load_weights(char* weights) const;
//     void compute(const char* weights, const char* patch, int image, const OutputTile&) const;     and stores
// For wgrad:
//     int first_filter() const, filters() const;
//     void compute(const char* gradients, const char* patch, const OutputTile&);
//     void each_accumulator(visit) const;              calls visit(part, filter, tap, channel, value)
#include "core/pdl.cuh"
#include "direct/smem_tile.cuh"

template <class Config, class TileOp>
DEVICE void load_stage(const typename Config::Params& params, const TileOp& op, char* stage, int index) {
  index = in_order(params, index, params.tiles);
  const auto tile = OutputTile<Config>::take(params, index);
  if constexpr (Config::WGRAD) {
    Config::Gradients::template load<Config>(
        params, stage + Config::GRADIENTS_OFFSET, params.f, index, op.first_filter(),
        [&](int k) { return tile.output_plane(params, params.f, k); },
        [&](int i) { return tile.output_row(params, params.f, i); },
        [&](int j) { return tile.output_column(params, params.f, j); });
  }
  Config::Patch::load_patch(params, stage, index, op.first_channel(), tile);
}

// The offset, within its filter, of the weight for channel `c` at a tap of one phase.
template <class Config>
DEVICE PartialOffset<Config> weight_at(const typename Config::Params& params, u32 phase_index, Tap<Config> tap, int c,
                                       bool valid = true) {
  using Offset = PartialOffset<Config>;
  const auto phase = Phase<Config>::at(phase_index);
  return Offset::at(phase.weight(tap).r, params.f.h) + Offset::at(phase.weight(tap).s, params.f.w) +
         Offset::at(phase.weight(tap).t, depth_stride(params.f)) + Offset::at(c, params.f.c, valid && phase.has(tap));
}

// Calls `visit(t, windows)` for each plane t of a phase's filter. `windows` is where that plane's taps begin in the
// patch.
template <class Config, class Visit>
DEVICE void each_filter_plane(const Phase<Config>& phase, const char* corner, Visit visit) {
  using Patch = typename Config::Patch;
  const char* const windows = corner + phase.h.shift * Patch::ROW_BYTES + phase.w.shift * Patch::PIXEL_BYTES;
  if constexpr (Config::RANK == 2) {
    visit(0, windows);
  } else {
#pragma unroll 1
    for (int t = 0; t < phase.d.taps; ++t) visit(t, windows + (phase.d.shift + t) * Patch::PLANE_BYTES);
  }
}

// Channel tiles vary fastest in the grid, so blocks that run at the same time read the same pixels.
template <class Config, class TileOp>
DEVICE void mainloop(const typename Config::Params& params, TileOp& op) {
  const int step = gridDim.x / Config::CHANNEL_TILES;
  char *const weights = ptx::shared_memory(), *const stages = weights + Config::STAGES_OFFSET;
  if constexpr (Config::FIXED_WEIGHT) {
    Pdl<Config>::launch_dependents();
    op.load_weights(weights);
    Pdl<Config>::wait();
  } else {
    Pdl<Config>::prefetch_and_sync(params);
  }

  int index = blockIdx.x / Config::CHANNEL_TILES;
  load_stage<Config>(params, op, stages, index);
  if constexpr (!Config::FIXED_WEIGHT && !Config::WGRAD) op.load_weights(weights);
#pragma unroll 1
  for (int stage = 0;; stage ^= Config::STAGES - 1) {
    wait_for_copies<Config>();  // this patch has arrived, and no thread still reads the other stage
    const int next = index + step;
    char* const next_stage = stages + (stage ^ Config::STAGES - 1) * Config::STAGE_BYTES;
    if (Config::STAGES == 2 && next < params.tiles) load_stage<Config>(params, op, next_stage, next);
    int image = in_order(params, index, params.tiles);
    const auto tile = OutputTile<Config>::take(params, image);
    const char* const patch = stages + stage * Config::STAGE_BYTES;
    tile.each_plane(params, [&](const OutputTile<Config>& plane, int k) {
      const char* const windows = patch + k * Config::STEP_D * Config::Patch::PLANE_BYTES;
      if constexpr (Config::WGRAD) {
        op.compute(patch + Config::GRADIENTS_OFFSET + k * Config::Gradients::PLANE_BYTES, windows, plane);
      } else {
        op.compute(weights, windows, image, plane);
      }
    });
    if (next >= params.tiles) return;
    if constexpr (Config::STAGES == 1) {
      ptx::sync_block();  // no thread still reads the patch
      load_stage<Config>(params, op, next_stage, next);
    }
    index = next;
  }
}

template <class Config, class TileOp>
DEVICE void direct_fprop(const typename Config::Params& params) {
  const TileOp op{params, blockIdx.x % Config::CHANNEL_TILES};
  mainloop<Config>(params, op);
}

// After the mainloop, each part writes its accumulators over the stages, in the layout of the result. Then all threads
// add the parts, in a fixed order, and store this block's split.
template <class Config, class TileOp>
DEVICE void direct_wgrad(const typename Config::Params& params) {
  using Accumulator = typename Config::Accumulator;
  constexpr int PART_SIZE = Config::TILE_FILTERS * Config::K, WIDTH = math::gcd(Config::K, 16 / sizeof(Accumulator));
  TileOp op{params, blockIdx.x % Config::CHANNEL_TILES};
  mainloop<Config>(params, op);

  Accumulator* const parts = reinterpret_cast<Accumulator*>(ptx::shared_memory());
  ptx::sync_block();  // no thread still reads a stage
  op.each_accumulator([&](int part, int filter, Tap<Config> tap, int c, Accumulator value) {
    parts[part * PART_SIZE + filter * Config::K + tap.weight().index() * Config::C + c] = value;
  });
  ptx::sync_block();

  Accumulator* const split = static_cast<Accumulator*>(params.y.data) +
                             blockIdx.x / Config::CHANNEL_TILES * params.y.n + op.first_filter() * params.y.w;
#pragma unroll 2
  for (int i = threadIdx.x * WIDTH; i < op.filters() * Config::K; i += Config::THREADS * WIDTH) {
    auto reduced = Vec<Accumulator, WIDTH>::load(parts + i);
#pragma unroll 8
    for (int part = 1; part < Config::PARTS; ++part) {
      const auto partial = Vec<Accumulator, WIDTH>::load(parts + part * PART_SIZE + i);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) reduced.words[j] += partial.words[j];
    }
    reduced.store(split + i);
  }
}
