// Gathers sums from the results as they are stored, for a norm or a pool that follows.
//
// Each sum covers one slice of what the norm reduces, and a later launch combines the slices in a fixed order.
// elementwise/moments.py explains the moments, and the pivot from which they are measured.
//
// Config:
//   GATHERS_SUM, GATHERS_SQUARES: whether the sum of the results is wanted, and that of their squares.
//   GATHERS_MOMENTS: whether the squares are of the deviations from the slice's mean. The count is then written too.
//   GATHERS_ROWS: whether the sums run over the filters of each pixel, and not over the pixels of each filter.
//   HAS_SUMMANDS: whether those two sums are of the functions First and Second, in place of the results and squares.
//     Each has the form of an Epilogue, with the same operands, and takes a result in place of an accumulator.
//   WHOLE_BATCH: whether the sums go on over the images, as a batch norm's do. The batch then counts as one image.
//   WHOLE_TILES: whether no tile reaches past the edge of the result.
// Params:
//   slices: how many an image has. The patches of each image are counted apart even in a whole batch.
//   slice_terms, slice_sums, slice_squares: the partial results, each slices x images x filters, or else
//     slices x pixels.
#include "core/shuffle.cuh"
#include "gemm/sm90/subtile_store.cuh"
#include "gemm/sm90/transform.cuh"

// The sum and the squares are measured from the pivot, which is zero unless moments are gathered.
template <class Config>
DEVICE void write_partials(const typename Config::Params& params, i64 index, f32 terms, f32 pivot, f32 sum,
                           f32 squares) {
  if constexpr (Config::GATHERS_MOMENTS) {
    if (terms > 0) {
      squares = ptx::maximum(squares - sum * sum * ptx::reciprocal(terms), 0.0f);
      sum = ptx::fma(terms, pivot, sum);
    }
    static_cast<f32*>(params.slice_terms.data)[index] = terms;
  }
  if constexpr (Config::GATHERS_SUM) static_cast<f32*>(params.slice_sums.data)[index] = sum;
  if constexpr (Config::GATHERS_SQUARES) static_cast<f32*>(params.slice_squares.data)[index] = squares;
}

// For a layer norm or an RMS norm. A slice is the 64 filters of an atom. They are spread over the whole warpgroup, so
// two threads read each pixel's results back from the subtile, while TMA stores it.
template <class Config>
struct RowStatistics : NoStatistics {
  using NoStatistics::NoStatistics;
  static constexpr bool READS_SUBTILES = true;

  template <class Tile>
  DEVICE void add_subtile(const typename Config::Params& params, const Tile& tile, const char* subtile, int filter,
                          int first_row, int rows) const {
    using Chunk = Vec<typename Config::Result, 8>;
    const int own_row = threadIdx.x % 128 / 2, row = math::min(own_row, rows - 1), half = threadIdx.x % 2;
    const int terms = Config::K % 64 ? math::min(Config::K - filter, 64) : 64;
    f32 pivot = 0, sums[2] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Chunk chunk = Chunk::load(subtile + swizzled_chunk<128>(row, 4 * half + i));
      if (Config::GATHERS_MOMENTS && i == 0) pivot = shuffle(chunk.template get<f32>(0), threadIdx.x % 32 - half);
      if (8 * (4 * half + i) >= terms) continue;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const f32 value = chunk.template get<f32>(j) - pivot;
        sums[j % 2] += value;
        squares[j % 2] = ptx::fma(value, value, squares[j % 2]);
      }
    }
    const auto total = [](const f32(&parts)[2]) { return parts[0] + parts[1] + shuffle_xor(parts[0] + parts[1], 1); };
    const f32 sum = total(sums), all_squares = total(squares);
    if (half || own_row >= rows || !tile.pixels.has_row(params, first_row + row)) return;
    const i64 index = i64(filter / 64) * params.pixels + tile.pixels.first + first_row + row;
    write_partials<Config>(params, index, terms, pivot, sum, all_squares);
  }
};

// For one atom. A warpgroup's part of a tile is one slice of one image. A thread adds up its own pixels, the four lanes
// of a quad join their sums, and one of them writes the slice's partial results.
template <class Config, class First, class Second>
struct SliceStatistics : NoStatistics {
  using Params = typename Config::Params;
  using Coords = ConsumerCoords<Config>;
  static constexpr int GROUPS = Config::WARPGROUP_M / 8;  // of 8 pixels, of which a thread holds 2
  static constexpr bool PATCH = Config::LOAD == Load::patch;
  int groups[2];  // in how many of them each of those two is inside the result
  f32 pivot[2] = {}, sum[2] = {}, squares[2] = {};

  template <class Tile>
  DEVICE SliceStatistics(const Params& params, const Tile& tile, const Coords& coords) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = coords.part_m() * Config::WARPGROUP_M + coords.lane % 4 * 2 + j;
      if constexpr (Config::WHOLE_TILES) groups[j] = GROUPS;
      else if constexpr (PATCH)
        groups[j] = tile.pixels.has_row(params, row) ? int(params.p.value) - tile.pixels.corner.p : 0;
      else groups[j] = math::max(params.pixels - tile.pixels.first - row + 7, 0) / 8;
    }
  }

  // Takes the thread's two results of one filter in one group.
  template <class Operands>
  DEVICE void add(int group, int half, Vec<typename Config::Result, 2> pair, const Operands (&operands)[2],
                  const f32* scalars) {
    if (Config::GATHERS_MOMENTS && group == 0)
      pivot[half] = shuffle(pair.template get<f32>(0), threadIdx.x % 32 / 4 * 4);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      f32 value = pair.template get<f32>(j);
      if constexpr (Config::GATHERS_MOMENTS) value -= pivot[half];
      if (group >= groups[j]) continue;
      if constexpr (Config::HAS_SUMMANDS) {
        sum[half] += First::apply(value, operands[j], scalars);
        squares[half] += Second::apply(value, operands[j], scalars);
      } else {
        sum[half] += value;
        squares[half] = ptx::fma(value, value, squares[half]);
      }
    }
  }

  template <class Tile>
  DEVICE void write(const Params& params, const Tile& tile, const Coords& coords, int atom) const {
    int image, slice;
    if constexpr (PATCH) {
      const auto& corner = tile.pixels.corner;
      int patch =
          u32(corner.p) / Tile::Pixels::HEIGHT * int(params.patches_across.value) + u32(corner.q) / Tile::Pixels::WIDTH;
      if constexpr (Config::RANK == 3) patch = patch * int(params.z.value) + corner.z;
      image = corner.n;
      slice = patch * Coords::PARTS_M + coords.part_m();
    } else {
      image = u32(tile.pixels.first) / Config::WARPGROUP_M + coords.part_m();
      slice = params.slices.divmod(image);
    }
    const int images = Config::WHOLE_BATCH && !PATCH ? 1 : params.n;
    const int own_terms = math::min(groups[0], GROUPS) + math::min(groups[1], GROUPS);
    const f32 terms = Config::WHOLE_TILES ? 8 * GROUPS : Config::GATHERS_MOMENTS ? quad_sum(own_terms) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const f32 total = Config::GATHERS_SUM ? quad_sum(sum[half]) : 0;
      const f32 total_squares = Config::GATHERS_SQUARES ? quad_sum(squares[half]) : 0;
      const int filter = tile.first_filter + coords.filter(atom, half);
      if (coords.lane % 4 || image >= images || (Config::K % 64 && filter >= Config::K)) continue;
      const i64 index = (i64(slice) * images + image) * Config::K + filter;
      write_partials<Config>(params, index, terms, pivot[half], total, total_squares);
    }
  }

 private:
  template <class T>
  static DEVICE T quad_sum(T value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 2);
  }
};
