// What one warp does to a pipeline stage of float32 after TMA has filled it, and before wgmma reads it.
//
// wgmma can transpose only 16-bit operands, so TRANSPOSED boxes of 32 x 32 are transposed here, in place. For tf32x3,
// the part of each value that TF32 cannot hold is written REMAINDER_OFFSET bytes after it; otherwise that is zero.
#include "core/vector.cuh"
#include "gemm/sm90/transform.cuh"

template <class Config, int BYTES, bool TRANSPOSED, int REMAINDER_OFFSET>
struct Tf32Transform : NoTransform<Config> {
  static constexpr int WARPS = TRANSPOSED || REMAINDER_OFFSET > 0 ? 1 : 0;
  using Chunk = Vec<u32, 4>;

  DEVICE void apply(char* stage) const {
    if constexpr (TRANSPOSED) {
#pragma unroll 1
      for (int box = 0; box < BYTES; box += 32 * 128) transpose(stage + box);
    } else {
      constexpr int BATCH = 8, WARP_BYTES = 32 * sizeof(Chunk);
      constexpr int BATCHED = BYTES / (BATCH * WARP_BYTES) * (BATCH * WARP_BYTES);
      const int own = threadIdx.x % 32 * sizeof(Chunk);
#pragma unroll 1
      for (int first = 0; first < BATCHED; first += BATCH * WARP_BYTES) split<BATCH>(stage + first + own);
      if constexpr (constexpr int REST = (BYTES - BATCHED) / WARP_BYTES; REST > 0) split<REST>(stage + BATCHED + own);
      if (own < BYTES % WARP_BYTES) split<1>(stage + BYTES / WARP_BYTES * WARP_BYTES + own);
    }
  }

 private:
  template <int COUNT>
  static DEVICE void split(char* first) {
    Chunk chunks[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) chunks[i] = Chunk::load(first + i * 32 * sizeof(Chunk));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) store_remainders(first + i * 32 * sizeof(Chunk), chunks[i]);
  }

  static DEVICE void store_remainders(char* address, Chunk chunk) {
#pragma unroll
    for (u32& word : chunk.words) word = ptx::tf32_remainder(word);
    chunk.store(address + REMAINDER_OFFSET);
  }

  // A lane takes two squares of 4 x 4. Those of 8 lanes lie on a diagonal, so no read or write has a bank conflict.
  static DEVICE void transpose(char* box) {
    const u32 down = threadIdx.x % 8;
    const auto across = [&](int square) { return down ^ (threadIdx.x % 32 / 8 + 4 * square); };
    const auto address = [&](u32 row, u32 chunk) { return box + row * 128 + (chunk ^ row % 8) * sizeof(Chunk); };
    Chunk rows[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i / 4][i % 4] = Chunk::load(address(4 * down + i % 4, across(i / 4)));
    ptx::sync_warp();  // every square has been read
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto column = Chunk::gather([&](int j) { return rows[i / 4][j].ref(i % 4); });
      column.store(address(4 * across(i / 4) + i % 4, down));
      if constexpr (REMAINDER_OFFSET > 0) store_remainders(address(4 * across(i / 4) + i % 4, down), column);
    }
  }
};
