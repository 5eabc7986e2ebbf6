// The mma family: the tiled implicit GEMM on tensor cores, through ldmatrix and mma.sync.
//
// A warp owns WARP_M pixels by WARP_N filters. The filters are shuffled on their way into shared memory so that each
// thread ends up with runs of neighbours, which it stores in vectors with no trip through shared memory.
#include "tiled_gemm.cuh"

// ROWS rows of TILE_K elements, in 16-byte chunks. The swizzle puts a column of 8 chunks into 8 different bank groups.
template <class Config, int ROWS_, int RUN = 2>
struct SwizzledTile {
  static constexpr int ROWS = ROWS_, CHUNK = 8;
  static constexpr u32 COLUMNS = Config::TILE_K / CHUNK, ROW_BYTES = COLUMNS * 16;
  static constexpr int BYTES = ROWS * ROW_BYTES;

  static DEVICE int source_row(int row) { return filter_in_column<RUN>(row); }
  static DEVICE int offset(u32 row, u32 chunk) {
    return row * ROW_BYTES + (chunk ^ row / (8 / COLUMNS) % COLUMNS) * 16;
  }

  template <class Piece, int PIECES>
  static DEVICE void store(char* chunk, const Piece (&pieces)[PIECES]) {
    Pack<typename Config::Element, CHUNK> whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (PIECES == CHUNK) whole.words[i] = pieces[2 * i].words[0] | u32(pieces[2 * i + 1].words[0]) << 16;
      else whole.words[i] = pieces[i / Piece::WORDS].words[i % Piece::WORDS];
    }
    whole.store(chunk);
  }
};

template <class Config>
struct MmaAtom {
  static constexpr int RUN = greater(Config::Y_VECTOR, 2), RUNS = Config::WARP_N / (4 * RUN);
  using PixelTile = SwizzledTile<Config, Config::TILE_M>;
  using FilterTile = SwizzledTile<Config, Config::TILE_N, RUN>;
  static constexpr int SLICES = Config::TILE_K / 16, ROWS = Config::WARP_M / 8;
  static constexpr int ADJACENT = 1, BATCH = 2;
  static constexpr int TILES_M = Config::WARP_M / 16, TILES_N = Config::WARP_N / 8;
  static constexpr u32 WARPS_N = Config::TILE_N / Config::WARP_N;

  const u32 lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 / WARPS_N * Config::WARP_M;
  const int first_column = threadIdx.x / 32 % WARPS_N * Config::WARP_N;
  u32 pixels[2][TILES_M][4], filters[2][TILES_N / 2][4];
  f32 sums[TILES_M][TILES_N][4] = {};

  // One ldmatrix brings 16 rows by 16 terms: the pixels of one instruction, or the filters of two.
  DEVICE void load(int slice, const char* pixel_tile, const char* filter_tile) {
    const u32 pixel_row =
        ptx::shared_address(pixel_tile) + (PixelTile::offset(first_row + lane % 16, lane / 16) ^ slice * 32);
    const u32 filter_row = ptx::shared_address(filter_tile) +
                           (FilterTile::offset(first_column + lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ slice * 32);
#pragma unroll
    for (int i = 0; i < TILES_M; ++i) ptx::ldmatrix_x4(pixels[slice % 2][i], pixel_row + PixelTile::offset(16 * i, 0));
#pragma unroll
    for (int j = 0; j < TILES_N / 2; ++j) {
      ptx::ldmatrix_x4(filters[slice % 2][j], filter_row + FilterTile::offset(16 * j, 0));
    }
  }

  DEVICE void multiply(int slice) {
#pragma unroll
    for (int half = 0; half < 16 / Config::MMA_K; ++half) {
#pragma unroll
      for (int i = 0; i < TILES_M; ++i) {
#pragma unroll
        for (int j = 0; j < TILES_N; ++j) {
          const u32(&a)[4] = pixels[slice % 2][i];
          const u32* const b = filters[slice % 2][j / 2] + j % 2 * 2;
          if constexpr (Config::MMA_K == 16) ptx::mma_m16n8k16<typename Config::Element>(sums[i][j], a, b[0], b[1]);
          else ptx::mma_m16n8k8(sums[i][j], a[2 * half], a[2 * half + 1], b[half]);
        }
      }
    }
  }

  DEVICE int row(int i) const { return first_row + 8 * i + lane / 4; }
  DEVICE int column(int run) const { return first_column + (4 * run + lane % 4) * RUN; }
  DEVICE void read(int i, int run, f32 (&values)[RUN]) const {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = sums[i / 2][(run * RUN + j) / 2][i % 2 * 2 + j % 2];
  }
};

template <class Config, class Epilogue>
DEVICE void mma(const typename Config::Params& params) {
  tiled_gemm<Config, Epilogue, MmaAtom<Config>>(params);
}
