// The excitation family: a whole squeeze-and-excitation block, which reads its image once and holds it in registers.
//
// A cluster takes one image, and each of its blocks takes BLOCK_INPUTS of the channels at every pixel. A block finds
// the means of its channels, and their part of the first layer's accumulators. The cluster adds those parts in rank
// order, through distributed shared memory. Each block then computes the gates of its own channels, and applies them.
//
// Config:
//   CLUSTER: the blocks that divide an image's channels.
//   HAS_DEPTHWISE: whether a depthwise layer makes the image, as depthwise.cuh describes.
//   PIXELS: of one image.
//   ROWS: the pixels that a block takes at a time. A thread takes INPUT_VECTOR channels of one of them.
//   FIRST_MEAN_SCALAR, FIRST_GATING_SCALAR: where the scalars of the two functions below begin.
//   SUMS, MEANS, PARTS, HIDDEN_VALUES, GATES: where each of these arrays begins in shared memory.
// Params:
//   input: the images. Like the result, they are dense and channels-last.
//
// Both functions have the form of an Epilogue. Mean takes a channel's sum in place of an accumulator. Gating takes an
// element of the image, and has the gate as its one operand.
#include "gate/depthwise.cuh"

struct Mean;
struct Gating;
struct DepthwiseFunction;

// Adds the parts of this lane's hidden value. Each part has a slot of 16 bytes, which is what a remote load takes.
template <class Config, class Layers>
DEVICE f32 cluster_sum(const Layers& layers, f32 part) {
  if constexpr (Config::CLUSTER == 1) {
    return part;
  } else {
    Vec<f32, 4>* const slot = shared_array<Vec<f32, 4>>(Config::PARTS) + layers.own_unit();
    if (layers.has_unit()) *slot = {{part}};
    ptx::sync_warp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
    f32 sum = 0;
#pragma unroll
    for (int rank = 0; rank < Config::CLUSTER; ++rank) {
      Vec<f32, 4> remote{};
      ptx::load_from_rank(remote.words, ptx::shared_address(slot), rank, layers.has_unit());
      sum += remote.words[0];
    }
    return sum;
  }
}

template <class Config, class Epilogue, class Mean = ::Mean, class Gating = ::Gating>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Element = typename Config::Element;
  constexpr int CHANNELS = Config::BLOCK_INPUTS, ROWS = Config::ROWS, WIDE = Config::INPUT_VECTOR;
  constexpr int LANES = CHANNELS / WIDE, PASSES = ceil_div(Config::PIXELS, ROWS);
  const int first_channel = blockIdx.y * CHANNELS, thread = threadIdx.x;
  const int channel = first_channel + thread;
  GateLayers<Config, Epilogue> layers{params, first_channel, channel, thread < CHANNELS && channel < Config::K};
  if constexpr (Config::HAS_DEPTHWISE) DepthwiseLayer<Config, DepthwiseFunction>::load_taps(params, first_channel);
  layers.load_parameters();

  const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * WIDE;
  const bool has_column = row < ROWS && first_channel + column < Config::INPUTS;
  const auto has_pixel = [&](int pass) { return pass < PASSES - 1 || pass * ROWS + row < Config::PIXELS; };
  const i64 start = (i64(blockIdx.x) * Config::PIXELS + row) * Config::INPUTS + first_channel + column;
  constexpr int PITCH = Config::HAS_DEPTHWISE ? CHANNELS : Config::INPUTS;
  const Element* image = static_cast<const Element*>(params.input.data) + start;
  if constexpr (Config::HAS_DEPTHWISE) {
    DepthwiseLayer<Config, DepthwiseFunction>::compute(params, blockIdx.x, first_channel);
    image = shared_array<Element>(Config::IMAGE) + row * CHANNELS + column;
  }
  Vec<Element, WIDE> runs[PASSES] = {};
  if (has_column) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (has_pixel(pass)) runs[pass] = runs->load(image + pass * ROWS * PITCH);
    }
  }

  f32 own_sums[WIDE] = {}, *const sums = shared_array<f32>(Config::SUMS);
#pragma unroll
  for (int i = 0; i < PASSES * WIDE; ++i) own_sums[i % WIDE] += runs[i / WIDE].template get<f32>(i % WIDE);
#pragma unroll
  for (int i = 0; i < WIDE; i += 4) {
    if (row < ROWS) Vec<f32, 4>::cast(own_sums + i).store(sums + row * CHANNELS + column + i);
  }
  ptx::sync_block();
  Element* const means = shared_array<Element>(Config::MEANS);
  if (thread < CHANNELS) {
    f32 sum = 0;
#pragma unroll 16
    for (int i = 0; i < ROWS; ++i) sum += sums[i * CHANNELS + thread];
    const f32 mean = Mean::apply(sum, {}, params.scalars + Config::FIRST_MEAN_SCALAR);
    Vec<Element, 1>::cast(&mean).store(means + thread);
  }
  ptx::sync_block();

  f32* const hidden = shared_array<f32>(Config::HIDDEN_VALUES);
  layers.share_hidden(cluster_sum<Config>(layers, layers.first_product(means)), hidden);
  if constexpr (Config::CLUSTER > 1) ptx::cluster_arrive_relaxed();  // the remote values have come, and been used
  f32* const gates = shared_array<f32>(Config::GATES);
  if (thread < CHANNELS) gates[thread] = layers.has_output ? layers.second_layer(hidden).template get<f32>(0) : 0;
  ptx::sync_block();

  if (has_column) {
    f32 own_gates[WIDE];
    read_run<f32>(gates + column, own_gates);
    Element* const result = static_cast<Element*>(params.y.data) + start;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      for (u32& word : runs[pass].words) ptx::pin_register(word);  // or the floats from the sums would be kept
      f32 values[WIDE];
#pragma unroll
      for (int i = 0; i < WIDE; ++i) {
        const f32 value = runs[pass].template get<f32>(i);
        values[i] = Gating::apply(value, {{own_gates[i]}}, params.scalars + Config::FIRST_GATING_SCALAR);
      }
      if (has_pixel(pass)) runs->cast(values).store(result + pass * ROWS * Config::INPUTS);
    }
  }
  ptx::sync_warp();
  if constexpr (Config::CLUSTER > 1) ptx::cluster_wait();  // no block may exit while another reads its parts
}
