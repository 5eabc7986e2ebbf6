// What one warp does to a stage of float32 between TMA and wgmma.
//
// wgmma transposes only 16-bit operands, so turned boxes of 32 x 32 are transposed here, in place. And for tf32x3,
// what the tensor cores would miss of each value is laid REMAINDERS bytes after it.
#include "core/vector.cuh"

template <int BYTES, bool TURNED, int REMAINDERS>
struct Refiner {
  static constexpr bool NEEDED = TURNED || REMAINDERS;
  using Chunk = Pack<u32, 4>;

  DEVICE void operator()(char* stage) const {
    if constexpr (TURNED) {
#pragma unroll 1
      for (int box = 0; box < BYTES; box += 32 * 128) transpose(stage + box);
    } else {
      constexpr int BATCH = 8, SWEEP = 32 * sizeof(Chunk), WHOLE = BYTES / (BATCH * SWEEP) * (BATCH * SWEEP);
      const int own = threadIdx.x % 32 * sizeof(Chunk);
#pragma unroll 1
      for (int first = 0; first < WHOLE; first += BATCH * SWEEP) split<BATCH>(stage + first + own);
      if constexpr (constexpr int REST = (BYTES - WHOLE) / SWEEP; REST > 0) split<REST>(stage + WHOLE + own);
      if (own < BYTES % SWEEP) split<1>(stage + BYTES / SWEEP * SWEEP + own);
    }
  }

 private:
  template <int COUNT>
  static DEVICE void split(char* first) {
    Chunk chunks[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) chunks[i] = Chunk::load(first + i * 32 * sizeof(Chunk));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) lay_remainders(first + i * 32 * sizeof(Chunk), chunks[i]);
  }

  static DEVICE void lay_remainders(char* place, Chunk chunk) {
#pragma unroll
    for (u32& word : chunk.words) word = ptx::tf32_remainder(word);
    chunk.store(place + REMAINDERS);
  }

  // A lane takes two squares of 4 x 4. Those of 8 lanes lie on a diagonal, so neither reads nor writes share a bank.
  static DEVICE void transpose(char* box) {
    const u32 down = threadIdx.x % 8;
    const auto across = [&](int square) { return down ^ (threadIdx.x % 32 / 8 + 4 * square); };
    const auto place = [&](u32 row, u32 chunk) { return box + row * 128 + (chunk ^ row % 8) * sizeof(Chunk); };
    Chunk rows[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i / 4][i % 4] = Chunk::load(place(4 * down + i % 4, across(i / 4)));
    ptx::sync_warp();  // every square is read
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto column = Chunk::gathered([&](int j) { return rows[i / 4][j].place(i % 4); });
      column.store(place(4 * across(i / 4) + i % 4, down));
      if constexpr (REMAINDERS) lay_remainders(place(4 * across(i / 4) + i % 4, down), column);
    }
  }
};
