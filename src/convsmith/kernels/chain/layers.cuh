// The three layers of a chain. Each keeps its weights in shared memory, and works on one chunk of 16 hidden channels.
//
// A lane holds four adjacent channels of a chunk, at its quad's pixels. That is the layout of mma.sync's accumulators
// if the filters are ordered by `filter_in_column<4>`. It is also the layout of an A fragment, with the reduction in
// the same order. So values pass from each layer to the next without leaving their lane.
//
// Each layer has a `load` for the block's channels, and is constructed for one chunk, whose weights it then holds in
// registers.
//
// In 8 bits, the values between the layers are floats too. They are rounded and saturated wherever the separate layers
// would store them, and the depthwise layer's sums of integers are exact.
//
// Config:
//   Weight: the type of all the weights.
//   HiddenElement, ProjectedElement: the types of the expansion's result and of the projection's input.
//   HIDDEN, TILE_HIDDEN: the channels between the layers, and how many of them a block takes. That is whole chunks.
//   EXPAND_OFFSET, TAPS_OFFSET, PROJECT_OFFSET: where the three layers' weights begin in shared memory.
//   EXPAND_VECTOR, PROJECT_VECTOR: the channels of each pointwise weight that one aligned load can take.
//   PROJECT_PITCH_BYTES: the stride of the projection's filters in shared memory.
// Params:
//   expand_weight, depthwise_weight, project_weight: the weights.
#include "chain/tile.cuh"
#include "core/warp_mma.cuh"

constexpr int CHUNK = 16, LANE_CHANNELS = 4;
using LaneChannels = f32[LANE_CHANNELS];

// The Config of the WarpMma of a pointwise layer whose input has this type.
template <class Config, class Input>
struct PointwiseTypes : Config {
  using Element = Input;
  using Accumulator = conditional_t<is_integer<Input>, i32, f32>;
};

// The first of a lane's channels, within the block's.
DEVICE int lane_channel(int chunk) { return chunk * CHUNK + threadIdx.x % 4 * LANE_CHANNELS; }

template <class Config>
DEVICE PartialOffset<Config> hidden_channel(int channel, i64 stride) {
  return PartialOffset<Config>::at(channel, stride,
                                   Config::HIDDEN % Config::TILE_HIDDEN == 0 || channel < Config::HIDDEN);
}

// The epilogue of a layer that is not the last. The operands that vary only by channel wait in shared memory as
// float32, from OFFSET on, and the caller sets any other. Its scalars begin at FIRST_SCALAR. Unless BIAS is negative,
// the accumulators start from that operand, which saves its addition.
template <class Config, class Function, int OFFSET, int FIRST_SCALAR, int BIAS>
struct InnerEpilogue {
  static constexpr int LINE_BYTES = Config::TILE_HIDDEN * sizeof(f32);
  OperandValues<f32, Function::OPERANDS> operands[LANE_CHANNELS];

  static DEVICE void load(const View* views, int first_channel) {
    Function::each_operand([&](auto operand) {
      using Element = typename decltype(operand)::Element;
      const View& view = views[operand.INDEX];
      if constexpr (!decltype(operand)::BY_PIXEL) {
        copy_to_smem<Config, 1, 0, Config::TILE_HIDDEN>(
            line(operand.INDEX), static_cast<const Element*>(view.data), Vec<f32, 1>{},
            [](int) { return PartialOffset<Config>{0, true}; },
            [&](u32 c) { return CopyColumn<Config>{hidden_channel<Config>(first_channel + c, view.c), c * 4}; });
      }
    });
  }

  DEVICE explicit InnerEpilogue(int chunk) {
    Function::each_operand([&](auto operand) {
      if constexpr (!decltype(operand)::BY_PIXEL) {
        set(operand.INDEX, Vec<f32, LANE_CHANNELS>::load(line(operand.INDEX) + lane_channel(chunk) * sizeof(f32)));
      }
    });
  }

  template <class Values>
  DEVICE void set(int operand, const Values& values) {
#pragma unroll
    for (int c = 0; c < LANE_CHANNELS; ++c) operands[c].floats[operand] = values.template get<f32>(c);
  }

  DEVICE void start(LaneChannels& acc) const {
#pragma unroll
    for (int c = 0; c < LANE_CHANNELS; ++c) acc[c] = BIAS < 0 ? 0 : operands[c].floats[math::max(BIAS, 0)];
  }

  DEVICE void apply(const typename Config::Params& params, LaneChannels& values) const {
#pragma unroll
    for (int c = 0; c < LANE_CHANNELS; ++c) {
      values[c] = Function::apply(values[c], operands[c], params.scalars + FIRST_SCALAR);
    }
  }

 private:
  static DEVICE char* line(int operand) { return ptx::shared_memory() + OFFSET + operand * LINE_BYTES; }
};

// The first pointwise layer. Its filters have the stride of the patch's pixels, which suits ldmatrix.
template <class Config>
struct Expansion {
  using Weight = typename Config::Weight;
  static constexpr int K_BLOCKS = Config::PATCH_C * sizeof(Weight) / 32;
  using Pixels = u32[K_BLOCKS][4];  // the A fragments of 16 pixels
  u32 filters[K_BLOCKS][4];

  static DEVICE void load(const typename Config::Params& params, int first_channel) {
    constexpr u32 VECTOR = Config::EXPAND_VECTOR;
    const View& weight = params.expand_weight;
    copy_to_smem<Config, Config::TILE_HIDDEN, Config::PIXEL_BYTES, Config::PATCH_C / VECTOR>(
        ptx::shared_memory() + Config::EXPAND_OFFSET, static_cast<const Weight*>(weight.data), Vec<Weight, VECTOR>{},
        [&](int i) { return hidden_channel<Config>(first_channel + filter_in_column<LANE_CHANNELS>(i), weight.n); },
        [&](u32 j) {
          return CopyColumn<Config>{PartialOffset<Config>::at(j * VECTOR, weight.c, j * VECTOR < Config::C),
                                    u32(sizeof(Weight)) * VECTOR * j};
        });
  }

  // Reads the 16 pixels of the patch that begin at `first`.
  static DEVICE void read(Pixels& pixels, const char* first) {
    const u32 lane = threadIdx.x % 32,
              own = ptx::shared_address(first) + lane % 16 * Config::PIXEL_BYTES + lane / 16 * 16;
#pragma unroll
    for (int k = 0; k < K_BLOCKS; ++k) ptx::ldmatrix_x4(pixels[k], own + 32 * k);
  }

  DEVICE explicit Expansion(int chunk) {
    const u32 lane = threadIdx.x % 32, filter = chunk * CHUNK + lane / 16 * 8 + lane % 8;
    const u32 own = ptx::shared_address(ptx::shared_memory()) + Config::EXPAND_OFFSET + filter * Config::PIXEL_BYTES +
                    lane / 8 % 2 * 16;
#pragma unroll
    for (int k = 0; k < K_BLOCKS; ++k) ptx::ldmatrix_x4(filters[k], own + 32 * k);
  }

  // Adds to the lane's two pixels.
  DEVICE void multiply(const Pixels& pixels, LaneChannels* results) const {
    WarpMma<PointwiseTypes<Config, typename Config::Element>> acc[2];
    const auto own = [&](int i) -> auto& { return acc[i % 4 / 2].acc[i / 4 * 2 + i % 2]; };
#pragma unroll
    for (int i = 0; i < 2 * LANE_CHANNELS; ++i) own(i) = results[i / 4][i % 4];
#pragma unroll
    for (int k = 0; k < K_BLOCKS; ++k) {
      acc[0].mma(pixels[k], filters[k][0], filters[k][1]);
      acc[1].mma(pixels[k], filters[k][2], filters[k][3]);
    }
#pragma unroll
    for (int i = 0; i < 2 * LANE_CHANNELS; ++i) results[i / 4][i % 4] = own(i);
  }
};

// The depthwise layer, on ordinary multiply-adds. Its weights are transposed, and converted to float32.
template <class Config>
struct DepthwiseTaps {
  static constexpr int LINE_BYTES = Config::TILE_HIDDEN * sizeof(f32);
  LaneChannels taps[Config::R][Config::S];

  static DEVICE void load(const typename Config::Params& params, int first_channel) {
    using Offset = PartialOffset<Config>;
    const View& weight = params.depthwise_weight;
    copy_to_smem<Config, Config::TILE_HIDDEN, sizeof(f32), Config::R * Config::S>(
        ptx::shared_memory() + Config::TAPS_OFFSET, static_cast<const typename Config::Weight*>(weight.data),
        Vec<f32, 1>{}, [&](int i) { return hidden_channel<Config>(first_channel + i, weight.n); },
        [&](u32 tap) {
          return CopyColumn<Config>{Offset::at(tap / Config::S, weight.h) + Offset::at(tap % Config::S, weight.w),
                                    tap * LINE_BYTES};
        });
  }

  DEVICE explicit DepthwiseTaps(int chunk) {
    const char* const own = ptx::shared_memory() + Config::TAPS_OFFSET + lane_channel(chunk) * sizeof(f32);
#pragma unroll
    for (int i = 0; i < Config::R * Config::S; ++i)
      read_run<f32>(own + i * LINE_BYTES, taps[i / Config::S][i % Config::S]);
  }

  // Adds one row of the input, times row r of the filter, to a row of accumulators.
  template <int OUTPUTS>
  DEVICE void add_row(LaneChannels (&acc)[OUTPUTS], const LaneChannels* row, int r) const {
#pragma unroll
    for (int s = 0; s < Config::S; ++s) {
#pragma unroll
      for (int i = 0; i < OUTPUTS * LANE_CHANNELS; ++i) {
        const int j = i / LANE_CHANNELS, c = i % LANE_CHANNELS;
        acc[j][c] = ptx::fma(row[j * Config::STRIDE_W + s][c], taps[r][s][c], acc[j][c]);
      }
    }
  }
};

// The last pointwise layer, to whose accumulators each chunk adds one k-block, or in 8 bits half of one. A lane's
// results are runs of RUN filters. TILE_N counts the filters with their padding.
template <class Config>
struct Projection {
  using Weight = typename Config::Weight;
  using Input = Vec<typename Config::ProjectedElement, LANE_CHANNELS>;
  using Mma = WarpMma<PointwiseTypes<Config, typename Config::ProjectedElement>>;
  static constexpr int MMAS_N = Config::TILE_N / 8, RUN = 2 * math::gcd(MMAS_N, 4), RUNS = 2 * MMAS_N / RUN;
  Vec<Weight, LANE_CHANNELS> filters[MMAS_N];

  static DEVICE void load(const typename Config::Params& params) {
    constexpr u32 VECTOR = Config::PROJECT_VECTOR;
    const View& weight = params.project_weight;
    copy_to_smem<Config, 8 * MMAS_N, Config::PROJECT_PITCH_BYTES, Config::TILE_HIDDEN / VECTOR>(
        ptx::shared_memory() + Config::PROJECT_OFFSET, static_cast<const Weight*>(weight.data), Vec<Weight, VECTOR>{},
        [&](int i) {
          const int filter = filter_in_column<RUN>(i);
          return PartialOffset<Config>::at(filter, weight.n, Config::K == Config::TILE_N || filter < Config::K);
        },
        [&](u32 j) {
          return CopyColumn<Config>{hidden_channel<Config>(j * VECTOR, weight.c), u32(sizeof(Weight)) * VECTOR * j};
        });
  }

  DEVICE explicit Projection(int chunk) {
    const char* const own = ptx::shared_memory() + Config::PROJECT_OFFSET +
                            ChainTile<Config>::quad() * Config::PROJECT_PITCH_BYTES +
                            lane_channel(chunk) * sizeof(Weight);
#pragma unroll
    for (int j = 0; j < MMAS_N; ++j) filters[j] = filters->load(own + 8 * j * Config::PROJECT_PITCH_BYTES);
  }

  // Takes the lane's two pixels.
  DEVICE void multiply(Mma (&acc)[MMAS_N], const LaneChannels* pixels) const {
    const Input first = Input::saturate(pixels[0]), second = Input::saturate(pixels[1]);
#pragma unroll
    for (int j = 0; j < MMAS_N; ++j) {
      if constexpr (Input::WORDS == 1) {
        acc[j].mma_half_block(first.words[0], second.words[0], filters[j].words[0]);
      } else {
        const u32 a[] = {first.words[0], second.words[0], first.words[1], second.words[1]};
        acc[j].mma(a, filters[j].words[0], filters[j].words[1]);
      }
    }
  }
};
