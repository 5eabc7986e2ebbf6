// The gate family: two linear layers on one vector for each image, with few hidden values between them.
//
// Such layers have almost no work, so their time is that of a launch and of their loads' latency. A block takes one
// image and THREADS of the outputs, and computes all the hidden values itself. It loads both weights into registers
// first, which for constant weights happens while the previous grid still runs.
//
// Config:
//   Element: the type of the input, of both weights and of the hidden values.
//   INPUTS, HIDDEN: the lengths of the two vectors that are multiplied. The result has K values.
//   INPUT_VECTOR, HIDDEN_VECTOR: the elements in one load of the input or the first weight, and of the second weight.
//   FIXED_WEIGHT: whether no launch writes the weights, so that they can be loaded before the PDL wait.
//   FIRST_HIDDEN_SCALAR: where the first layer's scalars begin, after those of the second.
// Params:
//   input, first_weight, second_weight: the arrays. The channels of each are contiguous.
//   hidden_operands: the arrays that the first layer's epilogue reads. Those of both layers vary only by channel.
#include "core/pdl.cuh"
#include "core/shuffle.cuh"
#include "epilogue/epilogue.cuh"

struct HiddenEpilogue;

template <class Function>
DEVICE auto operands_at(const View* views, int channel) {
  OperandValues<f32, Function::OPERANDS> values;
  Function::each_operand([&](auto operand) {
    using Element = typename decltype(operand)::Element;
    const View& view = views[operand.INDEX];
    values.set(operand, Vec<Element, 1>::load(static_cast<const Element*>(view.data) + channel * view.c), 0);
  });
  return values;
}

template <class Config, class Epilogue, class Hidden = HiddenEpilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  constexpr int WARPS = Config::THREADS / 32, HIDDEN = Config::HIDDEN, WIDE = Config::INPUT_VECTOR;
  constexpr int NARROW = Config::HIDDEN_VECTOR, UNITS = ceil_div(HIDDEN, WARPS),
                RUNS = ceil_div(Config::INPUTS, 32 * WIDE);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, image = blockIdx.x;
  const int output = blockIdx.y * Config::THREADS + threadIdx.x, channel = math::min(output, Config::K - 1);
  const auto unit = [&](int i) { return math::min(warp + i * WARPS, HIDDEN - 1); };
  const auto row = [](const View& view, int index) { return static_cast<const Element*>(view.data) + index * view.n; };
  const auto load_run = [&](const Element* start, int run) {
    const int at = (32 * run + lane) * WIDE;
    return at < Config::INPUTS ? Vec<Element, WIDE>::load(ptx::pinned_global(start + at)) : Vec<Element, WIDE>{};
  };

  // A warp takes every WARPS-th hidden value, and a thread takes one output.
  Pdl<Config>::launch_dependents();
  if constexpr (!Config::FIXED_WEIGHT) Pdl<Config>::wait();
  Vec<Element, WIDE> first[UNITS][RUNS], input[RUNS];
  Vec<Element, NARROW> second[HIDDEN / NARROW];
#pragma unroll
  for (int i = 0; i < UNITS * RUNS; ++i)
    first[i / RUNS][i % RUNS] = load_run(row(params.first_weight, unit(i / RUNS)), i % RUNS);
#pragma unroll
  for (int i = 0; i < HIDDEN; i += NARROW) second[i / NARROW] = second->load(row(params.second_weight, channel) + i);
  if constexpr (Config::FIXED_WEIGHT) Pdl<Config>::wait();

#pragma unroll
  for (int run = 0; run < RUNS; ++run) input[run] = load_run(row(params.input, image), run);
  // Lane i finishes the warp's i-th hidden value.
  const auto hidden_operands = operands_at<Hidden>(params.hidden_operands, unit(lane));
  const auto operands = operands_at<Epilogue>(params.operands, channel);
  f32 own_sum = 0;
#pragma unroll
  for (int i = 0; i < UNITS; ++i) {
    f32 sum = 0;
#pragma unroll
    for (int j = 0; j < RUNS * WIDE; ++j) {
      sum = ptx::fma(input[j / WIDE].template get<f32>(j % WIDE), first[i][j / WIDE].template get<f32>(j % WIDE), sum);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += shuffle_xor(sum, distance);
    if (lane == i) own_sum = sum;
  }
  f32* const hidden = reinterpret_cast<f32*>(ptx::shared_memory());
  if (warp + lane * WARPS < HIDDEN) {
    const f32 value = Hidden::apply(own_sum, hidden_operands, params.scalars + Config::FIRST_HIDDEN_SCALAR);
    hidden[unit(lane)] = Vec<Element, 1>::cast(&value).template get<f32>(0);  // rounded, as if it were stored
  }
  ptx::sync_block();

  f32 sum = 0;
#pragma unroll
  for (int i = 0; i < HIDDEN; ++i) sum = ptx::fma(hidden[i], second[i / NARROW].template get<f32>(i % NARROW), sum);
  const f32 value = Epilogue::apply(sum, operands, params.scalars);
  if (output < Config::K) {
    Vec<Result, 1>::cast(&value).store(static_cast<Result*>(params.y.data) + image * params.y.n + output * params.y.c);
  }
}
