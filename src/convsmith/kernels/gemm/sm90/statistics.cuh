// Gathers sums over the pixels for each filter, from the results as they are stored, for a norm or a pool that follows.
//
// A warpgroup's part of a tile is one slice of one image. A thread adds up its own pixels, the four lanes of a quad
// join their sums, and one of them writes the slice's partial results. A later launch combines the slices in a fixed
// order. elementwise/moments.py explains the moments, and the pivot from which they are measured.
//
// Config:
//   GATHERS_SUM, GATHERS_SQUARES: whether the sum of the results is wanted, and that of their squares.
//   GATHERS_MOMENTS: whether the squares are of the deviations from the slice's mean. The count is then written too.
//   HAS_SUMMANDS: whether those two sums are of the functions First and Second, in place of the results and squares.
//     Each has the form of an Epilogue, with the same operands, and takes a result in place of an accumulator.
//   WHOLE_BATCH: whether the sums go on over the images, as a batch norm's do. The batch then counts as one image.
//   WHOLE_TILES: whether no tile reaches past the edge of the result.
// Params:
//   slices: how many an image has. The patches of each image are counted apart even in a whole batch.
//   slice_terms, slice_sums, slice_squares: the partial results, each slices x images x filters.
#include "core/shuffle.cuh"
#include "gemm/sm90/store.cuh"

// For one atom.
template <class Config, class First, class Second>
struct SliceStatistics {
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
      f32 total = Config::GATHERS_SUM ? quad_sum(sum[half]) : 0;
      f32 total_squares = Config::GATHERS_SQUARES ? quad_sum(squares[half]) : 0;
      if (Config::GATHERS_MOMENTS && terms > 0) {
        total_squares = ptx::maximum(total_squares - total * total * ptx::reciprocal(terms), 0.0f);
        total = ptx::fma(terms, pivot[half], total);
      }
      const int filter = tile.first_filter + coords.filter(atom, half);
      if (coords.lane % 4 || image >= images || (Config::K % 64 && filter >= Config::K)) continue;
      const i64 index = (i64(slice) * images + image) * Config::K + filter;
      if constexpr (Config::GATHERS_MOMENTS) static_cast<f32*>(params.slice_terms.data)[index] = terms;
      if constexpr (Config::GATHERS_SUM) static_cast<f32*>(params.slice_sums.data)[index] = total;
      if constexpr (Config::GATHERS_SQUARES) static_cast<f32*>(params.slice_squares.data)[index] = total_squares;
    }
  }

 private:
  template <class T>
  static DEVICE T quad_sum(T value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 2);
  }
};
