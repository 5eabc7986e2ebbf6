// A rectangle of one image's outputs, and the patch of input that it reads.
//
// Dilation ends here. A rectangle takes every SPACING-th output, so that all its windows fall on one lattice of inputs,
// DILATION apart. The patch holds that lattice alone: in it, taps are neighbours and windows lie STEP apart.
#include "epilogue/store_fragment.cuh"
#include "direct/copy.cuh"

// The input that stands at coordinate `x` of the padded axis. FAR padding may be wider than the image. A rectangle
// that overhangs the result asks for coordinates beyond the padding; any input will do for those.
template <class Config, Padding MODE, class Count>
DEVICE Line<Config> input_line(Count x, Count size, i64 stride) {
  if constexpr (Config::FAR && MODE != Padding::zeros && MODE != Padding::replicate) {
    const Count period = MODE == Padding::circular    ? size
                         : MODE == Padding::symmetric ? 2 * size
                                                      : greater<Count>(2 * size - 2, 1);
    x %= period;
    if (x < 0) x += period;
  }
  x = fold_coordinate<MODE>(x, size);
  if constexpr (MODE == Padding::zeros) return Line<Config>::at(x, stride, within(x, size));
  else return Line<Config>::at(MODE == Padding::replicate || within(x, size) ? x : 0, stride);
}

template <class Config>
struct Rectangle {
  using Params = typename Config::Params;
  using Count = typename Config::Count;
  static constexpr int SPACING_H = Config::DILATION_H / common_divisor(Config::DILATION_H, Config::STRIDE_H);
  static constexpr int SPACING_W = Config::DILATION_W / common_divisor(Config::DILATION_W, Config::STRIDE_W);
  Count p, q;

  // Leaves in `index` what it counts beyond the rectangles of one image.
  static DEVICE Rectangle split(const Params& params, int& index) {
    const u32 across = params.tiles_across.split(index), down = params.tiles_down.split(index);
    return {Count(down / SPACING_H) * (Config::TILE_H * SPACING_H) + Count(down % SPACING_H),
            Count(across / SPACING_W) * (Config::TILE_W * SPACING_W) + Count(across % SPACING_W)};
  }

  // The coordinates of the patch's row i and column j.
  DEVICE Count h(const Params& params, int i) const {
    return p * Config::STRIDE_H - params.pad_top + Count(i) * Config::DILATION_H;
  }
  DEVICE Count w(const Params& params, int j) const {
    return q * Config::STRIDE_W - params.pad_left + Count(j) * Config::DILATION_W;
  }
  DEVICE Line<Config> row(const Params& params, int i) const {
    return input_line<Config, Config::PADDING_H>(h(params, i), params.h, params.x.h);
  }
  DEVICE Line<Config> column(const Params& params, int j) const {
    return input_line<Config, Config::PADDING_W>(w(params, j), params.w, params.x.w);
  }

  // The rectangle's own row i and column j, in an array shaped like the result.
  DEVICE Line<Config> own_row(const Params& params, const View& array, int i) const {
    return Line<Config>::at(p + i * SPACING_H, array.h, i < rows(params));
  }
  DEVICE Line<Config> own_column(const Params& params, const View& array, int j) const {
    return Line<Config>::at(q + j * SPACING_W, array.w, j < columns(params));
  }
  // How many of them the result has, or more than the rectangle does.
  DEVICE int rows(const Params& params) const { return u32(params.p.value - p + SPACING_H - 1) / SPACING_H; }
  DEVICE int columns(const Params& params) const { return u32(params.q.value - q + SPACING_W - 1) / SPACING_W; }

  DEVICE Site<Config> site(const Params& params, Count n, int i, int j) const {
    const Count at_p = p + i * SPACING_H, at_q = q + j * SPACING_W, rows = params.p.value, columns = params.q.value;
    return {{n, at_p, at_q}, {n, at_p < rows ? at_p : 0, at_q < columns ? at_q : 0}, at_p < rows && at_q < columns};
  }
  DEVICE Site<Config> site(const Params& params, const Phase<Config>& phase, Count n, int i, int j) const {
    const Site<Config> own = site(params, n, i, j);
    if constexpr (!Config::PHASED) return own;
    const auto pixel = phase.placed(own.pixel);
    const bool exists = own.exists && phase.in_result(params, pixel);
    return {pixel, exists ? pixel : Pixel<Config>{}, exists};
  }
};
