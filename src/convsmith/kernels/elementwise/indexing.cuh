// Arrays of any rank and strides, which share one space of points. kernels/spaces.py lays that space out.
#include "core/vector.cuh"

// One array of the launch. An access moves WIDTH elements of a run; with 0, the run is one element repeated. The runs
// of a TURNED array go across a thread's tile.
template <int INDEX_, class Element_, int WIDTH_, bool TURNED_>
struct Array {
  using Element = Element_;
  static constexpr int INDEX = INDEX_, WIDTH = WIDTH_;
  static constexpr bool TURNED = TURNED_;
};

// A point of the space, as an offset into each array.
template <class Config>
struct Point {
  using Params = typename Config::Params;
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  static constexpr int ARRAYS = Config::ARRAYS;
  Offset offsets[ARRAYS];

  // `index` counts through the dimensions from FIRST to before END, the first fastest.
  template <int FIRST, int END>
  DEVICE Point moved(const Params& params, Count index) const {
    Point point = *this;
#pragma unroll
    for (int d = FIRST; d < END; ++d) {
      const Offset steps = d + 1 < END ? params.sizes[d].split(index) : index;
#pragma unroll
      for (int a = 0; a < ARRAYS; ++a) point.offsets[a] += steps * params.strides[d * ARRAYS + a];
    }
    return point;
  }

  template <class Array>
  DEVICE typename Array::Element* in(const Params& params, Array) const {
    return static_cast<typename Array::Element*>(params.arrays[Array::INDEX]) + offsets[Array::INDEX];
  }
};

// Calls `take(i, value)` for each of COUNT elements that lie `stride` apart.
template <int COUNT, class Sum, class Array, class Offset, class Take>
DEVICE void load_run(Array, const typename Array::Element* first, Offset stride, Take take) {
  constexpr int WIDTH = greater(Array::WIDTH, 1);
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    const auto pack =
        Pack<typename Array::Element, WIDTH>::load(first + (Array::WIDTH == 1 ? i * stride : i * !!Array::WIDTH));
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) take(i + j, pack.template get<Sum>(j));
  }
}

template <class Array, class Offset, class Sum, int COUNT>
DEVICE void store_run(Array, typename Array::Element* first, Offset stride, const Sum (&values)[COUNT]) {
  constexpr int WIDTH = greater(Array::WIDTH, 1);
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    Pack<typename Array::Element, WIDTH>::of(values + i).store(first + (WIDTH == 1 ? i * stride : i));
  }
}

// Lets the next grid set itself up, and waits for the one ahead. Nothing that it writes may be touched before.
template <class Config>
DEVICE void take_turn() {
  if constexpr (Config::DEPENDENT) {
    ptx::launch_dependents();
    ptx::wait_for_earlier_grids();
  }
}
