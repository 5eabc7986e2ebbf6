// Where the hidden values come from: the expansion, or else the input itself.
//
// A Source is constructed from the parameters, the tile and its patch. It gives the quad's INPUTS pixels of each row in
// two steps, so that the latency of the first can be hidden behind the previous row's arithmetic:
//     struct Chunk {                                      constructed from the source and the index of a chunk
//       void begin(int i, LaneChannels* row) const;
//       void finish(int i, LaneChannels* row) const;
//     };
//
// Config:
//   HAS_DEPTHWISE: whether the chain has a depthwise layer.
//   EXPAND_OPERANDS_OFFSET, EXPAND_BIAS: for the expansion's InnerEpilogue.
//   FIRST_SOURCE_SCALAR: where the scalars of the source's Function begin. That is the expansion's epilogue, or a
//   prologue.
// Params:
//   source_operands: the arrays that the Function reads.
#include "chain/hidden_tile.cuh"

template <class Config, class Function>
struct ExpandingSource {
  using Tile = ChainTile<Config>;
  using Layer = Expansion<Config>;
  using Hidden = typename Config::HiddenElement;
  using Activation =
      InnerEpilogue<Config, Function, Config::EXPAND_OPERANDS_OFFSET, Config::FIRST_SOURCE_SCALAR, Config::EXPAND_BIAS>;
  // An MLP's patch is one row, and its registers hold no taps. So it reads the patch once for all chunks.
  static constexpr bool HOLDS_PATCH = !Config::HAS_DEPTHWISE;
  static constexpr int MMAS = Tile::INPUTS / 2, MMA_BYTES = 16 * Config::PIXEL_BYTES;
  const typename Config::Params& params;
  const Tile& tile;
  char* const patch;
  typename Layer::Pixels held[HOLDS_PATCH ? MMAS : 1];

  static DEVICE void load_weights(const typename Config::Params& params, int first_channel) {
    Layer::load(params, first_channel);
    Activation::load(params.source_operands, first_channel);
  }

  DEVICE ExpandingSource(const typename Config::Params& params, const Tile& tile, char* patch)
      : params(params), tile(tile), patch(patch) {
    if constexpr (HOLDS_PATCH) unrolled<MMAS>([&](auto m) { Layer::read(held[m.VALUE], patch + m.VALUE * MMA_BYTES); });
  }

  struct Chunk {
    const ExpandingSource& source;
    const int index;
    const Layer layer{index};
    const Activation activation{index};

    DEVICE void begin(int i, LaneChannels* row) const {
#pragma unroll
      for (int j = 0; j < Tile::INPUTS; ++j) activation.start(row[j]);
#pragma unroll
      for (int m = 0; m < MMAS; ++m) {
        if constexpr (HOLDS_PATCH) {
          layer.multiply(source.held[m], row + 2 * m);
        } else {
          typename Layer::Pixels pixels;
          Layer::read(pixels, source.patch + i * Tile::ROW_BYTES + m * MMA_BYTES);
          layer.multiply(pixels, row + 2 * m);
        }
      }
    }

    // The depthwise layer's padding is zero after the epilogue.
    DEVICE void finish(int i, LaneChannels* row) const {
      const auto& params = source.params;
      const bool has_row = within(source.tile.h(params, i), params.h);
#pragma unroll
      for (int j = 0; j < Tile::INPUTS; ++j) {
        Activation own = activation;
        Function::each_operand([&](auto operand) {
          using Residual = typename decltype(operand)::Element;
          if constexpr (decltype(operand)::BY_PIXEL) {
            own.set(operand.INDEX, HiddenTile<Config>::template own<Residual>(source.patch, index, j));
          }
        });
        own.apply(params, row[j]);
        [[maybe_unused]] const auto stored = Vec<Hidden, LANE_CHANNELS>::saturate(row[j]);
        if constexpr (Config::STORES_HIDDEN) HiddenTile<Config>::template own<Hidden>(source.patch, index, j) = stored;
        if constexpr (sizeof(Hidden) == 1 && Config::HAS_DEPTHWISE) read_run<Hidden>(&stored, row[j]);
        const bool inside = has_row && within(source.tile.w(params, Tile::quad() * Tile::INPUTS + j), params.w);
#pragma unroll
        for (f32& value : row[j]) value = inside || !Config::PADDED ? value : 0;
      }
    }
  };
};

// Without an expansion, the patch holds the hidden values themselves. A prologue's operands may vary by image.
template <class Config, class Function>
struct PatchSource {
  using Tile = ChainTile<Config>;
  using Element = typename Config::Element;
  const typename Config::Params& params;
  const Tile& tile;
  const char* const patch;

  static DEVICE void load_weights(const typename Config::Params&, int) {}

  struct Chunk {
    const PatchSource& source;
    const int first;  // of the lane's channels
    OperandValues<f32, Function::OPERANDS> operands[LANE_CHANNELS];

    DEVICE Chunk(const PatchSource& source, int index) : source(source), first(lane_channel(index)) {
      Function::each_operand([&](auto operand) {
        using Operand = decltype(operand);
        constexpr int WIDTH = math::gcd(LANE_CHANNELS, Operand::VECTOR);
        const View& view = source.params.source_operands[Operand::INDEX];
        const auto* const own = static_cast<const typename Operand::Element*>(view.data) + source.tile.n * view.n;
#pragma unroll
        for (int c = 0; c < LANE_CHANNELS; c += WIDTH) {
          const int channel = Config::HIDDEN % CHUNK == 0 || first + c < Config::HIDDEN ? first + c : 0;
          const auto values = Vec<typename Operand::Element, WIDTH>::load(own + channel * view.c);
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) operands[c + i].set(operand, values, i);
        }
      });
    }

    DEVICE void begin(int i, LaneChannels* row) const {
      const char* const own =
          source.patch + i * Tile::ROW_BYTES + Tile::quad() * Config::PIXEL_BYTES + first * sizeof(Element);
#pragma unroll
      for (int j = 0; j < Tile::INPUTS; ++j) read_run<Element>(own + 8 * j * Config::PIXEL_BYTES, row[j]);
    }

    DEVICE void finish(int, LaneChannels* row) const {
#pragma unroll
      for (int i = 0; i < Tile::INPUTS * LANE_CHANNELS; ++i) {
        f32& value = row[i / LANE_CHANNELS][i % LANE_CHANNELS];
        value =
            Function::apply(value, operands[i % LANE_CHANNELS], source.params.scalars + Config::FIRST_SOURCE_SCALAR);
      }
    }
  };
};
