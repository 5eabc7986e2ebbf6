// The gradient of a border that reflects, replicates or wraps. The partial sums cover the padded image; each pixel
// takes its own, and those of the padding that it stood in for.
#include "transforms/partials.cuh"

// Visits the coordinates of an axis, padded by `before` and `after`, that stand for `x`.
template <Padding MODE, class Count, class Visit>
DEVICE void each_alias(Count x, Count size, Count before, Count after, Visit visit) {
  Count low = MODE == Padding::reflect ? -x : x - size, high = MODE == Padding::reflect ? 2 * (size - 1) - x : x + size;
  Count low_end = low + 1, high_end = high + 1;
  if constexpr (MODE == Padding::replicate) {
    low = -before, low_end = x == 0 ? 0 : low;
    high = size, high_end = x == size - 1 ? size + after : size;
  }
  visit(x);
  for (Count i = greater(low, -before); i < lesser<Count>(low_end, 0); ++i) visit(i);
  for (Count i = greater(high, size); i < lesser(high_end, size + after); ++i) visit(i);
}

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Count = typename Config::Count;
  auto finisher = Finisher<Config, Epilogue>::at(params, u64(blockIdx.x) * Config::THREADS + threadIdx.x);
  const Pixel<Config> pixel = finisher.pixel;
  const i64 image = pixel.n * params.x.n;
  each_alias<Config::BORDER, Count>(pixel.p, params.h, params.top, params.bottom, [&](Count h) {
    each_alias<Config::BORDER, Count>(pixel.q, params.w, params.left, params.right, [&](Count w) {
      finisher.add(finisher.partial(image + (h + params.top) * params.x.h + (w + params.left) * params.x.w));
    });
  });
  finisher.finish();
}
