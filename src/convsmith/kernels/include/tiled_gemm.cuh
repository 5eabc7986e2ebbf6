// The implicit GEMM of the families whose threads both load and multiply.
//
// A block owns TILE_M pixels by TILE_N filters of one group, and with split-K one share of the reduction. Two loaders
// keep a ring of STAGES shared tiles ahead of the Atom, which holds the sums in registers. A step is cut into slices;
// the atom reads the next slice's fragments while it multiplies this one's, across steps too.
//
// An Atom names the layouts of its two tiles, and is a Fragment that says which pixels and filters it holds.
#include "fragment.cuh"
#include "loader.cuh"

// Fills stages of the ring: a tile of pixels, then one of filters.
template <class Config, class Atom>
struct StageLoader {
  Loader<Config, WindowSource<Config>, typename Atom::PixelTile, Config::X_ASYNC> pixels;
  Loader<Config, FilterSource<Config>, typename Atom::FilterTile, Config::F_ASYNC> filters;

  DEVICE void fetch(int step, char* stage) {
    pixels.fetch(step, stage);
    filters.fetch(step, stage + Config::FILTER_TILE);
  }
  DEVICE void land(char* stage) const {
    pixels.land(stage);
    filters.land(stage + Config::FILTER_TILE);
  }
};

template <class Config, class Atom>
DEVICE void multiply_steps(Atom& atom, StageLoader<Config, Atom>& loader, int first, int last) {
  constexpr int STAGES = Config::STAGES;
  constexpr bool ASYNC = Config::X_ASYNC || Config::F_ASYNC;
  static_assert(Atom::SLICES % 2 == 0, "the two fragment buffers must swap back within a step");
  char* const ring = ptx::shared_memory();

  // Past this, the oldest stage in flight is complete, and no thread still reads the stage before it.
  const auto await_stage = [] {
    if constexpr (ASYNC) ptx::cp_async_wait<STAGES - 2>();
    ptx::sync_block();
  };

  constexpr int UNROLLED = (Config::X_ASYNC && Config::F_ASYNC) ? STAGES - 1 : 1;  // held loads cannot overlap anyway
#pragma unroll UNROLLED
  for (int i = 0; i < STAGES - 1; ++i) {
    if (first + i < last) {
      loader.fetch(first + i, ring + i * Config::STAGE_BYTES);
      loader.land(ring + i * Config::STAGE_BYTES);
    }
    if constexpr (ASYNC) ptx::cp_async_commit();
  }
  await_stage();

  ptx::pin_register(first);  // given their count, NVRTC may unroll all the steps in spite of the pragma, and spill
  int reading = 0, filling = (STAGES - 1) * Config::STAGE_BYTES;
  atom.load(0, ring, ring + Config::FILTER_TILE);
#pragma unroll 1
  for (int step = first; step < last; ++step) {
    const bool refill = step + STAGES - 1 < last;
    if (refill) loader.fetch(step + STAGES - 1, ring + filling);
    if constexpr (ASYNC) ptx::cp_async_commit();
#pragma unroll
    for (int slice = 0; slice < Atom::SLICES - 1; ++slice) {
      atom.load(slice + 1, ring + reading, ring + reading + Config::FILTER_TILE);
      atom.multiply(slice);
    }

    if (refill) loader.land(ring + filling);
    await_stage();
    filling = reading;
    // After the last step the stage stays put, so that the fragments loaded in vain are at least defined.
    if (step + 1 < last) reading = reading == (STAGES - 1) * Config::STAGE_BYTES ? 0 : reading + Config::STAGE_BYTES;
    atom.load(0, ring + reading, ring + reading + Config::FILTER_TILE);
    atom.multiply(Atom::SLICES - 1);
  }
}

template <class Config, class Epilogue, class Atom>
DEVICE void store_sums(const typename Config::Params& params, const Atom& atom, int group,
                       typename Config::Count first_pixel, int first_filter) {
  using Count = typename Config::Count;
  using Out = Output<Config, Epilogue, Atom::RUN>;
  typename Out::Filters runs[Atom::RUNS];
#pragma unroll
  for (int j = 0; j < Atom::RUNS; ++j) runs[j] = Out::filters(params, group, first_filter + atom.column(j));

  store_fragment<Config, Epilogue>(params, atom, runs, [&](int row) {
    const Count m = first_pixel + atom.row(row);
    auto pixel = Pixel<Config>::of_result(params, lesser<Count>(m, params.pixels - 1));
    // With split-K the result is a workspace that holds one batch of partial sums per share.
    if constexpr (Config::SPLIT) pixel.n += blockIdx.y * params.n;
    return Site<Config>{pixel, pixel, m < params.pixels};
  });
}

template <class Config, class Epilogue, class Atom>
DEVICE void tiled_gemm(const typename Config::Params& params) {
  using Count = typename Config::Count;
  using PixelTile = typename Atom::PixelTile;
  using FilterTile = typename Atom::FilterTile;
  static_assert(
      PixelTile::BYTES <= Config::FILTER_TILE && Config::FILTER_TILE + FilterTile::BYTES <= Config::STAGE_BYTES,
      "the tiles must fit the stage that the host laid out");
  if constexpr (Config::DEPENDENT) ptx::launch_dependents();

  // Filters vary fastest, so blocks that run together read the same pixels.
  constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N);
  const int first_filter = blockIdx.x % TILES_N * Config::TILE_N, group = blockIdx.x / TILES_N % Config::GROUPS;
  const Count first_pixel = Count(blockIdx.x / (TILES_N * Config::GROUPS)) * Config::TILE_M;
  int first = 0, last = ceil_div(Config::R * Config::S * Config::C, Config::TILE_K);
  if constexpr (Config::SPLIT) {
    first = blockIdx.y * params.steps_per_share;
    last = lesser(last, first + params.steps_per_share);
  }

  StageLoader<Config, Atom> loader{WindowSource<Config>{params, group, first_pixel},
                                   FilterSource<Config>{params, group, first_filter}};
  Atom atom;
  if constexpr (Config::DEPENDENT) ptx::wait_for_earlier_grids();
  multiply_steps(atom, loader, first, last);
  store_sums<Config, Epilogue>(params, atom, group, first_pixel, first_filter);
}
