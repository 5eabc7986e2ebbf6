// Writes its numbers into the workspace: how weights from the host reach a GPU when one launch cannot carry them all.
// Unlike a copy, this can be captured in a graph.

template <class Config>
DEVICE void kernel_main(const typename Config::Params& params) {
  for (int i = threadIdx.x; i < params.count; i += Config::THREADS) {
    static_cast<typename Config::Sum*>(params.list.data)[i] = params.numbers[i];
  }
}
