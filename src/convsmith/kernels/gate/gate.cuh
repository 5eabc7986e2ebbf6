// The gate family: the two layers of a gate by themselves. A block takes one image and THREADS of the outputs, and
// computes all the hidden values itself.
//
// Params:
//   input: a vector for each image, whose channels are contiguous.
#include "gate/layers.cuh"

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  const int image = blockIdx.x, output = blockIdx.y * Config::THREADS + threadIdx.x;
  GateLayers<Config, Epilogue> layers{params, 0, output, output < Config::K};
  layers.load_parameters();
  f32* const hidden = reinterpret_cast<f32*>(ptx::shared_memory());
  layers.share_hidden(layers.first_product(layers.row(params.input, image)), hidden);
  auto* const results = static_cast<typename Config::Result*>(params.y.data) + image * params.y.n;
  if (layers.has_output) layers.second_layer(hidden).store(results + output * params.y.c);
}
