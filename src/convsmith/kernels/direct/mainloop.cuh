// The outline of the kernels that keep a few filters in shared memory, and pass patches of the input by them.
//
// A block owns a slab: TILE_G groups, or some of the filters of one. It loads their weights once, then visits
// rectangles. A patch is channels-last whatever the input's strides, and each of its elements is loaded once. With two
// STAGES the next patch arrives during the work on this one; with one, other blocks fill that gap.
//
// A transposed convolution's patch serves all its phases, each with a table of weights of its own.
// For wgrad the block keeps the slab's sums in place of its weights, and a rectangle of the result's gradient arrives
// with each patch.
#include "core/pdl.cuh"
#include "direct/smem_tile.cuh"

template <class Config, class Worker>
DEVICE void load_stage(const typename Config::Params& params, const Worker& worker, char* stage, int index) {
  index = in_order(params, index, params.tiles);
  const auto rectangle = Rectangle<Config>::split(params, index);
  if constexpr (Config::WGRAD) {
    Config::Gradients::template load<Config>(
        params, stage + Config::GRADIENTS, params.f, index, worker.first_filter(),
        [&](int i) { return rectangle.own_row(params, params.f, i); },
        [&](int j) { return rectangle.own_column(params, params.f, j); });
  }
  Config::Patch::load_patch(params, stage, index, worker.first_channel(), rectangle);
}

// A weight of one of the phases, within its filter.
template <class Config>
DEVICE Line<Config> weight_at(const typename Config::Params& params, u32 phase_index, Tap<Config> tap, int c,
                              bool exists = true) {
  const auto phase = Phase<Config>::at(phase_index);
  return Line<Config>::at(phase.weight(tap).r, params.f.h) + Line<Config>::at(phase.weight(tap).s, params.f.w) +
         Line<Config>::at(c, params.f.c, exists && phase.has(tap));
}

// A Worker is made from the parameters and its slab. It has `first_channel` and `compute`, and either `load_weights`,
// or `first_filter`, `filters` and `lay_sums`.
template <class Config, class Worker>
DEVICE void walk_patches(const typename Config::Params& params, Worker& worker) {
  const int step = gridDim.x / Config::SLABS;
  char *const weights = ptx::shared_memory(), *const stages = weights + Config::PATCHES;
  if constexpr (Config::FIXED_WEIGHT) {  // no launch writes them, so they need not wait
    if constexpr (Config::DEPENDENT) ptx::launch_dependents();
    worker.load_weights(weights);
    if constexpr (Config::DEPENDENT) ptx::wait_for_earlier_grids();
  } else {
    await_earlier_grids<Config>(params);
  }

  int index = blockIdx.x / Config::SLABS;
  load_stage<Config>(params, worker, stages, index);
  if constexpr (!Config::FIXED_WEIGHT && !Config::WGRAD) worker.load_weights(weights);
#pragma unroll 1
  for (int stage = 0;; stage ^= Config::STAGES - 1) {
    await_tables<Config>();  // this patch has landed, and no thread still reads the other
    const int next = index + step;
    char* const vacant = stages + (stage ^ Config::STAGES - 1) * Config::STAGE_BYTES;
    if (Config::STAGES == 2 && next < params.tiles) load_stage<Config>(params, worker, vacant, next);
    int image = in_order(params, index, params.tiles);
    const auto rectangle = Rectangle<Config>::split(params, image);
    const char* const patch = stages + stage * Config::STAGE_BYTES;
    if constexpr (Config::WGRAD) worker.compute(patch + Config::GRADIENTS, patch, rectangle);
    else worker.compute(weights, patch, image, rectangle);
    if (next >= params.tiles) return;
    if constexpr (Config::STAGES == 1) {
      ptx::sync_block();  // no thread still reads the patch
      load_stage<Config>(params, worker, vacant, next);
    }
    index = next;
  }
}

// Slabs vary fastest, so blocks that run together read the same pixels.
template <class Config, class Worker>
DEVICE void convolve_patches(const typename Config::Params& params) {
  const Worker worker{params, blockIdx.x % Config::SLABS};
  walk_patches<Config>(params, worker);
}

// The threads form PARTS that each sum some of the pixels. Each part lays its sums over the spent stages as they lie in
// the slab's rows of the result, and all threads add the parts up, in order, into this block's share.
template <class Config, class Worker>
DEVICE void sum_patches(const typename Config::Params& params) {
  using Sum = typename Config::Sum;
  constexpr int SLAB = Config::SLAB_FILTERS * Config::K, WIDTH = common_divisor(Config::K, 16 / sizeof(Sum));
  Worker worker{params, blockIdx.x % Config::SLABS};
  walk_patches<Config>(params, worker);

  Sum* const parts = reinterpret_cast<Sum*>(ptx::shared_memory());
  ptx::sync_block();  // no thread still reads a stage
  worker.lay_sums([&](int part, int filter, Tap<Config> tap, int c, Sum sum) {
    parts[part * SLAB + filter * Config::K + (tap.weight().r * Config::S + tap.weight().s) * Config::C + c] = sum;
  });
  ptx::sync_block();

  Sum* const share =
      static_cast<Sum*>(params.y.data) + blockIdx.x / Config::SLABS * params.y.n + worker.first_filter() * params.y.w;
#pragma unroll 2
  for (int i = threadIdx.x * WIDTH; i < worker.filters() * Config::K; i += Config::THREADS * WIDTH) {
    auto total = Pack<Sum, WIDTH>::load(parts + i);
#pragma unroll 8
    for (int part = 1; part < Config::PARTS; ++part) {
      const auto more = Pack<Sum, WIDTH>::load(parts + part * SLAB + i);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) total.words[j] += more.words[j];
    }
    total.store(share + i);
  }
}
