// The inner loop of the kernels that slide a window with ordinary multiply-adds.
//
// Config:
//   THREAD_H, THREAD_W: the outputs that one thread computes.
//   UNROLLED: whether the loop over the filter's rows is unrolled.

// Feeds a thread's ROWS rows of accumulators, and reads each row of the input only once. Their windows start STEP apart
// and are `taps` high, which is at most TAPS. `read(i)` returns input row i. `add(row, t, r)` multiplies it by the
// filter's row r, for the accumulators' row t. If not UNROLLED, the code holds one row of the filter for each row of
// accumulators, behind uniform branches.
template <int ROWS, int STEP, int TAPS, bool UNROLLED, class Read, class Add>
DEVICE void slide_down(int taps, Read read, Add add) {
  const auto visit = [&](int i) {
    const auto row = read(i);
#pragma unroll
    for (int t = 0; t < ROWS; ++t) {
      if (u32(i - t * STEP) < u32(taps)) add(row, t, i - t * STEP);
    }
  };
  if constexpr (UNROLLED) {
#pragma unroll
    for (int i = 0; i < (ROWS - 1) * STEP + TAPS; ++i) visit(i);
  } else {
#pragma unroll 1
    for (int i = 0; i < (ROWS - 1) * STEP + taps; ++i) visit(i);
  }
}
