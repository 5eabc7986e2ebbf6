// A scatter without atomics. The updates' slots have been sorted, so the thread of each element of the result finds its
// own updates by a binary search, and applies them in their given order. A slot out of range belongs to no thread.
//
// Config:
//   Second, Third, Fourth: the elements of the updates, of their sorted slots, and of the order that sorts those.
// Params:
//   elements, inner: the size of the result, and of one slot.
//   updates: how many there are.
#include "ordered/elements.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Compute = typename Config::Compute;
  i64 slot = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
  Pdl<Config>::sync();
  if (slot >= params.elements) return;
  const i64 inner = params.inner.divmod(slot);
  const auto slot_of = [&](i64 at) { return read<i64>(element_at<typename Config::Third>(params.arrays[3], at)); };

  Compute value = read<Compute>(element_at<typename Config::First>(params.arrays[1], slot, inner));
  i64 at = partition_point(params.updates, [&](i64 each) { return slot_of(each) < slot; });
  for (; at < params.updates && slot_of(at) == slot; ++at) {
    const i64 update = read<i64>(element_at<typename Config::Fourth>(params.arrays[4], at));
    value =
        Epilogue::combine(value, read<Compute>(element_at<typename Config::Second>(params.arrays[2], update, inner)));
  }
  write(element_at<typename Config::Result>(params.arrays[0], slot, inner), value);
}
