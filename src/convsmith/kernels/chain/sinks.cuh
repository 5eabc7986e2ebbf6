// What becomes of the hidden values: they are projected, or else they are the result.
//
// A Sink is constructed from the parameters, the tile and the block's first hidden channel. It has this interface:
//     struct Chunk {                                      constructed from the sink and the index of a chunk
//       void start(LaneChannels& acc) const;              sets a pixel's depthwise accumulators
//       void take(int i, LaneChannels (&row)[OUTPUTS]);   row i of the depthwise layer's accumulators
//       void finish();
//     };
//     void finish(char* scratch);                         once the warp has taken all its chunks
//
// Config:
//   DEPTHWISE_OPERANDS_OFFSET, FIRST_DEPTHWISE_SCALAR, DEPTHWISE_BIAS: for the depthwise layer's InnerEpilogue.
//   GATHERS_SUM: whether each filter's results are also added up over the tile, for a pool that follows.
// Params:
//   depthwise_operands: the arrays that this InnerEpilogue reads.
//   slice_sums: those sums, as slices x images x filters. A tile is one slice.
#include "chain/layers.cuh"
#include "core/shuffle.cuh"

// The warps of a team take different chunks, which is split-K for the projection.
template <class Config, class Epilogue, class DepthwiseFunction>
struct ProjectingSink {
  using Tile = ChainTile<Config>;
  using Layer = Projection<Config>;
  using Mma = typename Layer::Mma;
  using Accumulator = typename Config::Accumulator;
  using Out = Output<Config, Epilogue, Layer::RUN>;
  using Activation = InnerEpilogue<Config, DepthwiseFunction, Config::DEPTHWISE_OPERANDS_OFFSET,
                                   Config::FIRST_DEPTHWISE_SCALAR, Config::DEPTHWISE_BIAS>;
  static constexpr int MMAS = Config::TILE_H * Config::MMAS_M;  // along the pixels
  const typename Config::Params& params;
  const Tile& tile;
  Mma acc[MMAS][Layer::MMAS_N] = {};

  static DEVICE void load_weights(const typename Config::Params& params) {
    Layer::load(params);
    Activation::load(params.depthwise_operands, 0);
  }

  DEVICE ProjectingSink(const typename Config::Params& params, const Tile& tile, int) : params(params), tile(tile) {}

  struct Chunk {
    ProjectingSink& sink;
    const int index;
    const Layer layer{index};
    const Activation activation{index};

    DEVICE void start(LaneChannels& acc) const { activation.start(acc); }

    DEVICE void take(int i, LaneChannels (&row)[Tile::OUTPUTS]) {
#pragma unroll
      for (LaneChannels& values : row) {
        activation.apply(sink.params, values);
        // A channel past the last has weights of zero, but its epilogue may have made it NaN.
#pragma unroll
        for (int c = 0; c < LANE_CHANNELS; ++c) {
          if (Config::HIDDEN % CHUNK && lane_channel(index) + c >= Config::HIDDEN) values[c] = 0;
        }
      }
#pragma unroll
      for (int m = 0; m < Config::MMAS_M; ++m) layer.multiply(sink.acc[i * Config::MMAS_M + m], row + 2 * m);
    }
    DEVICE void finish() const {}
  };

  DEVICE void finish([[maybe_unused]] char* scratch) const {
    if constexpr (Config::SPLIT == 1) store<MMAS, Layer::RUNS>(acc, 0, 0);
    else add_splits_and_store(reinterpret_cast<Vec<Accumulator, 4>*>(scratch) + threadIdx.x % 32);
  }

 private:
  static constexpr int MMAS_IN_RUN = Layer::RUN / 2;

  template <int MMAS_DOWN, int RUNS_>
  struct Fragment {
    static constexpr int ROWS = 2 * MMAS_DOWN, RUNS = RUNS_, RUN = Layer::RUN, ADJACENT = 1;
    static constexpr int BATCH = ROWS * RUNS * RUN <= 96 ? ROWS : 2;
    const Mma (&acc)[MMAS_DOWN][RUNS * MMAS_IN_RUN];
    DEVICE void read(int i, int run, Accumulator (&values)[RUN]) const {
#pragma unroll
      for (int k = 0; k < RUN; ++k) values[k] = acc[i / 2][(run * RUN + k) / 2][i % 2 * 2 + k % 2];
    }
  };

  // Stores a part of the tile, which begins at this mma.sync tile along the pixels and at this run of filters.
  template <int MMAS_DOWN, int RUNS>
  DEVICE void store(const Mma (&part)[MMAS_DOWN][RUNS * MMAS_IN_RUN], int first_mma, int first_run) const {
    typename Out::Channels runs[RUNS];
#pragma unroll
    for (int j = 0; j < RUNS; ++j)
      runs[j] = Out::channels(params, 0, (4 * (first_run + j) + threadIdx.x % 4) * Layer::RUN);
    store_fragment<Config, Epilogue>(params, Fragment<MMAS_DOWN, RUNS>{part}, runs, [&](int i) {
      const u32 output = 2 * first_mma + i;
      return tile.pixel(params, output / Tile::OUTPUTS, output % Tile::OUTPUTS);
    });
  }

  // Every warp writes its accumulators over the patch. Each then adds up some parts of the tile, in a fixed order.
  DEVICE void add_splits_and_store(Vec<Accumulator, 4>* lane_partials) const {
    const auto partial = [&](int split, int m, int n) {
      return lane_partials + 32 * ((split * MMAS + m) * Layer::MMAS_N + n);
    };
    Team<Config>::sync();  // no warp still reads the patch
#pragma unroll
    for (int i = 0; i < MMAS * Layer::MMAS_N; ++i) {
      const int m = i / Layer::MMAS_N, n = i % Layer::MMAS_N;
      *partial(Team<Config>::warp(), m, n) = Vec<Accumulator, 4>::cast(acc[m][n].acc);
    }
    Team<Config>::sync();
#pragma unroll 1
    for (u32 part = Team<Config>::warp(); part < MMAS * Layer::RUNS; part += Config::SPLIT) {
      const int m = part / Layer::RUNS, run = part % Layer::RUNS;
      Mma sums[1][MMAS_IN_RUN] = {};
#pragma unroll
      for (int i = 0; i < Config::SPLIT * MMAS_IN_RUN; ++i) {
        const Vec<Accumulator, 4> terms = *partial(i / MMAS_IN_RUN, m, run * MMAS_IN_RUN + i % MMAS_IN_RUN);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[0][i % MMAS_IN_RUN].acc[k] += terms.words[k];
      }
      store<1, 1>(sums, m, run);
    }
  }
};

// Without a projection, the depthwise layer is the last, and Epilogue is its own. A quad stores 32 adjacent bytes.
template <class Config, class Epilogue>
struct StoringSink {
  using Tile = ChainTile<Config>;
  using Out = Output<Config, Epilogue, LANE_CHANNELS>;
  const typename Config::Params& params;
  const Tile& tile;
  const int first_channel;

  static DEVICE void load_weights(const typename Config::Params&) {}

  struct Chunk {
    const StoringSink& sink;
    const int index;
    const typename Out::Channels run = Out::channels(sink.params, 0, sink.first_channel + lane_channel(index));
    LaneChannels sums = {};

    DEVICE void start(LaneChannels& acc) const { acc[0] = acc[1] = acc[2] = acc[3] = 0; }

    DEVICE void take(int i, LaneChannels (&row)[Tile::OUTPUTS]) {
      const auto& params = sink.params;
#pragma unroll
      for (int j = 0; j < Tile::OUTPUTS; ++j)
        Out::apply(params, sink.tile.pixel(params, i, j).clamped, run, row[j], row[j]);
#pragma unroll
      for (int j = 0; j < Tile::OUTPUTS; ++j) {
        const PredicatedPixel<Config> at = sink.tile.pixel(params, i, j);
        if (!at.valid) continue;
        Out::store(params, at.pixel.offset_in(params.y), run, row[j]);
#pragma unroll
        for (int c = 0; c < LANE_CHANNELS; ++c) sums[c] += row[j][c];
      }
    }

    DEVICE void finish() {
      if constexpr (Config::GATHERS_SUM) {
        const auto& params = sink.params;
        f32* const slice =
            static_cast<f32*>(params.slice_sums.data) + (i64(sink.tile.slice) * params.n + sink.tile.n) * Config::K;
#pragma unroll
        for (int c = 0; c < LANE_CHANNELS; ++c) {
#pragma unroll
          for (int distance = 4; distance < 32; distance *= 2) sums[c] += shuffle_xor(sums[c], distance);
          if (Tile::quad() == 0 && Out::valid(run, c)) slice[run.first + c] = sums[c];
        }
      }
    }
  };

  DEVICE void finish(char*) const {}
};
