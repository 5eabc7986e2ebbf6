// The second launch of split-K: adds the partial accumulators of all splits, and applies the epilogue.
//
// Config:
//   THREADS_PER_RUN: how many threads divide the splits of one run. It is above 1 if few results have many splits.
// Params:
//   splits, split_stride: how many there are, and the elements from one to the next.
#include "transforms/partials.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Reducer = PartialReducer<Config, Epilogue>;
  using Partial = typename Reducer::Partial;
  constexpr u32 THREADS_PER_RUN = Config::THREADS_PER_RUN, RUNS = Config::THREADS / THREADS_PER_RUN, BATCH = 8;
  auto reducer = Reducer::at(params, u64(blockIdx.x) * RUNS + threadIdx.x % RUNS);
  const i64 offset = reducer.pixel.offset_in(params.x);
#pragma unroll 1
  for (int first = threadIdx.x / RUNS; first < params.splits; first += BATCH * THREADS_PER_RUN) {
    Partial batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int split = first + i * THREADS_PER_RUN;
      if (split < params.splits) batch[i] = reducer.load(offset + split * params.split_stride);
    }
#pragma unroll
    for (const Partial& partial : batch) reducer.add(partial);
  }

  if constexpr (THREADS_PER_RUN > 1) {
    Partial* const own = reinterpret_cast<Partial*>(ptx::shared_memory()) + threadIdx.x;
    *own = Partial::cast(reducer.acc);
    ptx::sync_block();
    if (threadIdx.x >= RUNS) return;
#pragma unroll
    for (u32 other = 1; other < THREADS_PER_RUN; ++other) reducer.add(own[other * RUNS]);
  }
  reducer.store();
}
