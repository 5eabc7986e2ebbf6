// The inner loop of the kernels that slide a window with ordinary multiply-adds.

// Feeds a thread's ROWS rows of sums, whose windows start STEP apart and are `taps` high (at most TAPS), reading each
// row of input once. `read(i)` returns row i; `add(row, t, r)` applies the filter's row r to it, for the sums' row t.
// If not UNROLLED, the code holds one row of the filter for each row of sums, and the branches are uniform.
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
