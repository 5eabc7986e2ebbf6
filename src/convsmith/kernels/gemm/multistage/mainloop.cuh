// The implicit GEMM of the families whose threads both load and multiply.
//
// A block owns TILE_M rows of operand A by TILE_N of operand B, and with split-K one share of the reduction. Two
// loaders keep a ring of STAGES shared tiles ahead of the Atom, which holds the sums in registers. A step is cut into
// slices; the atom reads the next slice's fragments while it multiplies this one's, across steps too.
//
// An Atom names the layouts of its two tiles, and is a Fragment that says which rows and columns it holds. A Work says
// what the operands are, and where a row of sums goes.
#include "epilogue/store_fragment.cuh"
#include "gemm/multistage/tile_loader.cuh"

// fprop and dgrad: pixels by filters. Filters vary fastest, so blocks that run together read the same pixels.
template <class Config>
struct ImageWork {
  using Params = typename Config::Params;
  using Count = typename Config::Count;
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N), COLUMNS = TILES_N * Config::GROUPS;
  const Params& params;
  const int first_column = blockIdx.x % TILES_N * Config::TILE_N, group = blockIdx.x / TILES_N % Config::GROUPS;
  const Phase<Config> phase = Phase<Config>::at(blockIdx.x / COLUMNS % Phase<Config>::COUNT);
  const Count first_row = Count(blockIdx.x / COLUMNS / Phase<Config>::COUNT) * Config::TILE_M;

  DEVICE WindowSource<Config> a() const { return {params, group, first_row, phase}; }
  DEVICE FilterSource<Config> b() const { return {params, group, first_column, phase}; }
  DEVICE int steps() const { return ceil_div(phase.taps() * Config::C, Config::TILE_K); }

  DEVICE Site<Config> site(int row) const {
    const Count m = first_row + row;
    auto pixel = phase.placed(Pixel<Config>::of_result(params, lesser<Count>(m, params.pixels - 1)));
    // With split-K the result is a workspace that holds one batch of partial sums per share.
    if constexpr (Config::SPLIT) pixel.n += blockIdx.y * params.n;
    const bool inside = phase.in_result(params, pixel);
    return {pixel, inside ? pixel : Pixel<Config>{}, inside && m < params.pixels};
  }
};

// wgrad: filters by the K weights of one. To the output map, a filter is a pixel and a share is an image.
template <class Config>
struct WeightWork {
  using Params = typename Config::Params;
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N);
  static constexpr u32 TILES_M = ceil_div(Config::FILTERS, Config::TILE_M);
  static constexpr int group = 0;
  const Params& params;
  const int first_column = blockIdx.x % TILES_N * Config::TILE_N;
  const int first_row = blockIdx.x / TILES_N % TILES_M * Config::TILE_M, own_group = blockIdx.x / (TILES_N * TILES_M);

  DEVICE GradientSource<Config> a() const { return {params, own_group, first_row}; }
  DEVICE TapSource<Config> b() const { return {{params, own_group}, first_column}; }
  DEVICE int steps() const { return (params.pixels + Config::TILE_K - 1) / Config::TILE_K; }

  DEVICE Site<Config> site(int row) const {
    const Pixel<Config> filter{int(blockIdx.y), 0, own_group * Config::FILTERS + first_row + row};
    return {filter, filter, first_row + row < Config::FILTERS};
  }
};

// Fills stages of the ring: a tile of A, then one of B.
template <class Config, class Atom, class A, class B>
struct StageLoader {
  Loader<Config, A, typename Atom::TileA, Config::A_ASYNC> a;
  Loader<Config, B, typename Atom::TileB, Config::B_ASYNC> b;

  DEVICE void fetch(int step, char* stage) {
    a.fetch(step, stage);
    b.fetch(step, stage + Config::TILE_B);
  }
  DEVICE void land(char* stage) const {
    a.land(stage);
    b.land(stage + Config::TILE_B);
  }
};

template <class Config, class Atom, class Loaders>
DEVICE void multiply_steps(Atom& atom, Loaders& loader, int first, int last) {
  constexpr int STAGES = Config::STAGES;
  constexpr bool ASYNC = Config::A_ASYNC || Config::B_ASYNC;
  static_assert(Atom::SLICES % 2 == 0, "the two fragment buffers must swap back within a step");
  char* const ring = ptx::shared_memory();

  // Past this, the oldest stage in flight is complete, and no thread still reads the stage before it.
  const auto await_stage = [] {
    if constexpr (ASYNC) ptx::cp_async_wait<STAGES - 2>();
    ptx::sync_block();
  };

  constexpr int UNROLLED = (Config::A_ASYNC && Config::B_ASYNC) ? STAGES - 1 : 1;  // held loads cannot overlap anyway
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
  atom.load(0, ring, ring + Config::TILE_B);
#pragma unroll 1
  for (int step = first; step < last; ++step) {
    const bool refill = step + STAGES - 1 < last;
    if (refill) loader.fetch(step + STAGES - 1, ring + filling);
    if constexpr (ASYNC) ptx::cp_async_commit();
#pragma unroll
    for (int slice = 0; slice < Atom::SLICES - 1; ++slice) {
      atom.load(slice + 1, ring + reading, ring + reading + Config::TILE_B);
      atom.multiply(slice);
    }

    if (refill) loader.land(ring + filling);
    await_stage();
    filling = reading;
    // After the last step the stage stays put, so that the fragments loaded in vain are at least defined.
    if (step + 1 < last) reading = reading == (STAGES - 1) * Config::STAGE_BYTES ? 0 : reading + Config::STAGE_BYTES;
    atom.load(0, ring + reading, ring + reading + Config::TILE_B);
    atom.multiply(Atom::SLICES - 1);
  }
}

template <class Config, class Epilogue, class Atom>
DEVICE void tiled_gemm(const typename Config::Params& params) {
  static_assert(Atom::TileA::BYTES <= Config::TILE_B && Config::TILE_B + Atom::TileB::BYTES <= Config::STAGE_BYTES,
                "the tiles must fit the stage that the host laid out");
  if constexpr (Config::DEPENDENT) ptx::launch_dependents();

  const Choose<Config::WGRAD, WeightWork<Config>, ImageWork<Config>> work{params};
  int first = 0, last = work.steps();
  if constexpr (Config::SPLIT) {
    first = blockIdx.y * params.steps_per_share;
    last = lesser(last, first + params.steps_per_share);
  }
  StageLoader<Config, Atom, decltype(work.a()), decltype(work.b())> loader{work.a(), work.b()};
  Atom atom;
  if constexpr (Config::DEPENDENT) ptx::wait_for_earlier_grids();
  if (!Config::PHASED || first < last) multiply_steps<Config>(atom, loader, first, last);

  using Out = Output<Config, Epilogue, Atom::RUN>;
  typename Out::Filters runs[Atom::RUNS];
#pragma unroll
  for (int j = 0; j < Atom::RUNS; ++j) runs[j] = Out::filters(params, work.group, work.first_column + atom.column(j));
  store_fragment<Config, Epilogue>(params, atom, runs, [&](int row) { return work.site(atom.row(row)); });
}
