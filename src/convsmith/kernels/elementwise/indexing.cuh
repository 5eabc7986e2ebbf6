// Indexing for arrays of any rank and strides that share one iteration space. indexing.py lays that space out.
//
// Config:
//   Compute: the type in which the kernel computes.
//   ARRAYS, RANK: the number of arrays, and of the dimensions that threads count through.
//   RUN: the adjacent elements that one thread takes.
// Params:
//   arrays: their addresses. The results come first.
//   sizes, strides: the size of each dimension, and every array's stride along it.
//   tile_strides: every array's stride along a run, and then along any other dimension that a thread covers alone.
//   scalars: those of the expression.
//
// indexing.py generates the Expression of a pointwise or reduce kernel:
//     static constexpr int RESULTS, OPERANDS, REDUCTIONS;
//     static void each_result(visit), each_operand(visit);     call visit(Array<...>{})
//     static Compute apply(Constant<I>, operands, reduced, scalars);     the input of reduction I, or a later result
//     static Compute combine(Constant<I>, Compute a, Compute b);         the operator of reduction I
#include "core/pdl.cuh"
#include "core/vector.cuh"

// One array of the launch. An access moves WIDTH elements of a run; if WIDTH is 0, the run repeats a single element.
// A TRANSPOSED array is contiguous across a thread's runs, and not along them.
template <int INDEX_, class Element_, int WIDTH_, bool TRANSPOSED_>
struct Array {
  using Element = Element_;
  static constexpr int INDEX = INDEX_, WIDTH = WIDTH_;
  static constexpr bool TRANSPOSED = TRANSPOSED_;
};

// A point of the iteration space, as an offset into each array.
template <class Config>
struct Point {
  using Params = typename Config::Params;
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  static constexpr int ARRAYS = Config::ARRAYS;
  Offset offsets[ARRAYS];

  // `index` counts through the dimensions from FIRST to before END, the first one fastest.
  template <int FIRST, int END>
  DEVICE Point moved(const Params& params, Count index) const {
    Point point = *this;
#pragma unroll
    for (int d = FIRST; d < END; ++d) {
      const Offset steps = d + 1 < END ? params.sizes[d].divmod(index) : index;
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
template <int COUNT, class Compute, class Array, class Offset, class Take>
DEVICE void load_run(Array, const typename Array::Element* first, Offset stride, Take take) {
  constexpr int WIDTH = math::max(Array::WIDTH, 1);
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    const Offset offset = Array::WIDTH == 0 ? 0 : Array::WIDTH == 1 ? i * stride : i;
    const auto vec = Vec<typename Array::Element, WIDTH>::load(first + offset);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) take(i + j, vec.template get<Compute>(j));
  }
}

template <class Array, class Offset, class Compute, int COUNT>
DEVICE void store_run(Array, typename Array::Element* first, Offset stride, const Compute (&values)[COUNT]) {
  constexpr int WIDTH = math::max(Array::WIDTH, 1);
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    Vec<typename Array::Element, WIDTH>::cast(values + i).store(first + (WIDTH == 1 ? i * stride : i));
  }
}
