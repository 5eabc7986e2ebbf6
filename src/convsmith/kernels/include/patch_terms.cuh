// What tensor cores need to multiply windows straight out of a patch.
#include "geometry.cuh"

// Where the terms of a sum lie, from the window's first pixel.
template <class Config>
struct Terms {
  static constexpr int UNIT = Config::PITCH_C % 8 ? 2 : 8;
  static constexpr int USED = Config::S * Config::PITCH_C, STRETCH = round_up(USED, UNIT);
  static constexpr int STEPS = ceil_div(Config::R * STRETCH, 16);
  // If stretches are whole steps, the fragments that one row of outputs reads serve the rows above it too.
  static constexpr int LAYERS = STRETCH % 16 ? 1 : Config::R, PASSES = STEPS / LAYERS;

  static DEVICE constexpr bool exists(int k) { return k < Config::R * STRETCH && k % STRETCH < USED; }
  static DEVICE constexpr Tap<Config> tap(u32 k) { return {int(k / STRETCH), int(k % STRETCH / Config::PITCH_C)}; }
  static DEVICE constexpr int channel(u32 k) { return k % STRETCH % Config::PITCH_C; }
  static DEVICE constexpr int offset(int k) {
    using Patch = typename Config::Patch;
    return exists(k) ? tap(k).r * Patch::ROW_BYTES + tap(k).s * Patch::PIXEL_BYTES + channel(k) * 2 : 0;
  }
  static DEVICE constexpr u32 mask(int k) { return (exists(k) ? 0xffffu : 0) | (exists(k + 1) ? 0xffff0000u : 0); }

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
};

// A 16 x 16 fragment times a 16 x 8.
template <class Config>
DEVICE void add_product(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (Config::MMA_K == 16) {
    ptx::mma_m16n8k16<typename Config::Element>(sums, a, b0, b1);
  } else {
    ptx::mma_m16n8k8(sums, a[0], a[1], b0);
    ptx::mma_m16n8k8(sums, a[2], a[3], b1);
  }
}
