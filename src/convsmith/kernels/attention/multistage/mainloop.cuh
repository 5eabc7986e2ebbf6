// Attention for every GPU. A block computes one tile, and each of its warps takes 16 or 32 of the queries.
//
// Shared memory holds the queries, one tile of keys and one of values. Each of those two is loaded while the other is
// in use: the values during the scores' product, and the next keys during the softmax and the values' product. Rows are
// padded with zeros to whole k-blocks, and then by 16 bytes against bank conflicts.
//
// An Atom computes a warp's two products. mma.cuh and simt.cuh each define one:
//     static void scores(const char* queries, const char* keys, Scores (&)[FRAGMENTS]);           adds to zeros
//     static void accumulate(const Scores (&weights)[FRAGMENTS], const char* values, Results (&)[FRAGMENTS]);
//
// Config:
//   FRAGMENTS: how many times 16 queries a warp takes.
//   KEY_PITCH, VALUE_PITCH: the bytes of a row of queries or keys in shared memory, and of a row of values.
//   QUERY_VECTOR, KEY_VECTOR, VALUE_VECTOR: the elements of each operand in one load.
//   CP_ASYNC: whether the GPU has cp.async.
#include "attention/softmax.cuh"
#include "attention/store.cuh"

// Copies ROWS rows from `first_row` and `first_column` on to shared memory, with zeros outside the matrix. Only an EDGE
// tile may reach past the last row.
template <class Config, int ROWS, int PITCH, int VECTOR, bool EDGE, class Source>
DEVICE void load_rows(char* tile, const Source& source, int first_row, int rows, int first_column, int columns) {
  using Piece = Vec<typename Config::Element, VECTOR>;
  constexpr int PER_ROW = (PITCH - 16) / sizeof(Piece);
  constexpr u32 LANES = PER_ROW > 16 ? 32 : PER_ROW > 8 ? 16 : PER_ROW > 4 ? 8 : PER_ROW > 2 ? 4 : 2;  // on one row
  constexpr int ROW_STEP = Config::THREADS / LANES, PASSES = ceil_div(ROWS, ROW_STEP);
  const int own_row = threadIdx.x / LANES, rows_left = rows - first_row - own_row;
#pragma unroll(PASSES* ceil_div(PER_ROW, LANES) <= 16 ? 16 : 1)
  for (int first = 0; first < PER_ROW; first += LANES) {
    const int piece = first + threadIdx.x % LANES, column = first_column + piece * VECTOR;
    if (PER_ROW % LANES && piece >= PER_ROW) break;
    char* const destination = tile + own_row * PITCH + piece * sizeof(Piece);
    const auto* address = ptx::pinned_global(
        source.template at<VECTOR>(math::min(first_row + own_row, rows - 1), column < columns ? column : 0));
#pragma unroll(PASSES <= 16 ? PASSES : 8)
    for (int row = 0; row < ROWS; row += ROW_STEP, address += ROW_STEP * i64(source.row_stride)) {
      if (ROWS % ROW_STEP && row + own_row >= ROWS) break;
      const bool inside = column < columns && (!EDGE || row < rows_left);
      if constexpr (Config::CP_ASYNC && sizeof(Piece) >= 4) {
        ptx::cp_async<sizeof(Piece)>(ptx::shared_address(destination) + row * PITCH, address, inside);
      } else {
        (inside ? Piece::load(address) : Piece{}).store(destination + row * PITCH);
      }
    }
  }
}

template <class Config, class Atom>
struct MultistageAttention {
  using Element = const typename Config::Element;
  using Compute = typename Config::Compute;
  static constexpr int FRAGMENTS = Config::FRAGMENTS, TILE_KEYS = Config::TILE_KEYS, KEY_PITCH = Config::KEY_PITCH;

  const typename Config::Params& params;
  const AttentionTile<Config> tile = AttentionTile<Config>::at(params, blockIdx.x);
  const int warp_row = threadIdx.x / 32 * 16 * FRAGMENTS;
  char* const queries = ptx::shared_memory();
  char* const keys = queries + Config::TILE_QUERIES * KEY_PITCH;
  char* const values = keys + TILE_KEYS * KEY_PITCH;
  OnlineSoftmax<Config> softmax[FRAGMENTS];
  Compute results[FRAGMENTS][Config::TILE_VALUES / 2] = {};

  DEVICE void run() {
    Pdl<Config>::sync();
    load_rows<Config, Config::TILE_QUERIES, KEY_PITCH, Config::QUERY_VECTOR, true>(
        queries, tile.template matrix<QUERY, Element>(params), tile.first_query, params.queries, 0, Config::WIDTH);
    if (tile.key_tiles > 0) {
      int first_key = (tile.key_tiles - 1) * TILE_KEYS;
      load_keys<true>(first_key);
      attend<true>(first_key);
#pragma unroll 1
      while (first_key > 0) attend<false>(first_key -= TILE_KEYS);
    }

    await_loads();  // no warp still reads the memory that the store reuses
    unrolled<FRAGMENTS>([&](auto each) {
      constexpr int F = decltype(each)::VALUE;
      softmax[F].finish();
      softmax[F].rescale(results[F]);
      store_result(params, tile, first_query(F), results[F], ptx::shared_memory());
    });
  }

 private:
  DEVICE int first_query(int fragment) const { return tile.first_query + warp_row + 16 * fragment; }

  template <bool LAST_TILE>
  DEVICE void attend(int first_key) {
    // With one tile of keys, no warp is reading values yet, so all three operands can be in flight at once.
    if constexpr (Config::ONE_KEY_TILE) load_values<LAST_TILE>(first_key);
    await_loads();
    if constexpr (!Config::ONE_KEY_TILE) load_values<LAST_TILE>(first_key);
    Compute scores[FRAGMENTS][TILE_KEYS / 2] = {};
    Atom::scores(queries + warp_row * KEY_PITCH, keys, scores);

    if constexpr (!Config::ONE_KEY_TILE) {
      await_loads();
      if (first_key > 0) load_keys<false>(first_key - TILE_KEYS);
    }
    unrolled<FRAGMENTS>([&](auto each) {
      constexpr int F = decltype(each)::VALUE;
      softmax[F].template update<LAST_TILE>(params, tile, first_query(F), first_key, scores[F]);
      if constexpr (!LAST_TILE) softmax[F].rescale(results[F]);
    });
    Atom::accumulate(scores, values, results);
  }

  template <bool EDGE>
  DEVICE void load_keys(int first) const {
    load_rows<Config, TILE_KEYS, KEY_PITCH, Config::KEY_VECTOR, EDGE>(keys, tile.template matrix<KEY, Element>(params),
                                                                      first, params.keys, 0, Config::WIDTH);
  }

  template <bool EDGE>
  DEVICE void load_values(int first) const {
    load_rows<Config, TILE_KEYS, Config::VALUE_PITCH, Config::VALUE_VECTOR, EDGE>(
        values, tile.template matrix<VALUE, Element>(params), first, params.keys, tile.first_column,
        Config::VALUE_WIDTH);
  }

  // After this, every thread's loads have landed, and every warp has finished its earlier products.
  static DEVICE void await_loads() {
    if constexpr (Config::CP_ASYNC) {
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
    }
    ptx::sync_block();
  }
};
