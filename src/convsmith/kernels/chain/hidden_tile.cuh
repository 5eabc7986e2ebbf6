// The hidden values of two pointwise layers, where a later step reads them too. This is how one bottleneck block ends
// and the next begins: the first layer adds a residual, and its result is the next block's residual.
//
// The residual arrives in shared memory together with the patch. Each lane replaces its own elements of it with the
// hidden values, and the team then stores whole lines. The second layer never reads them back.
//
// Config:
//   STORES_HIDDEN: whether the chain is of this kind.
//   RESIDUAL: the index of the first layer's operand that varies by pixel, or -1.
//   HIDDEN_TILE_OFFSET: where the tile begins in a team's shared memory. Its pixels are PROJECT_PITCH_BYTES apart.
//   HIDDEN_VECTOR: the channels that one aligned access can move, in both the hidden array and the residual.
// Params:
//   hidden: that array.
#include "chain/layers.cuh"

template <class Config>
struct HiddenTile {
  using Params = typename Config::Params;
  using Element = typename Config::Element;
  using Tile = ChainTile<Config>;
  static constexpr u32 PIXEL_BYTES = Config::PROJECT_PITCH_BYTES, VECTOR = Config::HIDDEN_VECTOR;

  static DEVICE void load_residual(const Params& params, const Tile& tile, char* patch) {
    if constexpr (Config::RESIDUAL >= 0) {
      tile.template load<Config::HIDDEN, Config::TILE_HIDDEN, PIXEL_BYTES, VECTOR>(
          params, params.source_operands[Config::RESIDUAL], patch + Config::HIDDEN_TILE_OFFSET, 0);
    }
  }

  // The lane's channels of a chunk, at its quad's pixel j.
  template <class T>
  static DEVICE Vec<T, LANE_CHANNELS>& own(char* patch, int chunk, int j) {
    char* const pixel = patch + Config::HIDDEN_TILE_OFFSET + (8 * j + Tile::quad()) * PIXEL_BYTES;
    return *reinterpret_cast<Vec<T, LANE_CHANNELS>*>(pixel + lane_channel(chunk) * sizeof(Element));
  }

  static DEVICE void store(const Params& params, const Tile& tile, const char* patch) {
    constexpr u32 CELLS = Config::HIDDEN / VECTOR;
    Team<Config>::sync();
#pragma unroll 4
    for (u32 cell = Team<Config>::thread(); cell < Config::TILE_W * CELLS; cell += Team<Config>::THREADS) {
      const u32 j = cell / CELLS, c = cell % CELLS * VECTOR;
      const Pixel<Config> pixel{tile.n, tile.p, tile.q + int(j)};
      if (pixel.q >= params.q) break;
      const char* const from = patch + Config::HIDDEN_TILE_OFFSET + Tile::place(j) * PIXEL_BYTES + c * sizeof(Element);
      Element* const to = static_cast<Element*>(params.hidden.data) + pixel.offset_in(params.hidden);
      Vec<Element, VECTOR>::load(from).store(to + (VECTOR > 1 ? c : c * params.hidden.c));
    }
  }
};
