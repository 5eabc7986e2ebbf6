// The resample family: pooling, resizing, padding and gathering, all from index tables of the inputs that outputs read.
//
// A thread's run lies along an axis that is not resampled, so all its elements have the same taps. In the iteration
// space, a table is one more array, which moves only along its own axis. The input has a stride of zero along that
// axis, and the taps move it.
//
// Config:
//   Input, Result: the Array of each.
//   Outer, Inner: the IndexTable of each resampled axis.
//   Index: the type of the tables' indices.
//   COMBINE: how the taps are combined, as ResampleProblem describes. `scalars[0]` is the initial value.
//   Choices: for `route`, the Array of the tap that each input chose.
//   UNROLLED: whether the loops over the taps are unrolled.
//   FIXED_TABLES: whether no launch writes the tables, so that they can be read before the PDL wait.
// Params:
//   lengths, steps: the input's size and stride along each resampled axis.
//   choice_steps: for `route`, the strides of the choices along those axes.
#include "elementwise/indexing.cuh"

enum class Combine { copy, maximum, sum, argmax, route };

// INDICES and WEIGHTS say which arrays of the launch hold the table; 0 means that one is absent. A table with a
// DILATION is a pool's: it holds only each window's first tap, and one weight for all its taps.
template <int INDICES_, int WEIGHTS_, int TAPS_, int DILATION_>
struct IndexTable {
  static constexpr int INDICES = INDICES_, WEIGHTS = WEIGHTS_, TAPS = TAPS_, DILATION = DILATION_;
};

// One output's row of a table. A short row is read at once, so that all loads of the input can be in flight together.
template <class Config, class Table, int AXIS>
struct Taps {
  using Compute = typename Config::Compute;
  using Offset = typename Config::Offset;
  struct Tap {
    Offset offset, choice_offset;
    Compute weight;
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
    Tap tap{0, 0, Config::COMBINE != Combine::route, true};
    const int column = Table::DILATION > 0 ? 0 : t;
    if constexpr (Table::INDICES > 0) {
      using Index = typename Config::Index;
      const Index index =
          point.in(params, Array<Table::INDICES, Index, 1, false>{})[column] + Index(t) * Table::DILATION;
      tap.inside = index >= 0 && index < params.lengths[AXIS];
      tap.offset = tap.inside ? Offset(index) * Offset(params.steps[AXIS]) : 0;
      if constexpr (Config::COMBINE == Combine::route)
        tap.choice_offset = tap.inside ? Offset(index) * Offset(params.choice_steps[AXIS]) : 0;
    }
    if constexpr (Table::WEIGHTS > 0) tap.weight = point.in(params, Array<Table::WEIGHTS, Compute, 1, false>{})[column];
    return tap;
  }
};

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  using Count = typename Config::Count;
  using Input = typename Config::Input;
  using Result = typename Config::Result;
  using Outer = typename Config::Outer;
  using Inner = typename Config::Inner;
  const auto index = Count(in_order(params, blockIdx.x, gridDim.x)) * Config::THREADS + threadIdx.x;
  const auto point = Point<Config>{}.template moved<0, Config::RANK>(params, math::min<Count>(index, params.tiles - 1));
  Taps<Config, Outer, 0> outer{params, point};
  Taps<Config, Inner, 1> inner{params, point};
  if constexpr (!Config::FIXED_TABLES) Pdl<Config>::sync();
  outer.fetch();
  inner.fetch();
  if constexpr (Config::FIXED_TABLES) Pdl<Config>::sync();

  Compute values[Config::RUN];
  Compute choices[Config::RUN];
#pragma unroll
  for (int j = 0; j < Config::RUN; ++j) values[j] = params.scalars[0], choices[j] = -1;
#pragma unroll(Config::UNROLLED ? Outer::TAPS : 1)
  for (int r = 0; r < Outer::TAPS; ++r) {
    const auto row = outer[r];
#pragma unroll(Config::UNROLLED ? Inner::TAPS : 4)
    for (int s = 0; s < Inner::TAPS; ++s) {
      const auto column = inner[s];
      const Compute weight = row.weight * column.weight;
      const bool inside = row.inside && column.inside;
      if constexpr (Config::COMBINE == Combine::route) {
        using Choices = typename Config::Choices;
        load_run<Config::RUN, Compute>(
            Choices{}, point.in(params, Choices{}) + (row.choice_offset + column.choice_offset),
            params.tile_strides[Choices::INDEX], [&](int j, Compute choice) { choices[j] = choice; });
      }
      const auto combine = [&](int j, Compute value) {
        if constexpr (Config::COMBINE == Combine::route)
          value = choices[j] == row.weight + column.weight ? values[j] + value : values[j];
        if constexpr (Config::COMBINE == Combine::argmax) {
          if (!(inside && (choices[j] < 0 || value > values[j] || value != value))) return;
          choices[j] = r * Inner::TAPS + s;
        }
        if constexpr (Config::COMBINE == Combine::sum) value = ptx::fma(weight, value, values[j]);
        if constexpr (Config::COMBINE == Combine::maximum) value = ptx::maximum(value, values[j]);
        if (inside) values[j] = value;
      };
      // A tap outside the input reads its first element instead. A branch would keep the loads from overlapping.
      load_run<Config::RUN, Compute>(Input{}, point.in(params, Input{}) + (row.offset + column.offset),
                                     params.tile_strides[1], combine);
    }
  }
  const auto& results = Config::COMBINE == Combine::argmax ? choices : values;
  if (index < params.tiles) store_run(Result{}, point.in(params, Result{}), params.tile_strides[0], results);
}
