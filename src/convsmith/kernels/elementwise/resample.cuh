// The resample family: pooling, resizing, padding and gathering, all from tables of which inputs each output reads.
//
// A thread takes RUN neighbours on an axis that is not resampled, so they share their taps. To the space, a table is
// one more array, which moves along its own axis alone; the input stands still along that axis, and the taps move it.
#include "elementwise/indexing.cuh"

enum class Combine { copy, maximum, sum };

// The arrays of one axis's table; 0 for one that is absent. A table with a DILATION is a pool's: it holds only each
// window's first tap, and one weight for all its taps.
template <int INDICES_, int WEIGHTS_, int TAPS_, int DILATION_>
struct Table {
  static constexpr int INDICES = INDICES_, WEIGHTS = WEIGHTS_, TAPS = TAPS_, DILATION = DILATION_;
};

// One output's row of a table. A short row is read at once, so that the loads of the input can all be in flight.
template <class Config, class Table, int AXIS>
struct Taps {
  using Sum = typename Config::Sum;
  using Offset = typename Config::Offset;
  struct Tap {
    Offset offset;
    Sum weight;
    bool inside;
  };
  const typename Config::Params& params;
  const Point<Config>& point;
  Tap held[Config::UNROLLED ? Table::TAPS : 1];

  DEVICE void fetch() {
    if constexpr (Config::UNROLLED) {
#pragma unroll
      for (int t = 0; t < Table::TAPS; ++t) held[t] = read(t);
    }
  }
  DEVICE Tap operator[](int t) const { return Config::UNROLLED ? held[t] : read(t); }

 private:
  DEVICE Tap read(int t) const {
    Tap tap{0, 1, true};
    const int column = Table::DILATION ? 0 : t;
    if constexpr (Table::INDICES) {
      using Index = typename Config::Index;
      const Index index =
          point.in(params, Array<Table::INDICES, Index, 1, false>{})[column] + Index(t) * Table::DILATION;
      tap.inside = index >= 0 && index < params.lengths[AXIS];
      tap.offset = tap.inside ? Offset(index) * Offset(params.steps[AXIS]) : 0;
    }
    if constexpr (Table::WEIGHTS) tap.weight = point.in(params, Array<Table::WEIGHTS, Sum, 1, false>{})[column];
    return tap;
  }
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Sum = typename Config::Sum;
  using Input = typename Config::Input;
  using Result = typename Config::Result;
  using Outer = typename Config::Outer;
  using Inner = typename Config::Inner;
  const auto index = typename Config::Count(in_order(params, blockIdx.x, gridDim.x)) * Config::THREADS + threadIdx.x;
  const auto point =
      Point<Config>{}.template moved<0, Config::RANK>(params, lesser<typename Config::Count>(index, params.tiles - 1));
  Taps<Config, Outer, 0> outer{params, point};
  Taps<Config, Inner, 1> inner{params, point};
  if constexpr (!Config::FIXED_TABLES) take_turn<Config>();
  outer.fetch();
  inner.fetch();
  if constexpr (Config::FIXED_TABLES) take_turn<Config>();

  Sum values[Config::RUN];
#pragma unroll
  for (Sum& value : values) value = params.numbers[0];
#pragma unroll(Config::UNROLLED ? Outer::TAPS : 1)
  for (int r = 0; r < Outer::TAPS; ++r) {
    const auto row = outer[r];
#pragma unroll(Config::UNROLLED ? Inner::TAPS : 4)
    for (int s = 0; s < Inner::TAPS; ++s) {
      const auto column = inner[s];
      const Sum weight = row.weight * column.weight;
      const bool inside = row.inside && column.inside;
      // A tap outside reads the first input instead: a branch would keep the loads from overlapping.
      load_run<Config::RUN, Sum>(Input{}, point.in(params, Input{}) + (row.offset + column.offset),
                                 params.tile_strides[1], [&](int j, Sum value) {
                                   if constexpr (Config::COMBINE == Combine::sum)
                                     value = ptx::fma(weight, value, values[j]);
                                   if constexpr (Config::COMBINE == Combine::maximum)
                                     value = ptx::maximum(value, values[j]);
                                   if (inside) values[j] = value;
                                 });
    }
  }
  if (index < params.tiles) store_run(Result{}, point.in(params, Result{}), params.tile_strides[0], values);
}
