// The reduce family: an expression with totals along rows, such as a mean, a softmax or a whole layer norm.
//
// LANES threads share a row, and go over it once for each total and once more for a result of its length. A short row
// stays in their registers, so memory is read once. A thread's run of RUN neighbours follows the main operand's
// contiguous axis: that is along its row, or else ACROSS as many rows. Totals are joined in a fixed order.
#include "elementwise/indexing.cuh"

template <class Config, class Expression>
struct RowReduction {
  using Sum = typename Config::Sum;
  using Count = typename Config::Count;
  static constexpr bool ACROSS = Config::ACROSS;
  static constexpr int RUN = Config::RUN, ROWS = ACROSS ? RUN : 1, HELD = Config::HELD_RUNS;
  static constexpr u32 LANES = Config::LANES, TEAMS = Config::THREADS / LANES;
  using Run = Sum[RUN][Expression::OPERANDS];

  const typename Config::Params& params;
  const u32 lane = ACROSS ? threadIdx.x / TEAMS : threadIdx.x % LANES;
  const u32 team = ACROSS ? threadIdx.x % TEAMS : threadIdx.x / LANES;
  const Count index = Count(in_order(params, blockIdx.x, gridDim.x)) * TEAMS + team;
  // A team past the end repeats the last row, so that it can take part in barriers.
  const Point<Config> start =
      Point<Config>{}.template moved<0, Config::ROW_RANK>(params, lesser<Count>(index, params.rows - 1));
  Run held[greater(HELD, 1)];
  Sum totals[ROWS][Expression::TOTALS];

  DEVICE void run() {
    take_turn<Config>();
#pragma unroll
    for (int i = 0; i < HELD; ++i) load(lesser<Count>(lane + i * LANES, params.runs - 1), held[i]);
    find_totals<0>();
    if (index >= params.rows) return;

    if constexpr (Config::WHOLE_ROWS) {
      each_run([&](Count at, const Run& operands) { write<RUN>(point(at), operands); });
    } else if (lane == 0) {
      if constexpr (!HELD) load(0, held[0]);  // for the operands that are the same all along the row
      write<ROWS>(start, held[0]);
    }
  }

 private:
  DEVICE Point<Config> point(Count at) const {
    return start.template moved<Config::ROW_RANK, Config::RANK>(params, at);
  }

  DEVICE void load(Count at, Run& operands) const {
    Expression::each_operand([&](auto array) {
      constexpr int A = decltype(array)::INDEX;
      load_run<RUN, Sum>(array, point(at).in(params, array), params.tile_strides[A],
                         [&](int j, Sum value) { operands[j][A - Expression::RESULTS] = value; });
    });
  }

  template <int COUNT>
  DEVICE void write(const Point<Config>& where, const Run& operands) const {
    Expression::each_result([&](auto array) {
      constexpr int A = decltype(array)::INDEX;
      Sum values[COUNT];
#pragma unroll
      for (int j = 0; j < COUNT; ++j) {
        values[j] =
            Expression::apply(Constant<Expression::TOTALS + A>{}, operands[j], totals[j % ROWS], params.numbers);
      }
      store_run(array, where.in(params, array), params.tile_strides[A], values);
    });
  }

  template <class Visit>
  DEVICE void each_run(Visit visit) const {
    if constexpr (HELD) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        if (Count(lane + i * LANES) < params.runs) visit(lane + i * LANES, held[i]);
      }
    } else {
#pragma unroll 4
      for (Count at = lane; at < params.runs; at += LANES) {
        Run operands;
        load(at, operands);
        visit(at, operands);
      }
    }
  }

  template <int STAGE>
  DEVICE void find_totals() {
    constexpr Constant<STAGE> stage;
    Sum shares[RUN];
#pragma unroll
    for (Sum& share : shares) share = params.neutrals[STAGE];
    each_run([&](Count, const Run& operands) {
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        shares[j] =
            Expression::join(stage, shares[j], Expression::apply(stage, operands[j], totals[j % ROWS], params.numbers));
      }
    });
#pragma unroll
    for (int j = ROWS; j < RUN; ++j) shares[0] = Expression::join(stage, shares[0], shares[j]);
    join_lanes(stage, shares);
#pragma unroll
    for (int j = 0; j < ROWS; ++j) totals[j][STAGE] = shares[j];
    if constexpr (STAGE + 1 < Expression::TOTALS) find_totals<STAGE + 1>();
  }

  // First within each warp, and then through shared memory, of which every stage has a part of its own.
  template <class Stage>
  DEVICE void join_lanes(Stage stage, Sum (&shares)[RUN]) const {
    constexpr u32 NEAREST = ACROSS ? TEAMS : 1, IN_WARP = lesser(LANES, greater(32 / NEAREST, 1u));
    constexpr u32 WARPS = LANES / IN_WARP;
#pragma unroll
    for (u32 distance = NEAREST; distance < NEAREST * IN_WARP; distance *= 2) {
#pragma unroll
      for (int j = 0; j < ROWS; ++j) shares[j] = Expression::join(stage, shares[j], exchanged(shares[j], distance));
    }
    if constexpr (WARPS > 1) {
      Sum* const cells = reinterpret_cast<Sum*>(ptx::shared_memory()) + Stage::VALUE * (ROWS * WARPS * TEAMS) + team;
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        if (lane % IN_WARP == 0) cells[(j * WARPS + lane / IN_WARP) * TEAMS] = shares[j];
      }
      ptx::sync_block();  // every warp's share is written
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        shares[j] = cells[j * WARPS * TEAMS];
#pragma unroll
        for (int w = 1; w < WARPS; ++w) shares[j] = Expression::join(stage, shares[j], cells[(j * WARPS + w) * TEAMS]);
      }
    }
  }

  static DEVICE Sum exchanged(Sum value, u32 distance) {
    union {
      Sum whole;
      int words[sizeof(Sum) / 4];
    } bits{value};
#pragma unroll
    for (int& word : bits.words) word = ptx::shuffle(word, threadIdx.x % 32 ^ distance);
    return bits.whole;
  }
};

template <class Config, class Expression>
DEVICE void kernel_main(const typename Config::Params& params) {
  RowReduction<Config, Expression>{params}.run();
}
