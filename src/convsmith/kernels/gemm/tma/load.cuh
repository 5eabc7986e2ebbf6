// The five ways in which TMA loads the input of fprop and dgrad, and where each leaves it in shared memory.
//
// An operand is made of swizzled rows, each of which holds TILE_K channels of one pixel or filter. A k-tile is those
// channels at one tap, and taps vary fastest. An operand whose channels are not contiguous is transposed (MN-major): it
// is made of square boxes, in which a row holds the pixels or the filters of one channel.
//
// Config:
//   ROW_BYTES: the size of a row. It is 128, or less if there are few channels.
//   WARPGROUP_M: the pixels that one warpgroup computes. Each such part of the tile is an MMA operand of its own.
//   LOAD: which Load it is.
//   ROW_LEAD: for a row, the pixels that are loaded before its first window, to start on a 16-byte boundary.
//   HAS_HISTORY: whether the planes just before the input are a causal layer's earlier frames, in another array.
//   SECOND_BEGIN, SECOND_END: the input's channels that lie in a second array, if any. They are whole k-tiles.
// Params:
//   second_map: the tensor map of that array.
//   x_map, f_map: the tensor maps of the two operands.
//   history_map, history_planes: the tensor map of those frames, and their number.
//   patches_across, patches_down: the tiles along the width and the height of an image, where tiles stay within one
//   plane.
//
// Each way is a struct that stands for the pixels of one tile:
//     static constexpr int LOAD_BYTES, K_TILES_PER_LOAD;      what one pipeline stage holds
//     static constexpr bool TRANSPOSED;
//     static Self at(params, phase, int tile_m);
//     void load(params, u32 stage, u32 barrier, int group, KTile) const;
//     static SmemOperand operand(u32 stage, int part_m, int k_tile_in_load);
//     bool has_row(params, int row) const;                    whether this row of the tile is in the result
//     Pixel pixel(params, int row) const;
//     BoxCoord box(params, int channel, int row) const;       only where TMA can store the result
#include "core/conv_coords.cuh"
#include "gemm/sm90/descriptor.cuh"

enum class Load { im2col, patch, row, planar_row, planar };

// A position in the tensor map of an image, or of a weight. The map has a depth only at rank 3.
template <class Config>
struct BoxCoord {
  int c, w, h, n, d = 0;

  DEVICE void load(u32 destination, const TensorMap& map, u32 barrier) const {
    if constexpr (Config::RANK == 3) ptx::tma_load(destination, map, barrier, {c, w, h, d, n});
    else ptx::tma_load(destination, map, barrier, {c, w, h, n});
  }
  // Loads one pixel of each window, from the window that begins here on. It lies this far into its window.
  DEVICE void load_im2col(u32 destination, const TensorMap& map, u32 barrier, u16 dw, u16 dh, u16 dd) const {
    if constexpr (Config::RANK == 3) ptx::tma_load_im2col(destination, map, barrier, {c, w, h, d, n}, {dw, dh, dd});
    else ptx::tma_load_im2col(destination, map, barrier, {c, w, h, n}, {dw, dh});
  }
  DEVICE void store(u32 source, const TensorMap& map) const {
    if constexpr (Config::RANK == 3) ptx::tma_store(source, map, {c, w, h, d, n});
    else ptx::tma_store(source, map, {c, w, h, n});
  }
  DEVICE BoxCoord plus_channels(int channels) const { return {c + channels, w, h, n, d}; }

  // A channel of the input, at the first tap of this output's window.
  static DEVICE BoxCoord of_window(const typename Config::Params& params, int channel, const Pixel<Config>& output) {
    return {channel, output.q * Config::STRIDE_W - params.pad_left, output.p * Config::STRIDE_H - params.pad_top,
            output.n, first_plane<Config>(params, output.z)};
  }
};

template <class Config>
struct KTile {
  // TMA is slow on a row that it must partly fill with zeros. So where it can, a last k-tile that is not full starts
  // OVERLAP channels early, and the multiplication skips the k-blocks that it repeats.
  static constexpr int K_BLOCK = 32 / sizeof(typename Config::Element);
  static constexpr bool OVERLAPS = (Config::C > Config::TILE_K) && Config::C % K_BLOCK == 0;
  static constexpr int OVERLAP = OVERLAPS ? round_up(Config::C, Config::TILE_K) - Config::C : 0;
  Tap<Config> tap;
  int channel;

  static DEVICE KTile at(const Phase<Config>& phase, u32 index) {
    const int s = phase.w.divmod(index), r = phase.h.divmod(index), t = phase.d.divmod(index);
    const int channel = index * Config::TILE_K;
    return {{r, s, t}, OVERLAP ? math::min(channel, Config::C - Config::TILE_K) : channel};
  }
};

// What one row of an im2col load holds: channels of a group, from `channel` on, at one tap of an output's window.
template <class Config>
struct WindowRow {
  Pixel<Config> output;
  Tap<Config> tap;
  int group, channel;
};

// TILE_M consecutive pixels, which may run across rows, planes and images. Each tap is one load in TMA's im2col mode.
template <class Config>
struct Im2colPixels {
  using Params = typename Config::Params;
  static constexpr int K_TILES_PER_LOAD = 1, LOAD_BYTES = Config::TILE_M * Config::ROW_BYTES;
  static constexpr bool TRANSPOSED = false;
  Phase<Config> phase;
  int first;
  Pixel<Config> corner;

  static DEVICE Im2colPixels at(const Params& params, const Phase<Config>& phase, int index) {
    return {phase, index * Config::TILE_M, Pixel<Config>::at(params, index * Config::TILE_M)};
  }

  DEVICE void load(const Params& params, u32 stage, u32 barrier, int group, KTile<Config> k) const {
    const TensorMap* map = &params.x_map;
    if constexpr (Config::SECOND_END > 0) {
      if (k.channel >= Config::SECOND_BEGIN && k.channel < Config::SECOND_END) {
        map = &params.second_map;
        k.channel -= Config::SECOND_BEGIN;
      }
    }
    BoxCoord<Config>::of_window(params, group * Config::C + k.channel, corner)
        .load_im2col(stage, *map, barrier, k.tap.s * Config::DILATION_W + phase.w.shift,
                     k.tap.r * Config::DILATION_H + phase.h.shift, k.tap.t * Config::DILATION_D + phase.d.shift);
  }

  static DEVICE SmemOperand operand(u32 stage, int part_m, int) {
    return {stage + part_m * Config::WARPGROUP_M * Config::ROW_BYTES, 8 * Config::ROW_BYTES};
  }

  DEVICE bool has_row(const Params& params, int row) const {
    return first + row < params.pixels && phase.in_result(params, in_phase(params, row));
  }
  // Row 0 must always be readable, even in a phase that has fewer pixels than the others.
  DEVICE Pixel<Config> pixel(const Params& params, int row) const {
    const auto at = in_phase(params, row);
    return phase.in_result(params, at) ? at : Pixel<Config>{};
  }
  DEVICE BoxCoord<Config> box(const Params&, int channel, int row) const { return {channel, first + row, 0, 0}; }
  DEVICE Pixel<Config> in_phase(const Params& params, int row) const {
    return phase.to_result(Pixel<Config>::of_result(params, first + row));
  }
};

// The plane that a tap of this output's window reads. It lies outside the input only if the padding is zeros.
template <class Config>
DEVICE int plane_at(const typename Config::Params& params, const Pixel<Config>& output, const Tap<Config>& tap) {
  const int plane = first_plane<Config>(params, output.z) + tap.t * Config::DILATION_D;
  return fold_coordinate<Config::PADDING>(plane, input_planes<Config>(params));
}

// A rectangle of one plane, at stride 1 within that plane. Each warpgroup's part is a strip 8 pixels wide. The
// rectangle is loaded with its halo once for every TILE_K channels and every plane of the filter, and each tap of that
// plane reads the patch at a shifted address.
template <class Config>
struct PatchPixels {
  using Params = typename Config::Params;
  static constexpr int WIDTH = 8 * (Config::TILE_M / Config::WARPGROUP_M), HEIGHT = Config::WARPGROUP_M / 8;
  static constexpr int COLUMNS = WIDTH + (Config::S - 1) * Config::DILATION_W, PITCH = COLUMNS * Config::ROW_BYTES;
  static constexpr int ROWS = HEIGHT + (Config::R - 1) * Config::DILATION_H, LOAD_BYTES = ROWS * PITCH;
  static constexpr int K_TILES_PER_LOAD = Tap<Config>::PER_PLANE, LEAD = 0;
  static constexpr bool TRANSPOSED = false;
  Pixel<Config> corner;

  // The depth varies fastest, so blocks that read the same patch run at the same time, however large a plane is.
  static DEVICE PatchPixels at(const Params& params, const Phase<Config>&, int index) {
    int z = 0;
    if constexpr (Config::RANK == 3) z = params.z.divmod(index);
    const int across = params.patches_across.divmod(index), down = params.patches_down.divmod(index);
    return {{index, down * HEIGHT, across * WIDTH, z}};
  }

  DEVICE void load(const Params& params, u32 stage, u32 barrier, int group, KTile<Config> k) const {
    auto at = BoxCoord<Config>::of_window(params, group * Config::C + k.channel, corner);
    at.d = plane_at<Config>(params, corner, k.tap);
    if constexpr (Config::HAS_HISTORY) {
      const bool is_earlier = at.d < 0;
      if (is_earlier) at.d += params.history_planes;
      at.load(stage, is_earlier ? params.history_map : params.x_map, barrier);
    } else {
      at.load(stage, params.x_map, barrier);
    }
  }

  static DEVICE SmemOperand operand(u32 stage, int part_m, int tap_index) {
    const auto tap = Tap<Config>::at(tap_index);
    const int shift = tap.r * Config::DILATION_H * PITCH + tap.s * Config::DILATION_W * Config::ROW_BYTES;
    return {stage + part_m * 8 * Config::ROW_BYTES, PITCH, 16, shift};
  }

  DEVICE bool has_row(const Params& params, int row) const {
    const auto at = pixel(params, row);
    return at.p < int(params.p.value) && at.q < int(params.q.value);
  }
  DEVICE Pixel<Config> pixel(const Params&, u32 row) const {
    return {corner.n, corner.p + int(row / 8 % HEIGHT), corner.q + int(row / Config::WARPGROUP_M * 8 + row % 8),
            corner.z};
  }
  DEVICE BoxCoord<Config> box(const Params& params, int channel, int row) const {
    const auto at = pixel(params, row);
    return {channel, at.q, at.p, at.n, at.z};
  }
};

// The 1-D form of a patch: TILE_M consecutive pixels of one row, with their halo. A box holds 256 pixels at most.
//
// From NCW, each box arrives transposed, with 128 bytes of each channel. A transform then makes it channels-last.
template <class Config>
struct RowPixels {
  using Params = typename Config::Params;
  static constexpr bool TRANSPOSED = Config::LOAD == Load::planar_row;
  static constexpr int LEAD = Config::ROW_LEAD;
  static constexpr int ROWS = 1, COLUMNS = LEAD + Config::TILE_M + (Config::S - 1) * Config::DILATION_W;
  static constexpr int LONGEST_BOX = TRANSPOSED ? 128 / sizeof(typename Config::Element) : 256;
  static constexpr int BOXES = ceil_div(COLUMNS, LONGEST_BOX);
  static constexpr int BOX_PIXELS = TRANSPOSED ? LONGEST_BOX : round_up(ceil_div(COLUMNS, BOXES), 8);
  static constexpr int K_TILES_PER_LOAD = Config::S, LOAD_BYTES = BOXES * BOX_PIXELS * Config::ROW_BYTES;
  Pixel<Config> corner;

  static DEVICE RowPixels at(const Params& params, const Phase<Config>&, int index) {
    const int across = params.patches_across.divmod(index);
    return {{index, 0, across * Config::TILE_M}};
  }

  DEVICE void load(const Params& params, u32 stage, u32 barrier, int group, KTile<Config> k) const {
    auto at = BoxCoord<Config>::of_window(params, group * Config::C + k.channel, corner);
#pragma unroll
    for (int box = 0; box < BOXES; ++box, at.w += BOX_PIXELS) {
      const u32 destination = stage + box * BOX_PIXELS * Config::ROW_BYTES;
      if constexpr (TRANSPOSED) ptx::tma_load(destination, params.x_map, barrier, {at.w - LEAD, at.c, at.n, 0});
      else at.load(destination, params.x_map, barrier);
    }
  }

  static DEVICE SmemOperand operand(u32 stage, int part_m, int tap) {
    return {stage + part_m * Config::WARPGROUP_M * Config::ROW_BYTES, 8 * Config::ROW_BYTES, 16,
            (LEAD + tap * Config::DILATION_W) * Config::ROW_BYTES};
  }

  DEVICE bool has_row(const Params& params, int row) const { return corner.q + row < int(params.q.value); }
  DEVICE Pixel<Config> pixel(const Params&, int row) const { return {corner.n, 0, corner.q + row}; }
  DEVICE BoxCoord<Config> box(const Params&, int channel, int row) const {
    return {channel, corner.q + row, 0, corner.n};
  }
};

// The layout of a transposed stage. Each warpgroup's part of the tile is BOXES square boxes.
template <class Config>
struct TransposedStage {
  static constexpr int SIDE = Config::TILE_K, BOX_BYTES = SIDE * Config::ROW_BYTES;
  static constexpr int PARTS_M = Config::TILE_M / Config::WARPGROUP_M, BOXES = ceil_div(Config::WARPGROUP_M, SIDE);
  static constexpr int K_TILES_PER_LOAD = 1, LOAD_BYTES = PARTS_M * BOXES * BOX_BYTES;
  static constexpr bool TRANSPOSED = true;

  // Calls `load(address, first row of the tile)` for each box.
  template <class LoadBox>
  static DEVICE void each_box(u32 stage, LoadBox load) {
#pragma unroll
    for (int box = 0; box < PARTS_M * BOXES; ++box) {
      load(stage + box * BOX_BYTES, box / BOXES * Config::WARPGROUP_M + box % BOXES * SIDE);
    }
  }

  static DEVICE SmemOperand operand(u32 stage, int part_m, int) {
    return {stage + part_m * BOXES * BOX_BYTES, 8 * Config::ROW_BYTES, BOX_BYTES};
  }
};

// Consecutive pixels of one NCHW image, for a 1x1 filter.
template <class Config>
struct PlanarPixels : TransposedStage<Config> {
  using Params = typename Config::Params;
  Pixel<Config> corner;  // its q counts through the whole plane

  static DEVICE PlanarPixels at(const Params& params, const Phase<Config>&, int index) {
    const int across = params.patches_across.divmod(index);
    return {{}, {index, 0, across * Config::TILE_M}};
  }

  DEVICE void load(const Params& params, u32 stage, u32 barrier, int group, KTile<Config> k) const {
    this->each_box(stage, [&](u32 box, int row) {
      ptx::tma_load(box, params.x_map, barrier, {corner.q + row, group * Config::C + k.channel, corner.n, 0});
    });
  }

  DEVICE bool has_row(const Params& params, int row) const { return corner.q + row < params.h * params.w; }
  DEVICE Pixel<Config> pixel(const Params& params, int row) const {
    int p = corner.q + row;
    const int q = params.q.divmod(p);
    return {corner.n, p, q};
  }
};

template <class Config>
using PixelsOf =
    conditional_t<Config::LOAD == Load::im2col, Im2colPixels<Config>,
                  conditional_t<Config::LOAD == Load::patch, PatchPixels<Config>,
                                conditional_t<Config::LOAD == Load::planar, PlanarPixels<Config>, RowPixels<Config>>>>;
