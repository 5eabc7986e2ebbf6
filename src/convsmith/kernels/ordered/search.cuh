// For each place of the result, the index of the first of the ascending counts that is above that place.
//
// Params:
//   places, counts: the lengths of the result and of the operand.
#include "ordered/elements.cuh"

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  const i64 place = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
  Pdl<Config>::sync();
  if (place >= params.places) return;
  const auto is_before = [&](i64 at) {
    return read<i64>(element_at<typename Config::First>(params.arrays[1], at)) <= place;
  };
  write(element_at<typename Config::Result>(params.arrays[0], place), partition_point(params.counts, is_before));
}
