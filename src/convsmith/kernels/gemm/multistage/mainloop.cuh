// The multistage implicit GEMM of the mma and simt families, in which every thread both loads and multiplies.
//
// A block computes a TILE_M x TILE_N tile; with split-K, blockIdx.y selects its part of the reduction. The loads run
// STAGES - 1 k-tiles ahead of the multiplication. A k-tile is cut into k-blocks, and the fragments of the next k-block
// are read from shared memory while this one is multiplied, also from one k-tile to the next.
//
// Config:
//   STAGES, STAGE_BYTES: the pipeline stages in shared memory, and the size of one.
//   B_OFFSET: where operand B begins within a stage. A comes first.
//   A_ASYNC, B_ASYNC: whether each operand is loaded by cp.async.
//   SPLIT: whether this is split-K. The result is then a workspace with one batch of images for each split.
// Params:
//   k_tiles_per_split: the length of a split.
//
// An Atom holds a thread's accumulators and multiplies. It is a Fragment (see store_fragment.cuh) that also has:
//     using LayoutA, LayoutB;               see tile_loader.cuh
//     static constexpr int K_BLOCKS;        in a k-tile
//     void load(int k_block, const char* tile_a, const char* tile_b);
//     void mma(int k_block);
//     void make_rows_adjacent();            after the last mma; from then on, the rows are as `row` says
//     int row(int i) const, column(int run) const;     within the block's tile
#include "epilogue/store_fragment.cuh"
#include "gemm/multistage/tile_loader.cuh"
#include "gemm/tile_scheduler.cuh"

// A block's tile in fprop or dgrad: its two iterators, the length of its reduction, and where each row is stored.
template <class Config>
struct FpropTile {
  using Count = typename Config::Count;
  const typename Config::Params& params;
  const FpropTileCoord<Config> coord{blockIdx.x};
  const int first_n = coord.first_n(), group = coord.group();
  const Phase<Config> phase = Phase<Config>::at(coord.tile_m() % Phase<Config>::COUNT);
  const Count first_m = Count(coord.tile_m() / Phase<Config>::COUNT) * Config::TILE_M;

  DEVICE Im2colIterator<Config> a() const { return {params, group, first_m, phase}; }
  DEVICE FilterIterator<Config> b() const { return {params, group, first_n, phase}; }
  DEVICE int k_tiles() const { return ceil_div(phase.taps() * Config::C, Config::TILE_K); }

  DEVICE PredicatedPixel<Config> pixel(int row) const {
    const Count m = first_m + row;
    auto pixel = phase.to_result(Pixel<Config>::of_result(params, math::min<Count>(m, params.pixels - 1)));
    if constexpr (Config::SPLIT) pixel.n += blockIdx.y * params.n;
    const bool inside = phase.in_result(params, pixel);
    return {pixel, inside ? pixel : Pixel<Config>{}, inside && m < params.pixels};
  }
};

// The same for wgrad. The epilogue sees its result as one group, with a pixel for each filter and an image for each
// split.
template <class Config>
struct WgradTile {
  static constexpr int group = 0;
  const typename Config::Params& params;
  const WgradTileCoord<Config> coord{blockIdx.x};
  const int first_n = coord.first_n(), first_m = coord.first_m(), conv_group = coord.group();

  DEVICE GradientIterator<Config> a() const { return {params, conv_group, first_m}; }
  DEVICE TransposedIm2colIterator<Config> b() const { return {{params, conv_group}, first_n}; }
  DEVICE int k_tiles() const { return (params.pixels + Config::TILE_K - 1) / Config::TILE_K; }

  DEVICE PredicatedPixel<Config> pixel(int row) const {
    const Pixel<Config> filter{int(blockIdx.y), 0, conv_group * Config::FILTERS + first_m + row};
    return {filter, filter, first_m + row < Config::FILTERS};
  }
};

// Fills one pipeline stage with both operands.
template <class Config, class Atom, class IteratorA, class IteratorB>
struct StageLoader {
  TileLoader<Config, IteratorA, typename Atom::LayoutA, Config::A_ASYNC> a;
  TileLoader<Config, IteratorB, typename Atom::LayoutB, Config::B_ASYNC> b;

  DEVICE void load(int k_tile, char* stage) {
    a.load(k_tile, stage);
    b.load(k_tile, stage + Config::B_OFFSET);
  }
  DEVICE void store(char* stage) const {
    a.store(stage);
    b.store(stage + Config::B_OFFSET);
  }
};

// Accumulates the k-tiles from `first` to before `last`.
template <class Config, class Atom, class Loader>
DEVICE void mainloop(Atom& atom, Loader& loader, int first, int last) {
  constexpr int STAGES = Config::STAGES;
  constexpr bool ASYNC = Config::A_ASYNC || Config::B_ASYNC;
  static_assert(Atom::K_BLOCKS % 2 == 0, "every k-tile must begin on the same one of the two fragment buffers");
  char* const smem = ptx::shared_memory();

  // After this, the oldest stage in flight is complete, and no thread still reads the stage before it.
  const auto wait_for_stage = [] {
    if constexpr (ASYNC) ptx::cp_async_wait<STAGES - 2>();
    ptx::sync_block();
  };

  // The prologue. Loads that wait in registers cannot overlap, so unrolling those would gain nothing.
  constexpr int UNROLLED = (Config::A_ASYNC && Config::B_ASYNC) ? STAGES - 1 : 1;
#pragma unroll UNROLLED
  for (int i = 0; i < STAGES - 1; ++i) {
    if (first + i < last) {
      loader.load(first + i, smem + i * Config::STAGE_BYTES);
      loader.store(smem + i * Config::STAGE_BYTES);
    }
    if constexpr (ASYNC) ptx::cp_async_commit();
  }
  wait_for_stage();

  ptx::pin_register(first);  // if NVRTC knows the trip count, it may unroll the loop in spite of the pragma, and spill
  int read = 0, write = (STAGES - 1) * Config::STAGE_BYTES;  // the byte offsets of two stages
  atom.load(0, smem, smem + Config::B_OFFSET);
#pragma unroll 1
  for (int k_tile = first; k_tile < last; ++k_tile) {
    const bool refill = k_tile + STAGES - 1 < last;
    if (refill) loader.load(k_tile + STAGES - 1, smem + write);
    if constexpr (ASYNC) ptx::cp_async_commit();
#pragma unroll
    for (int k_block = 0; k_block < Atom::K_BLOCKS - 1; ++k_block) {
      atom.load(k_block + 1, smem + read, smem + read + Config::B_OFFSET);
      atom.mma(k_block);
    }

    if (refill) loader.store(smem + write);
    wait_for_stage();
    write = read;
    // After the last k-tile, `read` stays where it is, so that the unused fragments come from initialised memory.
    if (k_tile + 1 < last) read = read == (STAGES - 1) * Config::STAGE_BYTES ? 0 : read + Config::STAGE_BYTES;
    atom.load(0, smem + read, smem + read + Config::B_OFFSET);
    atom.mma(Atom::K_BLOCKS - 1);
  }
}

template <class Config, class Epilogue, class Atom>
DEVICE void multistage_gemm(const typename Config::Params& params) {
  static_assert(Atom::LayoutA::BYTES <= Config::B_OFFSET, "operand A must fit the room that the host gave it");
  static_assert(Config::B_OFFSET + Atom::LayoutB::BYTES <= Config::STAGE_BYTES, "operand B must fit the stage");
  Pdl<Config>::launch_dependents();

  const conditional_t<Config::WGRAD, WgradTile<Config>, FpropTile<Config>> tile{params};
  int first = 0, last = tile.k_tiles();
  if constexpr (Config::SPLIT) {
    first = blockIdx.y * params.k_tiles_per_split;
    last = math::min(last, first + params.k_tiles_per_split);
  }
  StageLoader<Config, Atom, decltype(tile.a()), decltype(tile.b())> loader{tile.a(), tile.b()};
  Atom atom;
  Pdl<Config>::wait();
  if (!Config::PHASED || first < last) mainloop<Config>(atom, loader, first, last);  // a phase may have no taps

  using Out = Output<Config, Epilogue, Atom::RUN>;
  typename Out::Channels runs[Atom::RUNS];
#pragma unroll
  for (int j = 0; j < Atom::RUNS; ++j) runs[j] = Out::channels(params, tile.group, tile.first_n + atom.column(j));
  atom.make_rows_adjacent();
  store_fragment<Config, Epilogue>(params, atom, runs, [&](int row) { return tile.pixel(atom.row(row)); });
}
