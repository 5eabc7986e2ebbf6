// The outline of the kernels that keep a few filters in shared memory, and pass patches of the input by them.
//
// A block owns a slab: TILE_G groups, or some of the filters of one. It loads their weights once, then visits
// rectangles. A patch is channels-last whatever the input's strides, and each of its elements is loaded once. With two
// STAGES the next patch arrives during the work on this one; with one, other blocks fill that gap.
#include "prefetch.cuh"
#include "rectangle.cuh"

// A pixel is RUNS runs of RUN_C channels, each filled up to RUN_PITCH with zeros.
template <class Config>
DEVICE void load_patch(const typename Config::Params& params, char* patch, int index, int first_channel) {
  using Element = typename Config::Element;
  constexpr u32 WIDTH = Config::X_VECTOR, CELLS = Config::RUNS * Config::RUN_PITCH / WIDTH;
  index = in_order(params, index, params.tiles);
  const auto rectangle = Rectangle<Config>::split(params, index);
  copy_table<Config, Config::PATCH_H, Config::ROW_BYTES, Config::PATCH_W * CELLS>(
      patch, static_cast<const Element*>(params.x.data), Pack<Element, WIDTH>{},
      [&](int i) { return rectangle.row(params, i); },
      [&](u32 j) {
        const u32 pixel = Config::X_BY_PIXEL ? j % Config::PATCH_W : j / CELLS;
        const u32 element = (Config::X_BY_PIXEL ? j / Config::PATCH_W : j % CELLS) * WIDTH;
        const u32 c = element % Config::RUN_PITCH;
        const u32 channel = first_channel + element / Config::RUN_PITCH * Config::RUN_C + c;
        const Line<Config> line =
            Line<Config>::at(index, params.x.n) + rectangle.column(params, pixel) +
            Line<Config>::at(channel, WIDTH > 1 ? 1 : params.x.c, c < Config::RUN_C && channel < Config::CHANNELS);
        return Column<Config>{line, u32(pixel * Config::PIXEL_BYTES + element * sizeof(Element))};
      });
}

// A weight, within its filter.
template <class Config>
DEVICE Line<Config> weight_at(const typename Config::Params& params, Tap<Config> tap, int c, bool exists = true) {
  return Line<Config>::at(tap.weight().r, params.f.h) + Line<Config>::at(tap.weight().s, params.f.w) +
         Line<Config>::at(c, params.f.c, exists);
}

// A Worker is made from the parameters and its slab. It has `first_channel`, `load_weights` and `compute`.
template <class Config, class Worker>
DEVICE void walk_patches(const typename Config::Params& params) {
  // Slabs vary fastest, so blocks that run together read the same pixels.
  const Worker worker{params, blockIdx.x % Config::SLABS};
  const int step = gridDim.x / Config::SLABS;
  char *const weights = ptx::shared_memory(), *const patches = weights + Config::PATCHES;
  if constexpr (Config::FIXED_WEIGHT) {  // no launch writes them, so they need not wait
    if constexpr (Config::DEPENDENT) ptx::launch_dependents();
    worker.load_weights(weights);
    if constexpr (Config::DEPENDENT) ptx::wait_for_earlier_grids();
  } else {
    await_earlier_grids<Config>(params);
  }

  int index = blockIdx.x / Config::SLABS;
  load_patch<Config>(params, patches, index, worker.first_channel());
  if constexpr (!Config::FIXED_WEIGHT) worker.load_weights(weights);
#pragma unroll 1
  for (int stage = 0;; stage ^= Config::STAGES - 1) {
    await_tables<Config>();  // this patch has landed, and no thread still reads the other
    const int next = index + step;
    char* const vacant = patches + (stage ^ Config::STAGES - 1) * Config::PATCH_BYTES;
    if (Config::STAGES == 2 && next < params.tiles) load_patch<Config>(params, vacant, next, worker.first_channel());
    int image = in_order(params, index, params.tiles);
    const auto rectangle = Rectangle<Config>::split(params, image);
    worker.compute(weights, patches + stage * Config::PATCH_BYTES, image, rectangle);
    if (next >= params.tiles) return;
    if constexpr (Config::STAGES == 1) {
      ptx::sync_block();  // no thread still reads the patch
      load_patch<Config>(params, vacant, next, worker.first_channel());
    }
    index = next;
  }
}
