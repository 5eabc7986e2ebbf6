// The mma family: the multistage GEMM on tensor cores, through ldmatrix and mma.sync.
//
// Filters are permuted on their way into shared memory, so that each thread's accumulators are runs of adjacent
// channels, which it stores as vectors. For a planar result, the lanes exchange accumulators until each has runs of
// adjacent pixels. wgrad's operands are MN-major, as is a planar input, so their tiles are transposed in shared memory;
// for 16-bit types, ldmatrix.trans transposes them back.
//
// Config:
//   WARP_M, WARP_N: the part of the block's tile that one warp computes.
#include "core/shuffle.cuh"
#include "core/warp_mma.cuh"
#include "gemm/multistage/mainloop.cuh"

// Lines of 16-byte chunks. The XOR swizzle puts each column of 8 chunks into 8 different groups of banks.
template <class Config, int ROWS_, bool TRANSPOSED_, int RUN = 2>
struct SwizzledLayout {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int SIZE = sizeof(typename Config::Element);
  static constexpr int ROWS = ROWS_, CHUNK = 16 / SIZE, BYTES = ROWS * Config::TILE_K * SIZE;
  static constexpr u32 COLUMNS = (TRANSPOSED ? ROWS : Config::TILE_K) / CHUNK, PERIOD = math::min(COLUMNS, 8u);

  static DEVICE int source_row(int row) { return filter_in_column<RUN>(row); }
  static DEVICE int offset(u32 line, u32 chunk) {
    return (line * COLUMNS + (chunk ^ line / (8 / PERIOD) % PERIOD)) * 16;
  }

  // Reads one k-block of COUNT x 16 rows, from row `first` on. Each 16 rows are four matrices of 8 rows by 16 bytes.
  // The matrices go down the rows first if ROWS_FIRST, and along the reduction first otherwise. As ldmatrix requires,
  // each lane gives the address of one line of one matrix.
  template <bool ROWS_FIRST, int COUNT>
  static DEVICE void read(u32 (&fragments)[COUNT][4], const char* tile, int k_block, int first) {
    const u32 base = ptx::shared_address(tile), lane = threadIdx.x % 32, line = lane % 8;
    const u32 row_half = ROWS_FIRST ? lane / 8 % 2 : lane / 16, k_half = ROWS_FIRST ? lane / 16 : lane / 8 % 2;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (TRANSPOSED && SIZE == 4) {
        // ldmatrix cannot transpose words. Each matrix takes every other k, which the swizzle puts in different banks.
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const u32 row = first + lane / 4;
          const u32 own = offset(lane % 4 * 2 + (ROWS_FIRST ? m / 2 : m % 2), row / 4) + row % 4 * 4;
          const u32 word = own ^ (i * 64 + (ROWS_FIRST ? m % 2 : m / 2) * 32);
          fragments[i][m] = *reinterpret_cast<const u32*>(tile + word + offset(8 * k_block, 0));
        }
      } else if constexpr (TRANSPOSED) {
        const u32 own = offset(k_half * 8 + line, first / 8 + row_half) ^ i * 32;
        ptx::ldmatrix_x4_transposed(fragments[i], base + own + offset(16 * k_block, 0));
      } else {
        const u32 own = offset(first + row_half * 8 + line, k_half) ^ k_block * 32;
        ptx::ldmatrix_x4(fragments[i], base + own + offset(16 * i, 0));
      }
    }
  }

  template <class Piece, int PIECES>
  static DEVICE void store(char* chunk, const Piece (&pieces)[PIECES]) {
    Vec<typename Config::Element, CHUNK>::concat(pieces).store(chunk);
  }
};

template <class Config>
struct MmaAtom {
  static constexpr int RUN =
      Config::WGRAD ? 2 : math::min(math::max(Config::Y_VECTOR, 2), math::gcd(Config::WARP_N / 4, 16));
  static constexpr int RUNS = Config::WARP_N / (4 * RUN);
  using LayoutA = SwizzledLayout<Config, Config::TILE_M, Config::A_TRANSPOSED>;
  using LayoutB = SwizzledLayout<Config, Config::TILE_N, Config::B_TRANSPOSED, RUN>;
  static constexpr int K_BLOCKS = Config::TILE_K / (2 * LayoutA::CHUNK), ROWS = Config::WARP_M / 8;
  // Four pixels from each of eight lanes fill a sector in any type. More would only cost another round of shuffles.
  static constexpr int ADJACENT = math::gcd(math::gcd(Config::Y_PIXEL_VECTOR, ROWS), 4), BATCH = 2;
  static constexpr int MMAS_M = Config::WARP_M / 16, MMAS_N = Config::WARP_N / 8;
  static constexpr u32 WARPS_N = Config::TILE_N / Config::WARP_N;

  const u32 lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 / WARPS_N * Config::WARP_M;
  const int first_column = threadIdx.x / 32 % WARPS_N * Config::WARP_N;
  u32 a[2][MMAS_M][4], b[2][MMAS_N / 2][4];
  WarpMma<Config> acc[MMAS_M][MMAS_N] = {};

  // One ldmatrix loads the A fragment of one instruction, or the B fragments of two.
  DEVICE void load(int k_block, const char* tile_a, const char* tile_b) {
    LayoutA::template read<true>(a[k_block % 2], tile_a, k_block, first_row);
    LayoutB::template read<false>(b[k_block % 2], tile_b, k_block, first_column);
  }

  DEVICE void mma(int k_block) {
#pragma unroll
    for (int half = 0; half < 32 / Config::MMA_BYTES; ++half) {
#pragma unroll
      for (int i = 0; i < MMAS_M; ++i) {
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j) {
          const u32(&x)[4] = a[k_block % 2][i];
          const u32* const y = b[k_block % 2][j / 2] + j % 2 * 2;
          if constexpr (Config::MMA_BYTES == 32) acc[i][j].mma(x, y[0], y[1]);
          else acc[i][j].mma_half_block(x[2 * half], x[2 * half + 1], y[half]);
        }
      }
    }
  }

  // mma.sync gives a lane every eighth row, so each store to a planar result would fill only part of a 32-byte sector.
  // This transposes the accumulators across lanes, which gives each lane ADJACENT consecutive rows.
  DEVICE void make_rows_adjacent() {
    constexpr int WORDS = WarpMma<Config>::HALF ? 1 : 2;  // in each of a lane's two rows
#pragma unroll
    for (int top = 0; top < ROWS; top += ADJACENT) {
#pragma unroll
      for (int j = 0; j < MMAS_N * WORDS; ++j) {
        transpose_across_lanes<ADJACENT, 4>(
            [&](int i) -> auto& { return acc[(top + i) / 2][j / WORDS].acc[i % 2 * WORDS + j % WORDS]; });
      }
    }
  }

  // The transpose swaps an accumulator's index in its vector with the lane's index among the lanes that exchanged it.
  DEVICE int row(int i) const {
    const int across = i % ADJACENT, down = lane / 4 % ADJACENT;
    return first_row + 8 * (i - across + down) + lane / 4 - down + across;
  }
  DEVICE int column(int run) const { return first_column + (4 * run + lane % 4) * RUN; }
  DEVICE void read(int i, int run, typename Config::Accumulator (&values)[RUN]) const {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = acc[i / 2][(run * RUN + j) / 2][i % 2 * 2 + j % 2];
  }
};

template <class Config, class Epilogue>
DEVICE void kernel_main(const typename Config::Params& params) {
  multistage_gemm<Config, Epilogue, MmaAtom<Config>>(params);
}
