// The part of an attention that a block computes at a time: some queries of one head, and a slice of their results.
//
// All attention kernels hold scores and results in the accumulator layout of tensor cores, so they share one softmax
// and one store.
//
// Config:
//   Element, Result, Mask: the types of the three operands, of the result, and of the mask, which is `void` if absent.
//   WIDTH, VALUE_WIDTH: the length of a query or a key, and that of a value.
//   TILE_QUERIES, TILE_KEYS: the rows and the columns of one tile of scores.
//   TILE_VALUES: the columns of the result in one slice. Wider values take several slices, which each redo the scores.
//   CAUSAL: whether query i sees only keys 0 to i.
//   ONE_KEY_TILE: whether there are at most TILE_KEYS keys.
// Params:
//   queries, keys: how many a head has.
//   query_tiles, grouped_heads: the tiles of one head, and how many heads take their tiles in turn.
#include "core/fragment.cuh"
#include "elementwise/indexing.cuh"

// The launch's arrays. `tile_strides` holds their strides along a row, and then from one row to the next.
enum Tensor { RESULT, QUERY, KEY, VALUE, MASK };

// One head of one array.
template <class T, class Offset>
struct Matrix {
  T* data;
  Offset row_stride, column_stride;

  // If a VECTOR is longer than one element, a row is known to be contiguous.
  template <int VECTOR>
  DEVICE T* at(int row, int column) const {
    return data + row * row_stride + (VECTOR > 1 ? column : column * column_stride);
  }
};

template <class Config>
struct AttentionTile {
  using Params = typename Config::Params;
  static constexpr u32 SLICES = ceil_div(Config::VALUE_WIDTH, Config::TILE_VALUES);
  Point<Config> head;
  int first_query, first_column;
  int key_tiles;  // those that hold a key that one of its queries sees

  // The slices of a tile, and the tiles of a head, are adjacent, so that they share operands in L2. A causal tile's
  // work grows with its first query. Then the longest tiles of a whole group of heads go first, to balance the SMs.
  static DEVICE AttentionTile at(const Params& params, int index) {
    if constexpr (!Config::CAUSAL) index = in_order(params, index, params.tiles);
    const int slice = u32(index) % SLICES;
    index = u32(index) / SLICES;
    const int member = Config::CAUSAL ? params.grouped_heads.divmod(index) : 0;
    int query_tile = params.query_tiles.divmod(index), keys = params.keys;
    if constexpr (Config::CAUSAL) {
      index = index * int(params.grouped_heads.value) + member;
      query_tile = int(params.query_tiles.value) - 1 - query_tile;
      keys = math::min(keys, math::min(params.queries, (query_tile + 1) * Config::TILE_QUERIES));
    }
    return {Point<Config>{}.template moved<0, Config::RANK>(params, index), query_tile * Config::TILE_QUERIES,
            slice * Config::TILE_VALUES, Config::ONE_KEY_TILE ? 1 : ceil_div(keys, Config::TILE_KEYS)};
  }

  template <Tensor TENSOR, class T>
  DEVICE Matrix<T, typename Config::Offset> matrix(const Params& params) const {
    return {static_cast<T*>(params.arrays[TENSOR]) + head.offsets[TENSOR], params.tile_strides[Config::ARRAYS + TENSOR],
            params.tile_strides[TENSOR]};
  }
};
