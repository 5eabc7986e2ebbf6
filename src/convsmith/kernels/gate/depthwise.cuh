// A depthwise layer ahead of a squeeze-and-excitation block. Its result for the block's channels stays in shared
// memory.
//
// A block loads those channels of a whole image. A thread then takes one row of outputs at a time, for two channels.
// The image's sides are constants, so no tap that meets the padding is multiplied.
//
// Config:
//   Depthwise: the layer's DepthwiseShape.
//   SOURCE, IMAGE, TAPS: where its input, its result and its weight begin in shared memory. A pixel holds
//     BLOCK_INPUTS channels. The weight is dense, with the taps of each channel together.
//   FIRST_DEPTHWISE_SCALAR: where its epilogue's scalars begin.
// Params:
//   source, depthwise_weight, depthwise_operands: its arrays. The operands vary only by channel.
#include "direct/copy.cuh"
#include "gate/layers.cuh"

// One axis of the layer.
template <int SIZE_, int OUTPUTS_, int TAPS_, int STRIDE, int DILATION, int BEFORE>
struct DepthwiseAxis {
  static constexpr int SIZE = SIZE_, OUTPUTS = OUTPUTS_, TAPS = TAPS_;
  static DEVICE constexpr int input(int output, int tap) { return output * STRIDE + tap * DILATION - BEFORE; }
};

template <class Height_, class Width_>
struct DepthwiseShape {
  using Height = Height_;
  using Width = Width_;
};

template <class Config, class Function>
struct DepthwiseLayer {
  using Params = typename Config::Params;
  using Element = typename Config::Element;
  using Height = typename Config::Depthwise::Height;
  using Width = typename Config::Depthwise::Width;
  using Offset = PartialOffset<Config>;
  using Pair = Vec<Element, 2>;
  static constexpr u32 CHANNELS = Config::BLOCK_INPUTS, PAIRS = CHANNELS / 2, WIDE = Config::INPUT_VECTOR;
  static constexpr int TAPS = Height::TAPS * Width::TAPS;

  // The weight is a constant, so this may come before the PDL wait.
  static DEVICE void load_taps(const Params& params, int first_channel) {
    copy_to_smem<Config, 1, 0, CHANNELS * TAPS / WIDE>(
        shared_array<char>(Config::TAPS), static_cast<const Element*>(params.depthwise_weight.data),
        Vec<Element, WIDE>{}, [](int) { return Offset{0, true}; },
        [&](u32 j) {
          const int element = first_channel * TAPS + j * WIDE;
          return CopyColumn<Config>{Offset::at(element, 1, element < Config::INPUTS * TAPS), 16 * j};
        });
  }

  // The whole block calls this. It returns once the result is complete.
  static DEVICE void compute(const Params& params, int image, int first_channel) {
    const View& source = params.source;
    copy_to_smem<Config, Height::SIZE * Width::SIZE, CHANNELS * sizeof(Element), CHANNELS / WIDE>(
        shared_array<char>(Config::SOURCE), static_cast<const Element*>(source.data) + image * source.n,
        Vec<Element, WIDE>{}, [&](int pixel) { return Offset::at(pixel, source.w); },
        [&](u32 j) {
          const int channel = first_channel + j * WIDE;
          return CopyColumn<Config>{Offset::at(channel, 1, channel < Config::INPUTS), 16 * j};
        });
    wait_for_copies<Config>();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < Height::OUTPUTS * PAIRS; item += Config::THREADS) {
      compute_row(params, item / PAIRS, item % PAIRS, first_channel);
    }
    ptx::sync_block();
  }

 private:
  static DEVICE void compute_row(const Params& params, int row, int pair, int first_channel) {
    const int channel = math::min(first_channel + 2 * pair, Config::INPUTS - 2);
    const OperandValues<f32, Function::OPERANDS> operands[] = {
        operands_at<Function>(params.depthwise_operands, channel),
        operands_at<Function>(params.depthwise_operands, channel + 1)};
    f32 acc[Width::OUTPUTS][2] = {};
#pragma unroll 1
    for (int r = 0; r < Height::TAPS; ++r) {
      if (const int h = Height::input(row, r); h >= 0 && h < Height::SIZE) add_row(acc, h, r, pair);
    }
    Pair* const results = shared_array<Pair>(Config::IMAGE) + row * Width::OUTPUTS * PAIRS + pair;
#pragma unroll
    for (int q = 0; q < Width::OUTPUTS; ++q) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        acc[q][c] = Function::apply(acc[q][c], operands[c], params.scalars + Config::FIRST_DEPTHWISE_SCALAR);
      }
      results[q * PAIRS] = Pair::cast(acc[q]);
    }
  }

  // Adds row h of the input, times row r of the filter. The compiler loads and converts each value only once.
  static DEVICE void add_row(f32 (&acc)[Width::OUTPUTS][2], int h, int r, int pair) {
    const Pair* const inputs = shared_array<Pair>(Config::SOURCE) + h * Width::SIZE * PAIRS + pair;
    const auto* const taps = shared_array<Vec<Element, 1>>(Config::TAPS) + 2 * pair * TAPS + r * Width::TAPS;
    unrolled<Width::OUTPUTS>([&](auto q) {
#pragma unroll
      for (int i = 0; i < 2 * Width::TAPS; ++i) {
        const int s = i / 2, c = i % 2, w = Width::input(q.VALUE, s);
        if (w < 0 || w >= Width::SIZE) continue;
        const Pair input = inputs[w * PAIRS];
        acc[q.VALUE][c] =
            ptx::fma(input.template get<f32>(c), taps[c * TAPS + s].template get<f32>(0), acc[q.VALUE][c]);
      }
    });
  }
};
