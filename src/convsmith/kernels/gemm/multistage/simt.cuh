// The simt family: the multistage GEMM on ordinary fused multiply-adds, for every type and GPU.
//
// Shared memory is MN-major and has the accumulator's type, so a thread reads 4 rows of either operand in one access.
// Loads pass through registers to be transposed and converted, unless they need neither. A k-block is a single k, and a
// thread's outer product for it.
//
// Config:
//   THREAD_M, THREAD_N: the part of the block's tile that one thread computes.
//   SKEW_BYTES: the padding after every 4 values of k, which spreads a warp's stores over all banks.
#include "gemm/multistage/mainloop.cuh"

template <class Config, int ROWS_, bool TRANSPOSED_>
struct SkewedLayout {
  using Accumulator = typename Config::Accumulator;
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int ROWS = ROWS_, CHUNK = 4;
  static constexpr int K_BYTES = ROWS * sizeof(Accumulator), CHUNK_K_BYTES = CHUNK * K_BYTES + Config::SKEW_BYTES;
  static constexpr int BYTES = Config::TILE_K / CHUNK * CHUNK_K_BYTES;

  static DEVICE int source_row(int row) { return row; }
  static DEVICE int element_offset(u32 row, u32 k) {
    return k / CHUNK * CHUNK_K_BYTES + k % CHUNK * K_BYTES + row * sizeof(Accumulator);
  }
  static DEVICE int offset(int line, int chunk) {
    return TRANSPOSED ? element_offset(chunk * CHUNK, line) : element_offset(line, chunk * CHUNK);
  }

  template <class Piece, int PIECES>
  static DEVICE void store(char* chunk, const Piece (&pieces)[PIECES]) {
    constexpr int WIDTH = CHUNK / PIECES, STORED = TRANSPOSED ? 16 / sizeof(Accumulator) : 1;
    Accumulator values[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) values[i] = pieces[i / WIDTH].template get<Accumulator>(i % WIDTH);
#pragma unroll
    for (int i = 0; i < CHUNK; i += STORED) {
      const auto vec = Vec<Accumulator, STORED>::cast(values + i);
      vec.store(chunk + (TRANSPOSED ? element_offset(i, 0) : element_offset(0, i)));
    }
  }

  // Reads one k of several runs of 4 rows, which start SPACING rows apart.
  template <int SPACING, int COUNT>
  static DEVICE void read(const char* tile, int k, int first_row, Accumulator (&values)[COUNT]) {
    constexpr int WIDTH = 16 / sizeof(Accumulator);
    const char* const line = tile + element_offset(first_row, k);
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      const auto vec = Vec<Accumulator, WIDTH>::load(line + (i / 4 * SPACING + i % 4) * sizeof(Accumulator));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) values[i + j] = vec.words[j];
    }
  }
};

template <class Config>
struct FmaAtom {
  using Accumulator = typename Config::Accumulator;
  using LayoutA = SkewedLayout<Config, Config::TILE_M, Config::A_TRANSPOSED>;
  using LayoutB = SkewedLayout<Config, Config::TILE_N, Config::B_TRANSPOSED>;
  static constexpr int K_BLOCKS = Config::TILE_K, ROWS = Config::THREAD_M, RUN = 4, RUNS = Config::THREAD_N / RUN;
  static constexpr int ADJACENT = 4, BATCH = 2;
  static constexpr int THREADS_M = Config::TILE_M / Config::THREAD_M, THREADS_N = Config::TILE_N / Config::THREAD_N;
  // Where it can be, a warp is 4 threads along M by 8 along N. Its reads then span at most 128 bytes of either tile.
  static constexpr u32 LANES_N = math::min(THREADS_N, 8);

  const int first_row = threadIdx.x / LANES_N % THREADS_M * 4;
  const int first_column = (threadIdx.x / (LANES_N * THREADS_M) * LANES_N + threadIdx.x % LANES_N) * RUN;
  Accumulator a[2][Config::THREAD_M], b[2][Config::THREAD_N];
  Accumulator acc[Config::THREAD_M][Config::THREAD_N] = {};

  DEVICE void load(int k, const char* tile_a, const char* tile_b) {
    LayoutA::template read<THREADS_M * 4>(tile_a, k, first_row, a[k % 2]);
    LayoutB::template read<THREADS_N * RUN>(tile_b, k, first_column, b[k % 2]);
  }

  // In serpentine order, each instruction shares an operand with the one before, and finds it in the reuse cache.
  DEVICE void mma(int k) {
#pragma unroll
    for (int i = 0; i < Config::THREAD_M; ++i) {
#pragma unroll
      for (int along = 0; along < Config::THREAD_N; ++along) {
        const int j = i % 2 ? Config::THREAD_N - 1 - along : along;
        acc[i][j] = ptx::fma(a[k % 2][i], b[k % 2][j], acc[i][j]);
      }
    }
  }

  DEVICE void make_rows_adjacent() {}
  DEVICE int row(int i) const { return first_row + i / 4 * (THREADS_M * 4) + i % 4; }
  DEVICE int column(int run) const { return first_column + run * (THREADS_N * RUN); }
  DEVICE void read(int i, int run, Accumulator (&values)[RUN]) const {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = acc[i][run * RUN + j];
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  multistage_gemm<Config, Epilogue, FmaAtom<Config>>(params);
}
