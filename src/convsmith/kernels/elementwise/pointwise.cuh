// The pointwise family: an expression at each point, and so also every copy, cast and change of layout.
//
// A thread takes a run along the first result's contiguous axis. If an operand is contiguous along another axis, the
// thread takes several runs along that one, and transposes the tile in its registers. The host then orders the threads
// so that a warp's loads and its stores both fill whole sectors. All loads come first, so a result may alias an
// operand.
//
// Config:
//   ROWS: the runs of one thread.
//   SHARED_BY_ROWS: bit i says that array i is the same in all those runs, as a scale for each channel is. It is then
//     loaded once, and what depends only on such arrays is computed once.
#include "elementwise/indexing.cuh"

template <class Config, class Expression>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  using Count = typename Config::Count;
  constexpr int RUN = Config::RUN, ROWS = Config::ROWS;
  const auto index = Count(in_order(params, blockIdx.x, gridDim.x)) * Config::THREADS + threadIdx.x;
  const auto point = Point<Config>{}.template moved<0, Config::RANK>(params, math::min<Count>(index, params.tiles - 1));
  const auto *const along = params.tile_strides, *const across = along + Config::ARRAYS;
  Pdl<Config>::sync();
  if (index >= params.tiles) return;

  Compute operands[ROWS][RUN][Expression::OPERANDS];
  Expression::each_operand([&](auto array) {
    constexpr int A = decltype(array)::INDEX;
    if constexpr (decltype(array)::TRANSPOSED) {
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        load_run<ROWS, Compute>(array, point.in(params, array) + j * along[A], across[A],
                                [&](int i, Compute value) { operands[i][j][A - Expression::RESULTS] = value; });
      }
    } else {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const int row = Config::SHARED_BY_ROWS >> A & 1 ? 0 : i;
        load_run<RUN, Compute>(array, point.in(params, array) + row * across[A], along[A],
                               [&](int j, Compute value) { operands[i][j][A - Expression::RESULTS] = value; });
      }
    }
  });
  Expression::each_result([&](auto array) {
    constexpr int A = decltype(array)::INDEX;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Compute values[RUN];
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        values[j] = Expression::apply(Constant<A>{}, operands[i][j], nullptr, params.scalars);
      }
      store_run(array, point.in(params, array) + i * across[A], along[A], values);
    }
  });
}
