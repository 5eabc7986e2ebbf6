// What the Hopper kernels share in which one product feeds the next from registers: attention, and a chain of layers.
//
// Config:
//   WARPGROUPS: the consumers. Each takes 64 rows of a tile.
//   PINGPONG: whether they take turns to issue their products.
//   PRODUCER_REGISTERS, CONSUMER_REGISTERS: what each thread has after setmaxnreg, which needs a whole warpgroup of
//     producers. If they are 0, no registers change hands.
#include "gemm/sm90/descriptor.cuh"
#include "gemm/tma/pipeline.cuh"

// A stage of one operand: ROWS by COLUMNS elements of SIZE bytes, in boxes that lie one after another.
template <int ROWS, int COLUMNS, int ROW_BYTES, int SIZE = 2>
struct BoxedStage {
  static constexpr int BOXES = ceil_div(SIZE * COLUMNS, ROW_BYTES), BOX_BYTES = ROWS * ROW_BYTES;
  static constexpr int BYTES = BOXES * BOX_BYTES;

  // The first of the coordinates is the column.
  template <class AnyPipeline>
  static DEVICE void load(AnyPipeline& pipeline, const TensorMap& map, const int (&at)[4]) {
    pipeline.producer_acquire(BYTES);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      ptx::tma_load(pipeline.data() + box * BOX_BYTES, map, pipeline.full(),
                    {at[0] + box * ROW_BYTES / SIZE, at[1], at[2], at[3]});
    }
    pipeline.advance();
  }

  // As an operand whose reduction runs along the rows, and the step to a k-block in the descriptor's units.
  static DEVICE u64 along_rows(u32 stage, int first_row) {
    return matrix_descriptor<ROW_BYTES>({stage + first_row * ROW_BYTES, 8 * ROW_BYTES});
  }
  static DEVICE constexpr int step_along(int k_block) {
    return (32 * k_block / ROW_BYTES * BOX_BYTES + 32 * k_block % ROW_BYTES) >> 4;
  }

  // As a transposed operand, whose reduction runs across the rows.
  static DEVICE u64 across_rows(u32 stage) { return matrix_descriptor<ROW_BYTES>({stage, 8 * ROW_BYTES, BOX_BYTES}); }
  static DEVICE constexpr int step_across(int k_block) { return 16 * k_block * ROW_BYTES >> 4; }
};

// Keeps the compiler from moving a use of these registers across a wgmma's fence or wait.
template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
#pragma unroll
  for (T& each : registers) ptx::pin_register(each);
}

// Waits until only PENDING later products are in flight, and releases the stage that this one read.
template <int PENDING, class Accumulators, class AnyPipeline>
DEVICE void await_product(Accumulators& accumulators, AnyPipeline& pipeline) {
  ptx::wgmma_wait<PENDING>();
  pin(accumulators);
  pipeline.consumer_release();
  pipeline.advance();
}

template <class Config>
struct Consumers {
  static constexpr int WARPS = 4 * Config::WARPGROUPS, LAST = Config::WARPGROUPS - 1;

  template <class AnyPipeline>
  static DEVICE void set_up(const AnyPipeline& pipeline, const TensorMap& map) {
    if (!ptx::elect_one()) return;
    ptx::prefetch_map(map);
    pipeline.initialise(WARPS);
  }

  static DEVICE void take_registers() {
    if constexpr (Config::CONSUMER_REGISTERS > 0) ptx::raise_registers<Config::CONSUMER_REGISTERS>();
  }
  // For the producers.
  static DEVICE void give_registers() {
    if constexpr (Config::PRODUCER_REGISTERS > 0) ptx::lower_registers<Config::PRODUCER_REGISTERS>();
  }

  // Named barrier 1 + i is where consumer i waits for the one before it.
  static DEVICE void await_turn(int warpgroup) {
    if constexpr (Config::PINGPONG) ptx::barrier_sync(1 + warpgroup, 256);
  }
  static DEVICE void pass_turn(int warpgroup) {
    if constexpr (Config::PINGPONG) ptx::barrier_arrive(warpgroup == LAST ? 1 : 2 + warpgroup, 256);
  }
  static DEVICE void begin_turns(int warpgroup) {
    if (warpgroup == LAST) pass_turn(warpgroup);
  }
  // So that no barrier is left with arrivals.
  static DEVICE void end_turns(int warpgroup) {
    if (warpgroup == 0) await_turn(warpgroup);
  }
};
