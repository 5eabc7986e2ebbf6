// Copies chosen elements of an array into a dense list, so that the tuner can check a result without fetching it all.
//
// Config:
//   Element: the array's type.
// Params:
//   array, offsets, list, count: `list[i]` becomes `array[offsets[i]]`, for each i below `count`.

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Element = typename Config::Element;
  const int i = blockIdx.x * Config::THREADS + threadIdx.x;
  if (i >= params.count) return;
  const i64 offset = static_cast<const i64*>(params.offsets.data)[i];
  static_cast<Element*>(params.list.data)[i] = static_cast<const Element*>(params.array.data)[offset];
}
