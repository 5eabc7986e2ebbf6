// Finishes dgrad for padding that reflects, replicates or wraps. The partial accumulators cover the padded image. Each
// pixel adds its own, and those of every padding pixel that was a copy of it.
//
// Config:
//   BORDER: the Padding.
// Params:
//   top, bottom, left, right: the padding on each side of the `h` x `w` result.
//   front, back: at rank 3, the same for its `d` planes.
#include "transforms/partials.cuh"

// Visits every coordinate that reads `x`, on an axis that is padded by `before` and `after`.
template <Padding MODE, class Count, class Visit>
DEVICE void each_alias(Count x, Count size, Count before, Count after, Visit visit) {
  Count low = MODE == Padding::reflect ? -x : x - size, high = MODE == Padding::reflect ? 2 * (size - 1) - x : x + size;
  Count low_end = low + 1, high_end = high + 1;
  if constexpr (MODE == Padding::replicate) {
    low = -before, low_end = x == 0 ? 0 : low;
    high = size, high_end = x == size - 1 ? size + after : size;
  }
  visit(x);
  for (Count i = math::max(low, -before); i < math::min<Count>(low_end, 0); ++i) visit(i);
  for (Count i = math::max(high, size); i < math::min(high_end, size + after); ++i) visit(i);
}

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Count = typename Config::Count;
  auto reducer = PartialReducer<Config, Epilogue>::at(params, u64(blockIdx.x) * Config::THREADS + threadIdx.x);
  const Pixel<Config> pixel = reducer.pixel;
  const auto add_plane = [&](i64 plane) {
    each_alias<Config::BORDER, Count>(pixel.p, params.h, params.top, params.bottom, [&](Count h) {
      each_alias<Config::BORDER, Count>(pixel.q, params.w, params.left, params.right, [&](Count w) {
        reducer.add(reducer.load(plane + (h + params.top) * params.x.h + (w + params.left) * params.x.w));
      });
    });
  };
  const i64 image = pixel.n * params.x.n;
  if constexpr (Config::RANK == 3) {
    each_alias<Config::BORDER, Count>(pixel.z, params.d, params.front, params.back,
                                      [&](Count d) { add_plane(image + (d + params.front) * params.x.d); });
  } else {
    add_plane(image);
  }
  reducer.store();
}
