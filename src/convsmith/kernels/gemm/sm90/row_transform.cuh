// Turns a row of a 16-bit NCW input into one that is channels-last, in place in shared memory.
//
// wgmma could read the transposed operand as it is, but then it could start only at every eighth pixel, and each tap
// must start at its own. TMA has loaded boxes of TILE_K channels by 64 pixels. The two warps take the boxes in turns.
#include "gemm/sm90/transform.cuh"
#include "gemm/tma/load.cuh"

template <class Config>
struct RowTransform : NoTransform<Config> {
  using Row = RowPixels<Config>;
  static constexpr int WARPS = 2, BOX_BYTES = Row::BOX_PIXELS * Config::ROW_BYTES;
  // A piece is 8 channels by 32 pixels, which one ldmatrix moves. To save registers, a square box takes two steps: the
  // quadrants on its diagonal, and then the two that change places.
  static constexpr int STEPS = Config::TILE_K == 64 ? 2 : 1, PIECES = Config::TILE_K / 8 * 2 / STEPS;

  DEVICE void apply(char* stage) const {
#pragma unroll 1
    for (int box = threadIdx.x / 32 % WARPS; box < Row::BOXES; box += WARPS) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) transpose(ptx::shared_address(stage) + box * BOX_BYTES, step);
    }
  }

 private:
  static DEVICE void transpose(u32 box, int step) {
    const u32 lane = threadIdx.x % 32;
    const auto chunk = [&](int piece) { return STEPS == 2 ? piece : piece / 2; };
    const auto half = [&](int piece) { return STEPS == 2 ? piece / 4 ^ step : piece % 2; };
    u32 pieces[PIECES][4];
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      ptx::ldmatrix_x4(pieces[i], box + swizzled_chunk<128>(8 * chunk(i) + lane % 8, 4 * half(i) + lane / 8));
    }
    ptx::sync_warp();  // every piece has been read
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      ptx::stmatrix_x4_transposed(box + swizzled_chunk<Config::ROW_BYTES>(32 * half(i) + lane, chunk(i)), pieces[i]);
    }
  }
};
