// What tensor cores need to multiply windows straight out of a patch.
#include "core/conv_coords.cuh"
#include "core/warp_mma.cuh"

// Where the terms of a sum lie, from the window's first pixel.
template <class Config>
struct Terms {
  using Patch = typename Config::Patch;
  static constexpr int SIZE = sizeof(typename Config::Element), SLICE = 32 / SIZE;
  static constexpr bool BY_LDMATRIX = Config::PITCH_C * SIZE % 16 == 0;
  static constexpr int UNIT = (BY_LDMATRIX ? 16 : 4) / SIZE;
  static constexpr int USED = Config::S * Config::PITCH_C, STRETCH = round_up(USED, UNIT);
  static constexpr int STEPS = ceil_div(Config::R * STRETCH, SLICE);
  // If stretches are whole steps, the fragments that one row of outputs reads serve the rows above it too.
  static constexpr int LAYERS = STRETCH % SLICE ? 1 : Config::R, PASSES = STEPS / LAYERS;
  // Units are aligned. If a window's first pixel is not, the terms that fill up its stretches come first.
  static constexpr int SKEW = Patch::LEAD % UNIT;
  static_assert(SKEW + USED <= STRETCH, "the terms must fit their stretch");

  static DEVICE constexpr bool exists(int k) { return k < Config::R * STRETCH && along(k) < USED; }
  static DEVICE constexpr Tap<Config> tap(u32 k) { return {int(k / STRETCH), int(along(k) / Config::PITCH_C)}; }
  static DEVICE constexpr int channel(u32 k) { return along(k) % Config::PITCH_C; }
  // Of the unit that begins with term k.
  static DEVICE constexpr int offset(int k) {
    if (k >= Config::R * STRETCH) return 0;
    const int r = k / STRETCH, s = k % STRETCH / Config::PITCH_C, c = k % STRETCH % Config::PITCH_C;
    return r * Patch::ROW_BYTES + s * Patch::PIXEL_BYTES + (Patch::LEAD - SKEW + c) * SIZE;
  }
  // Of the word that begins with term k. An integer needs none: a zero weight stops it.
  static DEVICE constexpr u32 mask(int k) {
    if (is_integer<typename Config::Element>) return ~0u;
    if (k >= Config::R * STRETCH) return 0;
    const int ahead = greater(SKEW - k % STRETCH, 0), behind = greater(k % STRETCH + 4 / SIZE - SKEW - USED, 0);
    return ~0u << 8 * SIZE * ahead & ~0u >> 8 * SIZE * behind;
  }

  // `function` of the unit that is `own` units after term k. Mostly that is linear in `own`, and takes no selection.
  template <int UNITS, class Function>
  static DEVICE u32 pick(int k, u32 own, Function function) {
    const u32 first = function(k), rise = function(k + UNIT) - first;
    u32 value = first + own * rise;
#pragma unroll
    for (int unit = 2; unit < UNITS; ++unit) {
      if (function(k + unit * UNIT) != first + unit * rise && own == unit) value = function(k + unit * UNIT);
    }
    return value;
  }

 private:
  static DEVICE constexpr u32 along(u32 k) { return k % STRETCH - SKEW; }
};
