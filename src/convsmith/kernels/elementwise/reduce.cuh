// The reduce family: an expression with reductions along rows, such as a mean, a softmax or a whole layer norm.
//
// The threads of a row pass over it once for each batch of independent reductions, and once more if the results have
// its full length. A short row stays in their registers, so that memory is read once. Partial results are combined in a
// fixed order.
//
// Config:
//   LANES: the threads that reduce one row.
//   ROW_RANK: how many of the RANK dimensions count through the rows. The others lie along a row.
//   ACROSS: whether a thread's run goes across RUN rows, because the main operand is contiguous that way.
//   HELD_RUNS: the runs that a thread keeps in registers, or 0 if the row is too long and is read again in each pass.
//   RUNS_IN_FLIGHT: how many runs of such a row a thread loads at a time.
//   KEEPS_SHAPE: whether the results have runs along a row. If not, they have one value for each row.
//   BATCH_STARTS: bit i says that reduction i begins a new pass, as it needs the result of one in the pass before.
//   ROW_CONSTANTS: bit i says that array i is the same all along a row.
// Params:
//   rows, runs: the number of rows, and of the runs in one.
//   stored_runs: how many of a row's runs the results have. They may lack its outermost dimensions.
//   identities: the initial value of each reduction.
#include "core/shuffle.cuh"
#include "elementwise/indexing.cuh"

template <class Config, class Expression>
struct RowReduction {
  using Compute = typename Config::Compute;
  using Count = typename Config::Count;
  static constexpr bool ACROSS = Config::ACROSS;
  static constexpr int RUN = Config::RUN, ROWS = ACROSS ? RUN : 1, HELD = Config::HELD_RUNS;
  static constexpr u32 LANES = Config::LANES, BLOCK_ROWS = Config::THREADS / LANES;
  using Run = Compute[RUN][Expression::OPERANDS];

  const typename Config::Params& params;
  const u32 lane = ACROSS ? threadIdx.x / BLOCK_ROWS : threadIdx.x % LANES;
  const u32 row_in_block = ACROSS ? threadIdx.x % BLOCK_ROWS : threadIdx.x / LANES;
  const Count row = Count(in_order(params, blockIdx.x, gridDim.x)) * BLOCK_ROWS + row_in_block;
  // Threads past the end repeat the last row, so that they can take part in barriers.
  const Point<Config> start =
      Point<Config>{}.template moved<0, Config::ROW_RANK>(params, math::min<Count>(row, params.rows - 1));
  Run held[math::max(HELD, 1)];
  Compute reduced[ROWS][Expression::REDUCTIONS];

  DEVICE void run() {
    Pdl<Config>::sync();
#pragma unroll
    for (int i = 0; i < HELD; ++i) load(math::min<Count>(lane + i * LANES, params.runs - 1), held[i]);
    reduce_from<0>();
    if (row >= params.rows) return;

    if constexpr (Config::KEEPS_SHAPE) {
      each_run<math::min(Config::RUNS_IN_FLIGHT, 2)>([&](Count at, const Run& operands) {
        if (at < params.stored_runs) store<RUN>(point(at), operands);
      });
    } else if (lane == 0) {
      if constexpr (HELD == 0) load(0, held[0]);  // for the operands that are the same all along the row
      store<ROWS>(start, held[0]);
    }
  }

 private:
  DEVICE Point<Config> point(Count at) const {
    return start.template moved<Config::ROW_RANK, Config::RANK>(params, at);
  }

  DEVICE void load(Count at, Run& operands) const {
    Expression::each_operand([&](auto array) {
      constexpr int A = decltype(array)::INDEX;
      load_run<RUN, Compute>(array, (Config::ROW_CONSTANTS >> A & 1 ? start : point(at)).in(params, array),
                             params.tile_strides[A],
                             [&](int j, Compute value) { operands[j][A - Expression::RESULTS] = value; });
    });
  }

  template <int COUNT>
  DEVICE void store(const Point<Config>& where, const Run& operands) const {
    Expression::each_result([&](auto array) {
      constexpr int A = decltype(array)::INDEX;
      Compute values[COUNT];
#pragma unroll
      for (int j = 0; j < COUNT; ++j) {
        values[j] =
            Expression::apply(Constant<Expression::REDUCTIONS + A>{}, operands[j], reduced[j % ROWS], params.scalars);
      }
      store_run(array, where.in(params, array), params.tile_strides[A], values);
    });
  }

  template <int IN_FLIGHT, class Visit>
  DEVICE void each_run(Visit visit) const {
    if constexpr (HELD > 0) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        if (Count(lane + i * LANES) < params.runs) visit(lane + i * LANES, held[i]);
      }
    } else {
      stream_runs<IN_FLIGHT>(lane, visit);
    }
  }

  // Loads COUNT runs before it visits any, so that the loads overlap. An unrolled loop would test the bound between
  // them.
  template <int COUNT, class Visit>
  DEVICE void stream_runs(Count at, Visit visit) const {
#pragma unroll 1
    for (; at + Count((COUNT - 1) * LANES) < params.runs; at += COUNT * LANES) {
      Run operands[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) load(at + i * LANES, operands[i]);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) visit(at + i * LANES, operands[i]);
    }
    if constexpr (COUNT > 1) stream_runs<COUNT / 2>(at, visit);
  }

  static DEVICE constexpr int batch_end(int index) {
    return index + 1 < Expression::REDUCTIONS && !(Config::BATCH_STARTS >> (index + 1) & 1) ? batch_end(index + 1)
                                                                                            : index + 1;
  }

  // Computes the batch of reductions that begins at FIRST, and then all later ones.
  template <int FIRST>
  DEVICE void reduce_from() {
    constexpr int END = batch_end(FIRST);
    Compute partials[END - FIRST][RUN];
#pragma unroll
    for (int i = 0; i < (END - FIRST) * RUN; ++i) partials[i / RUN][i % RUN] = params.identities[FIRST + i / RUN];
    each_run<Config::RUNS_IN_FLIGHT>([&](Count, const Run& operands) {
      unrolled<END, FIRST>([&](auto reduction) {
        auto& own = partials[decltype(reduction)::VALUE - FIRST];
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          const Compute value = Expression::apply(reduction, operands[j], reduced[j % ROWS], params.scalars);
          own[j] = Expression::combine(reduction, own[j], value);
        }
      });
    });
    unrolled<END, FIRST>([&](auto reduction) {
      auto& own = partials[decltype(reduction)::VALUE - FIRST];
#pragma unroll
      for (int j = ROWS; j < RUN; ++j) own[0] = Expression::combine(reduction, own[0], own[j]);
      all_reduce(reduction, own);
#pragma unroll
      for (int j = 0; j < ROWS; ++j) reduced[j][decltype(reduction)::VALUE] = own[j];
    });
    if constexpr (END < Expression::REDUCTIONS) reduce_from<END>();
  }

  // Leaves the row's result in all its lanes: first by a butterfly within each warp, and then through shared memory, of
  // which every reduction has its own part.
  template <class Reduction>
  DEVICE void all_reduce(Reduction reduction, Compute (&partials)[RUN]) const {
    constexpr u32 LANE_STRIDE = ACROSS ? BLOCK_ROWS : 1, IN_WARP = math::min(LANES, math::max(32 / LANE_STRIDE, 1u));
    constexpr u32 WARPS = LANES / IN_WARP;
#pragma unroll
    for (u32 distance = LANE_STRIDE; distance < LANE_STRIDE * IN_WARP; distance *= 2) {
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        partials[j] = Expression::combine(reduction, partials[j], shuffle_xor(partials[j], distance));
      }
    }
    if constexpr (WARPS > 1) {
      Compute* const smem = reinterpret_cast<Compute*>(ptx::shared_memory()) +
                            Reduction::VALUE * (ROWS * WARPS * BLOCK_ROWS) + row_in_block;
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        if (lane % IN_WARP == 0) smem[(j * WARPS + lane / IN_WARP) * BLOCK_ROWS] = partials[j];
      }
      ptx::sync_block();  // every warp has written its partial result
#pragma unroll
      for (int j = 0; j < ROWS; ++j) {
        partials[j] = smem[j * WARPS * BLOCK_ROWS];
#pragma unroll
        for (int w = 1; w < WARPS; ++w) {
          partials[j] = Expression::combine(reduction, partials[j], smem[(j * WARPS + w) * BLOCK_ROWS]);
        }
      }
    }
  }
};

template <class Config, class Expression>
DEVICE void kernel_main(const typename Config::Params& params) {
  RowReduction<Config, Expression>{params}.run();
}
