// An inclusive scan along the middle of three axes.
//
// LANES threads share a row, and each takes one stretch of it. A thread first reduces its stretch. The lanes then scan
// those totals in shared memory (Hillis and Steele), and each scans its stretch from the total of the earlier ones.
//
// Config:
//   LANES: 1, or all the threads of a block.
// Params:
//   rows, inner: how many rows there are, and the size of the last axis.
//   length: that of a row.
//   identity: the value that Epilogue::combine ignores.
#include "ordered/elements.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  constexpr int LANES = Config::LANES;
  const int lane = threadIdx.x % LANES;
  i64 outer = (i64(blockIdx.x) * Config::THREADS + threadIdx.x) / LANES;
  Pdl<Config>::sync();
  if (outer >= params.rows) return;
  const i64 inner = params.inner.divmod(outer), stretch = (params.length + LANES - 1) / LANES;
  const i64 first = lane * stretch, end = math::min(first + stretch, params.length);
  const auto input = [&](i64 at) {
    return read<Compute>(element_at<typename Config::First>(params.arrays[1], outer, at, inner));
  };

  Compute total = params.identity[0];
  if constexpr (LANES > 1) {
    Compute* const totals = reinterpret_cast<Compute*>(ptx::shared_memory());
    for (i64 at = first; at < end; ++at) total = Epilogue::combine(total, input(at));
    totals[lane] = total;
    ptx::sync_block();
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      if (lane >= distance) total = Epilogue::combine(totals[lane - distance], total);
      ptx::sync_block();
      totals[lane] = total;
      ptx::sync_block();
    }
    total = lane > 0 ? totals[lane - 1] : params.identity[0];
  }
#pragma unroll 4
  for (i64 at = first; at < end; ++at) {
    total = Epilogue::combine(total, input(at));
    write(element_at<typename Config::Result>(params.arrays[0], outer, at, inner), total);
  }
}
