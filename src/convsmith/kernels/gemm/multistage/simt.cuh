// The simt family: the tiled implicit GEMM on ordinary fused multiply-adds, for every type and GPU.
//
// Loads pass through registers, where they are widened, and shared memory holds one term of many rows side by side. A
// thread then reads 4 rows of either operand at once, and multiplies THREAD_M by THREAD_N of them per term.
#include "gemm/multistage/mainloop.cuh"

// TILE_K terms of ROWS sums each. Every band of 4 terms is skewed, which spreads a warp's stores over all banks.
template <class Config, int ROWS_>
struct TermTile {
  using Sum = typename Config::Sum;
  static constexpr bool TURNED = Config::WGRAD;
  static constexpr int ROWS = ROWS_, CHUNK = 4;
  static constexpr int TERM_BYTES = ROWS * sizeof(Sum), BAND_BYTES = CHUNK * TERM_BYTES + Config::SKEW_BYTES;
  static constexpr int BYTES = Config::TILE_K / CHUNK * BAND_BYTES;

  static DEVICE int source_row(int row) { return row; }
  static DEVICE int cell(u32 row, u32 term) {
    return term / CHUNK * BAND_BYTES + term % CHUNK * TERM_BYTES + row * sizeof(Sum);
  }
  static DEVICE int offset(int line, int chunk) {
    return TURNED ? cell(chunk * CHUNK, line) : cell(line, chunk * CHUNK);
  }

  template <class Piece, int PIECES>
  static DEVICE void store(char* chunk, const Piece (&pieces)[PIECES]) {
    constexpr int WIDTH = CHUNK / PIECES, TOGETHER = TURNED ? 16 / sizeof(Sum) : 1;
    Sum values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) values[i] = pieces[i / WIDTH].template get<Sum>(i % WIDTH);
#pragma unroll
    for (int i = 0; i < CHUNK; i += TOGETHER) {
      Pack<Sum, TOGETHER>::of(values + i).store(chunk + (TURNED ? cell(i, 0) : cell(0, i)));
    }
  }

  // Reads one term of runs of 4 rows, which start SPACING rows apart.
  template <int SPACING, int COUNT>
  static DEVICE void read(const char* tile, int term, int first_row, Sum (&values)[COUNT]) {
    constexpr int WIDTH = 16 / sizeof(Sum);
    const char* const line = tile + cell(first_row, term);
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      const auto pack = Pack<Sum, WIDTH>::load(line + (i / 4 * SPACING + i % 4) * sizeof(Sum));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) values[i + j] = pack.words[j];
    }
  }
};

template <class Config>
struct FmaAtom {
  using Sum = typename Config::Sum;
  using TileA = TermTile<Config, Config::TILE_M>;
  using TileB = TermTile<Config, Config::TILE_N>;
  static constexpr int SLICES = Config::TILE_K, ROWS = Config::THREAD_M, RUN = 4, RUNS = Config::THREAD_N / RUN;
  static constexpr int ADJACENT = 4, BATCH = 2;
  static constexpr int THREADS_M = Config::TILE_M / Config::THREAD_M, THREADS_N = Config::TILE_N / Config::THREAD_N;
  // A warp is 4 threads down by 8 across where it can be: its reads then span at most 128 bytes of either tile.
  static constexpr u32 LANES_N = lesser(THREADS_N, 8);

  const int first_row = threadIdx.x / LANES_N % THREADS_M * 4;
  const int first_column = (threadIdx.x / (LANES_N * THREADS_M) * LANES_N + threadIdx.x % LANES_N) * RUN;
  Sum a[2][Config::THREAD_M], b[2][Config::THREAD_N];
  Sum sums[Config::THREAD_M][Config::THREAD_N] = {};

  DEVICE void load(int slice, const char* tile_a, const char* tile_b) {
    TileA::template read<THREADS_M * 4>(tile_a, slice, first_row, a[slice % 2]);
    TileB::template read<THREADS_N * RUN>(tile_b, slice, first_column, b[slice % 2]);
  }

  // Goes to and fro, so that each instruction shares an operand with the one before and finds it in the reuse cache.
  DEVICE void multiply(int slice) {
#pragma unroll
    for (int i = 0; i < Config::THREAD_M; ++i) {
#pragma unroll
      for (int along = 0; along < Config::THREAD_N; ++along) {
        const int j = i % 2 ? Config::THREAD_N - 1 - along : along;
        sums[i][j] = ptx::fma(a[slice % 2][i], b[slice % 2][j], sums[i][j]);
      }
    }
  }

  DEVICE int row(int i) const { return first_row + i / 4 * (THREADS_M * 4) + i % 4; }
  DEVICE int column(int run) const { return first_column + run * (THREADS_N * RUN); }
  DEVICE void read(int i, int run, Sum (&values)[RUN]) const {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = sums[i][run * RUN + j];
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  tiled_gemm<Config, Epilogue, FmaAtom<Config>>(params);
}
