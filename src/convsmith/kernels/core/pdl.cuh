// What a grid does while the one ahead of it still runs.

// Asks L2 for this block's share of `span`. L2 is where all writes meet, so this is safe even while an earlier grid is
// still writing there: it moves data closer and reads no value.
DEVICE void prefetch_share(const Span& span) {
  const u32 start = (blockIdx.y * gridDim.x + blockIdx.x) * span.bytes_per_block;
  if (start < span.bytes) ptx::prefetch_to_l2(span.data + start, lesser(span.bytes_per_block, span.bytes - start));
}

// For kernels whose threads all do the same work. Nothing may be read or written before this returns.
template <class Config>
DEVICE void await_earlier_grids(const typename Config::Params& params) {
  if constexpr (Config::DEPENDENT) {
    if constexpr (Config::PREFETCH) {
      if (threadIdx.x == 0) {
        prefetch_share(params.f_prefetch);
        prefetch_share(params.x_prefetch);
      }
    }
    ptx::launch_dependents();
    ptx::wait_for_earlier_grids();
  }
}
