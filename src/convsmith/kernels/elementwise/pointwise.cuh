// The pointwise family: an expression at each point, and so also every copy, cast and change of layout.
//
// A thread takes RUN neighbours along the result's contiguous axis. Where an operand is contiguous along another, it
// takes ROWS such runs along that one, and turns the tile in its registers; the host then orders the threads so that a
// warp's reads and its writes both fill whole sectors. All loads come first, so the result may replace an operand.
#include "elementwise/indexing.cuh"

template <class Config, class Expression>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Sum = typename Config::Sum;
  constexpr int RUN = Config::RUN, ROWS = Config::ROWS;
  const auto index = typename Config::Count(in_order(params, blockIdx.x, gridDim.x)) * Config::THREADS + threadIdx.x;
  const auto point =
      Point<Config>{}.template moved<0, Config::RANK>(params, lesser<typename Config::Count>(index, params.tiles - 1));
  const auto *const along = params.tile_strides, *const across = along + Config::ARRAYS;
  take_turn<Config>();
  if (index >= params.tiles) return;

  Sum operands[ROWS][RUN][Expression::OPERANDS];
  Expression::each_operand([&](auto array) {
    constexpr int A = decltype(array)::INDEX;
    if constexpr (decltype(array)::TURNED) {
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        load_run<ROWS, Sum>(array, point.in(params, array) + j * along[A], across[A],
                            [&](int i, Sum value) { operands[i][j][A - Expression::RESULTS] = value; });
      }
    } else {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        load_run<RUN, Sum>(array, point.in(params, array) + i * across[A], along[A],
                           [&](int j, Sum value) { operands[i][j][A - Expression::RESULTS] = value; });
      }
    }
  });
  Expression::each_result([&](auto array) {
    constexpr int A = decltype(array)::INDEX;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Sum values[RUN];
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        values[j] = Expression::apply(Constant<A>{}, operands[i][j], nullptr, params.numbers);
      store_run(array, point.in(params, array) + i * across[A], along[A], values);
    }
  });
}
