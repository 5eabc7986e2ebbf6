// The chain family: a pointwise expansion, a depthwise layer and a pointwise projection, or a part of that sequence.
// All three are an inverted residual block, and the two pointwise layers alone are an MLP. A projection alone
// may have a prologue.
//
// The hidden channels pass from layer to layer in registers. A warp takes 16 of them at a time, and walks down
// its tile: it expands one row of the patch on tensor cores, takes the halo's columns from its neighbouring lanes, and
// adds the row to the depthwise accumulators of all the windows that it is in. Each finished row is one A fragment of
// the projection. Only the halo's rows and columns are expanded twice.
//
// A block loads its weights once, while the previous grid still runs. Its warps form teams of one or more, and each
// team computes one tile after another. Teams never wait for each other, so one's loads and stores overlap the others'
// arithmetic.
//
// R, S and the strides are those of the depthwise layer, C counts the channels of the input, and K those of the result.
//
// Config:
//   HAS_EXPANSION, HAS_PROJECTION: whether the chain has those layers.
//   TEAMS_OFFSET, TEAM_BYTES: where the teams' patches begin in shared memory, and the room that each team has.
#include "chain/sinks.cuh"
#include "chain/sources.cuh"
#include "core/pdl.cuh"

struct SourceFunction;
struct DepthwiseFunction;

// Takes one chunk from the source to the sink, through the depthwise layer.
//
// The last quad takes its halo from the first. In a tile that spans its image, that is the padding on the left, whose
// zeros serve on the right too. In any other tile, those outputs lie past TILE_W.
template <class Config, class SourceChunk, class SinkChunk>
struct DepthwiseWalk {
  using Tile = ChainTile<Config>;
  static constexpr int INPUTS = Tile::INPUTS, SPAN = (Tile::OUTPUTS - 1) * Config::STRIDE_W + Config::S;
  const SourceChunk& source;
  SinkChunk& sink;
  const DepthwiseTaps<Config> layer;
  LaneChannels rows[Tile::ROWS][math::max(SPAN, INPUTS)], acc[Config::TILE_H][Tile::OUTPUTS];  // few are alive at once

  // Takes row I of the patch, and then the next, until `outputs` rows are done. That test also ends a basic block. In a
  // single block, ptxas would expand all the rows first, and run out of registers.
  template <int I = 0>
  DEVICE void run(int outputs) {
    constexpr int STRIDE = Config::STRIDE_H, TOP = I - (Config::R - 1);  // of a window that ends in this row
    if constexpr (I == 0) source.begin(0, rows[0]);
    if constexpr (I + 1 < Tile::ROWS) source.begin(I + 1, rows[I + 1]);
    source.finish(I, rows[I]);
    take_halo(rows[I]);
    if constexpr (I % STRIDE == 0 && I / STRIDE < Config::TILE_H) {
#pragma unroll
      for (LaneChannels& pixel : acc[I / STRIDE]) sink.start(pixel);
    }
    unrolled<Config::R>([&](auto filter_row) {
      constexpr int R = decltype(filter_row)::VALUE, OUTPUT = (I - R) / STRIDE;
      if constexpr (I >= R && (I - R) % STRIDE == 0 && OUTPUT < Config::TILE_H) layer.add_row(acc[OUTPUT], rows[I], R);
    });
    constexpr bool ENDS_WINDOW = TOP >= 0 && TOP % STRIDE == 0;
    if constexpr (ENDS_WINDOW) sink.take(TOP / STRIDE, acc[TOP / STRIDE]);
    if constexpr (I + 1 < Tile::ROWS) {
      if (!ENDS_WINDOW || TOP / STRIDE + 1 < outputs) run<I + 1>(outputs);
    }
  }

  static DEVICE void take_halo(LaneChannels* row) {
#pragma unroll
    for (int j = INPUTS; j < SPAN; ++j) {
      const int neighbour = (threadIdx.x + j / INPUTS * 4) % 32;
#pragma unroll
      for (int c = 0; c < LANE_CHANNELS; ++c) row[j][c] = shuffle(row[j % INPUTS][c], neighbour);
    }
  }
};

template <class Config, class Source, class Sink>
DEVICE void compute_tile(const typename Config::Params& params, const ChainTile<Config>& tile, char* patch,
                         int first_channel) {
  const int chunks = ceil_div(math::min(Config::TILE_HIDDEN, Config::HIDDEN - first_channel), CHUNK);
  const Source source{params, tile, patch};
  Sink sink{params, tile, first_channel};
#pragma unroll 1
  for (int chunk = Team<Config>::warp(); chunk < chunks; chunk += Config::SPLIT) {
    const typename Source::Chunk from{source, chunk};
    typename Sink::Chunk to{sink, chunk};
    if constexpr (Config::HAS_DEPTHWISE) {
      using Walk = DepthwiseWalk<Config, typename Source::Chunk, typename Sink::Chunk>;
      Walk{from, to, DepthwiseTaps<Config>{chunk}}.run(params.p - tile.p);
    } else {
      LaneChannels row[ChainTile<Config>::OUTPUTS];
      from.begin(0, row);
      from.finish(0, row);
      to.take(0, row);
    }
    to.finish();
  }
  if constexpr (Config::STORES_HIDDEN) HiddenTile<Config>::store(params, tile, patch);
  sink.finish(patch);
}

template <class Config, class Epilogue, class First = SourceFunction, class Depthwise = DepthwiseFunction>
DEVICE void kernel_main(const typename Config::Params& params) {
  using Tile = ChainTile<Config>;
  using Source = conditional_t<Config::HAS_EXPANSION, ExpandingSource<Config, First>, PatchSource<Config, First>>;
  using Sink =
      conditional_t<Config::HAS_PROJECTION, ProjectingSink<Config, Epilogue, Depthwise>, StoringSink<Config, Epilogue>>;
  // A projection needs all the hidden channels. Without one, blockIdx.y divides them.
  const int first_channel = Config::TILE_HIDDEN < Config::HIDDEN ? blockIdx.y * Config::TILE_HIDDEN : 0;
  Pdl<Config>::launch_dependents();
  Sink::load_weights(params);
  Source::load_weights(params, first_channel);
  if constexpr (Config::HAS_DEPTHWISE) DepthwiseTaps<Config>::load(params, first_channel);

  // Every block's first team gets a tile before any second team does, which spreads a small grid over the SMs.
  int index = Team<Config>::index() * gridDim.x + blockIdx.x;
  char* const patch = ptx::shared_memory() + Config::TEAMS_OFFSET + Team<Config>::index() * Config::TEAM_BYTES;
  const auto tile = [&] { return Tile::at(params, in_order(params, index, params.tiles)); };
  const auto load_patch = [&] {
    tile().template load<Config::C, Config::PATCH_C, Config::PIXEL_BYTES, Config::X_VECTOR>(
        params, params.x, patch, Config::HAS_EXPANSION ? 0 : first_channel);
    HiddenTile<Config>::load_residual(params, tile(), patch);
  };
  Pdl<Config>::wait();
  if (index < params.tiles) load_patch();
  wait_for_copies<Config>();  // the weights too
#pragma unroll 1
  while (index < params.tiles) {
    compute_tile<Config, Source, Sink>(params, tile(), patch, first_channel);
    if ((index += Team<Config>::COUNT * gridDim.x) >= params.tiles) return;
    Team<Config>::sync();  // no lane still reads what the next patch overwrites
    load_patch();
    Tile::wait_for_patch();
  }
}
