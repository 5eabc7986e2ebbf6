// Where the elements of a window lie in a patch, so that tensor cores can read im2col fragments straight out of it.
//
// The reduction is laid out one filter row after another. A row is S * PITCH_C elements, padded to whole units, so a
// 7x7 filter on 3 channels of float16 is 7 rows of 22. A unit is what a lane reads at once, and is contiguous in the
// patch: 16 bytes for ldmatrix where the channels allow it, and otherwise one word. Each plane of a 3-D filter is laid
// out like that by itself.
//
// Config:
//   PITCH_C: the channels of one group in the patch. It is C, or more where alignment requires that.
//   ROW_K: the padded length of a filter row. For integers it is whole k-blocks, if that adds none to the window.
#include "core/conv_coords.cuh"
#include "core/warp_mma.cuh"

template <class Config>
struct WindowLayout {
  using Patch = typename Config::Patch;
  static constexpr int SIZE = sizeof(typename Config::Element), K_BLOCK = 32 / SIZE;
  static constexpr bool BY_LDMATRIX = Config::PITCH_C * SIZE % 16 == 0;
  static constexpr int UNIT = (BY_LDMATRIX ? 16 : 4) / SIZE;
  static constexpr int ROW_USED = Config::S * Config::PITCH_C, ROW_K = Config::ROW_K;
  static constexpr int K_BLOCKS = ceil_div(Config::R * ROW_K, K_BLOCK);
  // If a filter row is a whole number of k-blocks, a fragment of the input serves several rows of outputs. A pass then
  // takes the same k-block of all filter rows.
  static constexpr int ROWS_PER_PASS = ROW_K % K_BLOCK ? 1 : Config::R, PASSES = K_BLOCKS / ROWS_PER_PASS;
  // Units are aligned. If a window's first pixel is not, so much of each row's padding comes before its elements.
  static constexpr int SKEW = Patch::LEAD % UNIT;
  static_assert(SKEW + ROW_USED <= ROW_K, "a filter row must fit its padded length");

  // Whether position k of the reduction is an element of the window, and not padding; and which element it is.
  static DEVICE constexpr bool valid(int k) { return k < Config::R * ROW_K && in_row(k) < ROW_USED; }
  static DEVICE constexpr Tap<Config> tap(u32 k, int plane = 0) {
    return {int(k / ROW_K), int(in_row(k) / Config::PITCH_C), plane};
  }
  static DEVICE constexpr int channel(u32 k) { return in_row(k) % Config::PITCH_C; }

  // The bytes from the window's first pixel to the unit that begins at k.
  static DEVICE constexpr int offset(int k) {
    if (k >= Config::R * ROW_K) return 0;
    const int r = k / ROW_K, s = k % ROW_K / Config::PITCH_C, c = k % ROW_K % Config::PITCH_C;
    return r * Patch::ROW_BYTES + s * Patch::PIXEL_BYTES + (Patch::LEAD - SKEW + c) * SIZE;
  }
  // The bits to keep of the word that begins at k. Padding has a weight of zero, which is enough for integers; but zero
  // times a NaN is NaN.
  static DEVICE constexpr u32 mask(int k) {
    if (is_integer<typename Config::Element>) return ~0u;
    if (k >= Config::R * ROW_K) return 0;
    const int before = math::max(SKEW - k % ROW_K, 0), after = math::max(k % ROW_K + 4 / SIZE - SKEW - ROW_USED, 0);
    return ~0u << 8 * SIZE * before & ~0u >> 8 * SIZE * after;
  }

  // `function(k + own * UNIT)`, where k is a constant and `own` is below UNITS. It is usually linear in `own`, and
  // then needs no selection.
  template <int UNITS, class Function>
  static DEVICE u32 pick(int k, u32 own, Function function) {
    const u32 first = function(k), slope = function(k + UNIT) - first;
    u32 value = first + own * slope;
#pragma unroll
    for (int unit = 2; unit < UNITS; ++unit) {
      if (function(k + unit * UNIT) != first + unit * slope && own == unit) value = function(k + unit * UNIT);
    }
    return value;
  }

 private:
  static DEVICE constexpr u32 in_row(u32 k) { return k % ROW_K - SKEW; }
};
