// Stores a warp's fragment of the result. It passes through shared memory, so that adjacent lanes write whole lines.
//
// Config:
//   RESULT_VECTOR: the elements of the result in one store.
//   STAGING_PITCH: the bytes of one of a warp's 16 rows in shared memory. The last 16 are padding against bank
//   conflicts.
#include "attention/tile.cuh"

template <class Config>
DEVICE void store_result(const typename Config::Params& params, const AttentionTile<Config>& tile, int first_query,
                         const typename Config::Compute (&fragment)[Config::TILE_VALUES / 2], char* staging_base) {
  using Result = typename Config::Result;
  constexpr int PITCH = Config::STAGING_PITCH, CHUNK = (PITCH - 16) / sizeof(Result), VECTOR = Config::RESULT_VECTOR;
  constexpr bool WHOLE_SLICES = Config::VALUE_WIDTH % Config::TILE_VALUES == 0;
  char* const staging = staging_base + threadIdx.x / 32 * 16 * PITCH;
  const auto result = tile.template matrix<RESULT, Result>(params);

  unrolled<ceil_div(Config::TILE_VALUES, CHUNK)>([&](auto chunk) {
    constexpr int FIRST = decltype(chunk)::VALUE * CHUNK, COLUMNS = math::min(CHUNK, Config::TILE_VALUES - FIRST);
    ptx::sync_warp();  // the previous chunk has been read
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 2) {
      const int column = lane_column() + fragment_column(i);
      Vec<Result, 2>::cast(fragment + FIRST / 2 + i)
          .store(staging + lane_row(fragment_half(i)) * PITCH + column * sizeof(Result));
    }
    ptx::sync_warp();

    constexpr u32 PER_ROW = COLUMNS / VECTOR, COUNT = 16 * PER_ROW;
#pragma unroll
    for (u32 first = 0; first < COUNT; first += 32) {
      const u32 piece = first + threadIdx.x % 32, row = piece / PER_ROW, in_chunk = piece % PER_ROW * VECTOR;
      const int query = first_query + row, column = tile.first_column + FIRST + in_chunk;
      const bool in_tile = first + 32 <= COUNT || piece < COUNT;
      if (in_tile && query < params.queries && (WHOLE_SLICES || column < Config::VALUE_WIDTH)) {
        // If NVRTC can see how the address is computed, it splits the store into words.
        Result* const address = ptx::pinned_global(result.template at<VECTOR>(query, column));
        Vec<Result, VECTOR>::load(staging + row * PITCH + in_chunk * sizeof(Result)).store(address);
      }
    }
  });
}
