// The mma family: the tiled implicit GEMM on tensor cores, through ldmatrix and mma.sync.
//
// A warp owns WARP_M rows of A by WARP_N of B. Filters are shuffled on their way into shared memory so that each thread
// ends up with runs of neighbours, which it stores in vectors with no trip through shared memory. wgrad's operands are
// contiguous along their rows, so its tiles are turned, and ldmatrix turns them back if they have 16 bits.
#include "core/warp_mma.cuh"
#include "gemm/multistage/mainloop.cuh"

// Lines of 16-byte chunks. The swizzle puts a column of 8 chunks into 8 different bank groups.
template <class Config, int ROWS_, int RUN = 2>
struct SwizzledTile {
  static constexpr bool TURNED = Config::WGRAD;
  static constexpr int SIZE = sizeof(typename Config::Element);
  static constexpr int ROWS = ROWS_, CHUNK = 16 / SIZE, BYTES = ROWS * Config::TILE_K * SIZE;
  static constexpr u32 COLUMNS = (TURNED ? ROWS : Config::TILE_K) / CHUNK, PERIOD = lesser(COLUMNS, 8u);

  static DEVICE int source_row(int row) { return filter_in_column<RUN>(row); }
  static DEVICE int offset(u32 line, u32 chunk) {
    return (line * COLUMNS + (chunk ^ line / (8 / PERIOD) % PERIOD)) * 16;
  }

  // A slice of COUNT times 16 rows, from the `first` on. Each 16 are four matrices of 8 rows by 16 bytes, among which
  // the rows change first, or else the terms. Each lane names a line of one of the four.
  template <bool ROWS_FIRST, int COUNT>
  static DEVICE void read(u32 (&fragments)[COUNT][4], const char* tile, int slice, int first) {
    const u32 base = ptx::shared_address(tile), lane = threadIdx.x % 32, line = lane % 8;
    const u32 later_rows = ROWS_FIRST ? lane / 8 % 2 : lane / 16, later_terms = ROWS_FIRST ? lane / 16 : lane / 8 % 2;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (TURNED && SIZE == 4) {
        // A word at a time. Each matrix takes every other term, which the swizzle puts in different banks.
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const u32 row = first + lane / 4,
                    own = offset(lane % 4 * 2 + (ROWS_FIRST ? m / 2 : m % 2), row / 4) + row % 4 * 4;
          const u32 place = own ^ (i * 64 + (ROWS_FIRST ? m % 2 : m / 2) * 32);
          fragments[i][m] = *reinterpret_cast<const u32*>(tile + place + offset(8 * slice, 0));
        }
      } else if constexpr (TURNED) {
        const u32 own = offset(later_terms * 8 + line, first / 8 + later_rows) ^ i * 32;
        ptx::ldmatrix_x4_transposed(fragments[i], base + own + offset(16 * slice, 0));
      } else {
        const u32 own = offset(first + later_rows * 8 + line, later_terms) ^ slice * 32;
        ptx::ldmatrix_x4(fragments[i], base + own + offset(16 * i, 0));
      }
    }
  }

  template <class Piece, int PIECES>
  static DEVICE void store(char* chunk, const Piece (&pieces)[PIECES]) {
    Pack<typename Config::Element, CHUNK>::joined(pieces).store(chunk);
  }
};

template <class Config>
struct MmaAtom {
  static constexpr int RUN =
      Config::WGRAD ? 2 : lesser(greater(Config::Y_VECTOR, 2), common_divisor(Config::WARP_N / 4, 16));
  static constexpr int RUNS = Config::WARP_N / (4 * RUN);
  using TileA = SwizzledTile<Config, Config::TILE_M>;
  using TileB = SwizzledTile<Config, Config::TILE_N, RUN>;
  static constexpr int SLICES = Config::TILE_K / (2 * TileA::CHUNK), ROWS = Config::WARP_M / 8;
  static constexpr int ADJACENT = 1, BATCH = 2;
  static constexpr int TILES_M = Config::WARP_M / 16, TILES_N = Config::WARP_N / 8;
  static constexpr u32 WARPS_N = Config::TILE_N / Config::WARP_N;

  const u32 lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 / WARPS_N * Config::WARP_M;
  const int first_column = threadIdx.x / 32 % WARPS_N * Config::WARP_N;
  u32 a[2][TILES_M][4], b[2][TILES_N / 2][4];
  Product<Config> sums[TILES_M][TILES_N] = {};

  // One ldmatrix brings the A of one instruction, or the B of two.
  DEVICE void load(int slice, const char* tile_a, const char* tile_b) {
    TileA::template read<true>(a[slice % 2], tile_a, slice, first_row);
    TileB::template read<false>(b[slice % 2], tile_b, slice, first_column);
  }

  DEVICE void multiply(int slice) {
#pragma unroll
    for (int half = 0; half < 32 / Config::MMA_BYTES; ++half) {
#pragma unroll
      for (int i = 0; i < TILES_M; ++i) {
#pragma unroll
        for (int j = 0; j < TILES_N; ++j) {
          const u32(&x)[4] = a[slice % 2][i];
          const u32* const y = b[slice % 2][j / 2] + j % 2 * 2;
          if constexpr (Config::MMA_BYTES == 32) sums[i][j].add(x, y[0], y[1]);
          else sums[i][j].add_half(x[2 * half], x[2 * half + 1], y[half]);
        }
      }
    }
  }

  DEVICE int row(int i) const { return first_row + 8 * i + lane / 4; }
  DEVICE int column(int run) const { return first_column + (4 * run + lane % 4) * RUN; }
  DEVICE void read(int i, int run, typename Config::Sum (&values)[RUN]) const {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = sums[i / 2][(run * RUN + j) / 2][i % 2 * 2 + j % 2];
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  tiled_gemm<Config, Epilogue, MmaAtom<Config>>(params);
}
