// The two linear layers of a gate, on one vector for each image, with few hidden values between them.
//
// Such layers have almost no work, so their time is that of a launch and of their loads' latency. A block loads its
// part of both weights into registers first, which for constant weights happens while the previous grid still runs.
// A warp takes every WARPS-th hidden value, and a thread takes one output.
//
// Config:
//   Element: the type of the input, of both weights and of the hidden values.
//   INPUTS, HIDDEN: the lengths of the two vectors that are multiplied. The result has K values.
//   BLOCK_INPUTS: how many of the inputs one block takes.
//   INPUT_VECTOR, HIDDEN_VECTOR: the elements in one load of the input or the first weight, and of the second weight.
//   FIXED_WEIGHT: whether no launch writes the weights, so that they can be loaded before the PDL wait.
//   FIRST_HIDDEN_SCALAR: where the first layer's scalars begin, after those of the second.
// Params:
//   first_weight, second_weight: the arrays. The channels of each are contiguous.
//   hidden_operands: the arrays that the first layer's epilogue reads. Those of both layers vary only by channel.
#include "core/pdl.cuh"
#include "core/shuffle.cuh"
#include "epilogue/epilogue.cuh"

struct HiddenEpilogue;

template <class T>
DEVICE T* shared_array(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

// Loads the operands of an epilogue that vary only by channel.
template <class Function>
DEVICE auto operands_at(const View* views, int channel) {
  OperandValues<f32, Function::OPERANDS> values;
  Function::each_operand([&](auto operand) {
    using Operand = typename decltype(operand)::Element;
    const View& view = views[operand.INDEX];
    values.set(operand, Vec<Operand, 1>::load(static_cast<const Operand*>(view.data) + channel * view.c), 0);
  });
  return values;
}

template <class Config, class Epilogue, class Hidden = HiddenEpilogue>
struct GateLayers {
  using Element = typename Config::Element;
  static constexpr int WARPS = Config::THREADS / 32, HIDDEN = Config::HIDDEN, UNITS = ceil_div(HIDDEN, WARPS);
  static constexpr int WIDE = Config::INPUT_VECTOR, NARROW = Config::HIDDEN_VECTOR;
  static constexpr int RUNS = ceil_div(Config::BLOCK_INPUTS, 32 * WIDE);
  const typename Config::Params& params;
  const int first_input, output;
  const bool has_output;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Vec<Element, WIDE> first[UNITS][RUNS];
  Vec<Element, NARROW> second[HIDDEN / NARROW];
  OperandValues<f32, Hidden::OPERANDS> hidden_operands;
  OperandValues<f32, Epilogue::OPERANDS> operands;

  // Returns once the previous grid has ended.
  DEVICE void load_parameters() {
    Pdl<Config>::launch_dependents();
    if constexpr (!Config::FIXED_WEIGHT) Pdl<Config>::wait();
#pragma unroll
    for (int i = 0; i < UNITS * RUNS; ++i) {
      const Element* const weights = ptx::pinned_global(row(params.first_weight, unit(i / RUNS)) + first_input);
      first[i / RUNS][i % RUNS] = load_run(weights, i % RUNS);
    }
    if (has_output) {
#pragma unroll
      for (int i = 0; i < HIDDEN; i += NARROW) second[i / NARROW] = second->load(row(params.second_weight, output) + i);
    }
    if constexpr (Config::FIXED_WEIGHT) Pdl<Config>::wait();
    hidden_operands = operands_at<Hidden>(params.hidden_operands, own_unit());
    if (has_output) operands = operands_at<Epilogue>(params.operands, output);
  }

  // Lane i finishes the warp's i-th hidden value.
  DEVICE bool has_unit() const { return warp + lane * WARPS < HIDDEN; }
  DEVICE int own_unit() const { return unit(lane); }

  // The accumulator of this lane's hidden value, over the block's inputs.
  DEVICE f32 first_product(const Element* inputs) const {
    Vec<Element, WIDE> runs[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) runs[run] = load_run(inputs, run);
    f32 own_sum = 0;
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
      f32 sum = 0;
#pragma unroll
      for (int j = 0; j < RUNS * WIDE; ++j) {
        sum = ptx::fma(runs[j / WIDE].template get<f32>(j % WIDE), first[i][j / WIDE].template get<f32>(j % WIDE), sum);
      }
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) sum += shuffle_xor(sum, distance);
      if (lane == i) own_sum = sum;
    }
    return own_sum;
  }

  // The whole block calls this, and passes the hidden values through shared memory at `hidden`.
  DEVICE void share_hidden(f32 accumulator, f32* hidden) const {
    if (has_unit()) {
      const f32 value = Hidden::apply(accumulator, hidden_operands, params.scalars + Config::FIRST_HIDDEN_SCALAR);
      hidden[own_unit()] = Vec<Element, 1>::cast(&value).template get<f32>(0);  // rounded, as if it were stored
    }
    ptx::sync_block();
  }

  // For a thread that has an output.
  DEVICE auto second_layer(const f32* hidden) const {
    f32 sum = 0;
#pragma unroll
    for (int i = 0; i < HIDDEN; ++i) sum = ptx::fma(hidden[i], second[i / NARROW].template get<f32>(i % NARROW), sum);
    const f32 value = Epilogue::apply(sum, operands, params.scalars);
    return Vec<typename Config::Result, 1>::cast(&value);
  }

  static DEVICE const Element* row(const View& view, int index) {
    return static_cast<const Element*>(view.data) + index * view.n;
  }

 private:
  DEVICE int unit(int i) const { return math::min(warp + i * WARPS, HIDDEN - 1); }

  DEVICE Vec<Element, WIDE> load_run(const Element* start, int run) const {
    const int at = (32 * run + lane) * WIDE;
    const bool exists = at < Config::BLOCK_INPUTS && first_input + at < Config::INPUTS;
    return exists ? Vec<Element, WIDE>::load(start + at) : Vec<Element, WIDE>{};
  }
};
