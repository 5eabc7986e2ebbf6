// Hands out the counter of an engine's random numbers, and increases it. It lives on the GPU, so that each replay of a
// CUDA graph draws new numbers.
#include "ordered/elements.cuh"

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  Pdl<Config>::sync();
  if (threadIdx.x > 0) return;
  u64* const counter = element_at<u64>(params.arrays[1], 1);
  write(element_at<typename Config::Result>(params.arrays[0], 0), i64((*counter)++));
}
