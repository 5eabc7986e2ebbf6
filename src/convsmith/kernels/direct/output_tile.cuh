// A rectangle of one image's outputs, and the patch of input that it reads: the same rectangle with its halo.
// In three dimensions both are boxes of several planes, so a plane of the input is loaded once for all that read it.
//
// This removes dilation from the direct kernels. A tile takes every SPACING-th output, so that all its windows fall on
// one lattice of inputs, which lie DILATION apart. The patch holds only that lattice, so its taps are adjacent.
//
// Config:
//   TILE_D, TILE_H, TILE_W: the outputs in a tile.
//   STEP_D, STEP_H, STEP_W: from one window to the next, within the patch.
//   PADDING_D, PADDING_H, PADDING_W: the Padding of each axis.
//   WIDE_PADDING: whether the padding may be wider than the image.
//   X_BY_PIXEL: whether the input is contiguous along its pixels (NCHW).
// Params:
//   tiles_down, tiles_across: the tiles along the height and the width of one image.
//   tiles_deep: at rank 3, those along its depth.
#include "direct/copy.cuh"
#include "epilogue/store_fragment.cuh"

// The input that coordinate `x` of a padded axis reads. A tile that overhangs the result asks for coordinates beyond
// the padding, and any input will do for those.
template <class Config, Padding MODE, class Count>
DEVICE PartialOffset<Config> padded_input(Count x, Count size, i64 stride) {
  if constexpr (Config::WIDE_PADDING && MODE != Padding::zeros && MODE != Padding::replicate) {
    const Count period = MODE == Padding::circular    ? size
                         : MODE == Padding::symmetric ? 2 * size
                                                      : math::max<Count>(2 * size - 2, 1);
    x %= period;
    if (x < 0) x += period;
  }
  x = fold_coordinate<MODE>(x, size);
  if constexpr (MODE == Padding::zeros) return PartialOffset<Config>::at(x, stride, within(x, size));
  else return PartialOffset<Config>::at(MODE == Padding::replicate || within(x, size) ? x : 0, stride);
}

template <class Config>
struct OutputTile {
  using Params = typename Config::Params;
  using Count = typename Config::Count;
  static constexpr int SPACING_D = Config::DILATION_D / math::gcd(Config::DILATION_D, Config::STRIDE_D);
  static constexpr int SPACING_H = Config::DILATION_H / math::gcd(Config::DILATION_H, Config::STRIDE_H);
  static constexpr int SPACING_W = Config::DILATION_W / math::gcd(Config::DILATION_W, Config::STRIDE_W);
  Count p, q, z = 0;  // its first output

  // The tile with this index. The index is left divided by the tiles of one image. The depth varies fastest, since
  // tiles share more of their patches along it than along the other axes.
  static DEVICE OutputTile take(const Params& params, int& index) {
    u32 deep = 0;
    if constexpr (Config::RANK == 3) deep = params.tiles_deep.divmod(index);
    const u32 across = params.tiles_across.divmod(index), down = params.tiles_down.divmod(index);
    return {Count(down / SPACING_H) * (Config::TILE_H * SPACING_H) + Count(down % SPACING_H),
            Count(across / SPACING_W) * (Config::TILE_W * SPACING_W) + Count(across % SPACING_W),
            Count(deep / SPACING_D) * (Config::TILE_D * SPACING_D) + Count(deep % SPACING_D)};
  }

  // Calls `visit(plane, k)` for each plane k of the tile that is inside the output. `plane` begins at that one.
  template <class Visit>
  DEVICE void each_plane([[maybe_unused]] const Params& params, Visit visit) const {
    if constexpr (Config::TILE_D == 1) {
      visit(*this, 0);
    } else {
#pragma unroll 1
      for (int k = 0; k < Config::TILE_D && z + k * SPACING_D < Count(params.z.value); ++k) {
        visit(OutputTile{p, q, z + k * SPACING_D}, k);
      }
    }
  }

  // The coordinates of the patch's row i and column j in the input, and their offsets.
  DEVICE Count h(const Params& params, int i) const {
    return p * Config::STRIDE_H - params.pad_top + Count(i) * Config::DILATION_H;
  }
  DEVICE Count w(const Params& params, int j) const {
    return q * Config::STRIDE_W - params.pad_left + Count(j) * Config::DILATION_W;
  }
  DEVICE PartialOffset<Config> input_plane([[maybe_unused]] const Params& params, [[maybe_unused]] int k) const {
    if constexpr (Config::RANK == 2) {
      return {0, true};
    } else {
      const Count d = first_plane<Config>(params, z) + Count(k) * Config::DILATION_D;
      return padded_input<Config, Config::PADDING_D>(d, params.d, params.x.d);
    }
  }
  DEVICE PartialOffset<Config> input_row(const Params& params, int i) const {
    return padded_input<Config, Config::PADDING_H>(h(params, i), params.h, params.x.h);
  }
  DEVICE PartialOffset<Config> input_column(const Params& params, int j) const {
    return padded_input<Config, Config::PADDING_W>(w(params, j), params.w, params.x.w);
  }

  // The offsets of the tile's own plane k, row i and column j, in an array that is shaped like the output.
  DEVICE PartialOffset<Config> output_plane(const Params&, const View&, int) const { return {0, true}; }
  DEVICE PartialOffset<Config> output_plane(const Params& params, const VolumeView& array, int k) const {
    return PartialOffset<Config>::at(z + k * SPACING_D, array.d, z + k * SPACING_D < Count(params.z.value));
  }
  DEVICE PartialOffset<Config> output_row(const Params& params, const View& array, int i) const {
    return PartialOffset<Config>::at(p + i * SPACING_H, array.h, i < rows(params));
  }
  DEVICE PartialOffset<Config> output_column(const Params& params, const View& array, int j) const {
    return PartialOffset<Config>::at(q + j * SPACING_W, array.w, j < columns(params));
  }
  // The rows and the columns from the tile's corner to the edge of the output. They may be more than the tile has.
  DEVICE int rows(const Params& params) const { return u32(params.p.value - p + SPACING_H - 1) / SPACING_H; }
  DEVICE int columns(const Params& params) const { return u32(params.q.value - q + SPACING_W - 1) / SPACING_W; }

  DEVICE PredicatedPixel<Config> pixel(const Params& params, Count n, int i, int j) const {
    const Count at_p = p + i * SPACING_H, at_q = q + j * SPACING_W, rows = params.p.value, columns = params.q.value;
    return {
        {n, at_p, at_q, z}, {n, at_p < rows ? at_p : 0, at_q < columns ? at_q : 0, z}, at_p < rows && at_q < columns};
  }
  DEVICE PredicatedPixel<Config> pixel(const Params& params, const Phase<Config>& phase, Count n, int i, int j) const {
    const PredicatedPixel<Config> in_phase = pixel(params, n, i, j);
    if constexpr (!Config::PHASED) return in_phase;
    const auto in_result = phase.to_result(in_phase.pixel);
    const bool valid = in_phase.valid && phase.in_result(params, in_result);
    return {in_result, valid ? in_result : Pixel<Config>{}, valid};
  }
};
