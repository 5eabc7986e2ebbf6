// Writes scalars from its own parameters into the workspace. This is how an image filter's weights reach the GPU when
// they are too many for the filter kernel's parameters. Unlike a copy from the host, it can be captured in a graph.
//
// Config:
//   Compute: the type of the scalars.
// Params:
//   scalars, count, list: the values, their number, and where they go.

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  for (int i = threadIdx.x; i < params.count; i += Config::THREADS) {
    static_cast<typename Config::Compute*>(params.list.data)[i] = params.scalars[i];
  }
}
