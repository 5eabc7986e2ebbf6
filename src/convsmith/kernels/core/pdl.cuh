// Programmatic dependent launch (PDL): a grid may start, and do its set-up, while the previous grid still runs.
//
// Config:
//   PDL: whether the GPU has it. If not, launches never overlap, and these functions do nothing.
//   L2_PREFETCH: whether the GPU has cp.async.bulk.prefetch.L2.
// Params:
//   x_prefetch, f_prefetch: the parts of the two operands to prefetch. Either may be empty.

// Prefetches this block's part of `span`. This is safe while the previous grid is still writing there, because all
// writes meet in L2 and a prefetch reads no value.
DEVICE void prefetch_block_part(const Span& span) {
  const u32 start = (blockIdx.y * gridDim.x + blockIdx.x) * span.bytes_per_block;
  if (start < span.bytes) ptx::prefetch_to_l2(span.data + start, math::min(span.bytes_per_block, span.bytes - start));
}

template <class Config>
struct Pdl {
  // Lets the next grid start.
  static DEVICE void launch_dependents() {
    if constexpr (Config::PDL) ptx::launch_dependents();
  }
  // Waits for the previous grid to finish. Before this, a thread may only read memory that no launch writes.
  static DEVICE void wait() {
    if constexpr (Config::PDL) ptx::grid_dependency_wait();
  }
  static DEVICE void sync() {
    launch_dependents();
    wait();
  }
  static DEVICE void prefetch_and_sync(const typename Config::Params& params) {
    if constexpr (Config::L2_PREFETCH) {
      if (threadIdx.x == 0) {
        prefetch_block_part(params.f_prefetch);
        prefetch_block_part(params.x_prefetch);
      }
    }
    sync();
  }
};
