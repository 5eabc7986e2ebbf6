// How TMA brings the operands of fprop and dgrad into shared memory, and how wgmma finds them there.
//
// Both operands are swizzled rows of ROW_BYTES, each one chunk of channels: 128 bytes, unless there are few. A step
// multiplies one chunk at one tap; taps vary fastest. A slab is what one load of pixels brings, and serves SLAB_STEPS
// steps.
//
// An operand whose channels are not contiguous is turned: it is made of square boxes in which a row holds pixels or
// filters of one channel. wgmma transposes those of 16 bits as it reads, and a refiner those of 32 beforehand. That is
// how dgrad takes a weight as it lies.
#include "core/conv_coords.cuh"

enum class Load { im2col, patch, planar };

// Where some rows of a tile begin, in the tensor map of the result or of an operand shaped like it.
struct Box {
  int c, w, h, n;
};

// Describes rows that start at `address` to wgmma; groups of 8 rows lie `pitch` bytes apart. The swizzle follows the
// absolute address, so the first row may be any row of a tile, and the pitch any whole number of rows.
// Only a turned operand uses `continuation`: the distance to where its rows go on after their 128 bytes.
template <class Config>
DEVICE u64 matrix_descriptor(u32 address, u32 pitch = 8 * Config::ROW_BYTES, u32 continuation = 16) {
  constexpr u64 SWIZZLE = Config::ROW_BYTES == 128 ? 1 : Config::ROW_BYTES == 64 ? 2 : 3;
  return SWIZZLE << 62 | u64(pitch >> 4) << 32 | continuation >> 4 << 16 | (address & 0x3ffff) >> 4;
}

template <class Config>
struct Step {
  // TMA is slow on a row that it must partly fill with zeros. So where it can, a last chunk that is not full starts
  // OVERLAP channels early, and its multiplication skips those.
  static constexpr int SLICE = 32 / sizeof(typename Config::Element);
  static constexpr int OVERLAP =
      Config::C > Config::TILE_K&& Config::C % SLICE == 0 ? round_up(Config::C, Config::TILE_K) - Config::C : 0;
  Tap<Config> tap;
  int channel;

  static DEVICE Step at(const Phase<Config>& phase, u32 index) {
    const int s = phase.across.split(index), r = phase.down.split(index), channel = index * Config::TILE_K;
    return {{r, s}, OVERLAP ? lesser(channel, Config::C - Config::TILE_K) : channel};
  }
};

// A tile of TILE_M consecutive pixels, which may run across rows and images. Each tap is an im2col load of its own.
template <class Config>
struct PixelRun {
  using Params = typename Config::Params;
  static constexpr int SLAB_STEPS = 1, SLAB_BYTES = Config::TILE_M * Config::ROW_BYTES;
  static constexpr bool TURNED = false;
  Phase<Config> phase;
  int first;
  Pixel<Config> corner;

  static DEVICE PixelRun at(const Params& params, const Phase<Config>& phase, int index) {
    return {phase, index * Config::TILE_M, Pixel<Config>::at(params, index * Config::TILE_M)};
  }

  DEVICE void load(const Params& params, u32 slab, u32 barrier, int group, Step<Config> step) const {
    ptx::tma_load_im2col(slab, params.x_map, barrier, group * Config::C + step.channel,
                         corner.q * Config::STRIDE_W - params.pad_left, corner.p * Config::STRIDE_H - params.pad_top,
                         corner.n, step.tap.s * Config::DILATION_W + phase.across.shift,
                         step.tap.r * Config::DILATION_H + phase.down.shift);
  }

  static DEVICE u64 descriptor(u32 slab, int part, int) {
    return matrix_descriptor<Config>(slab + part * Config::WARPGROUP_M * Config::ROW_BYTES);
  }

  DEVICE bool holds(const Params& params, int row) const {
    return first + row < params.pixels && phase.in_result(params, placed(params, row));
  }
  // Row 0 can always be read, even where a phase has fewer pixels than the others.
  DEVICE Pixel<Config> pixel(const Params& params, int row) const {
    const auto at = placed(params, row);
    return phase.in_result(params, at) ? at : Pixel<Config>{};
  }
  DEVICE Box box(const Params&, int filter, int row) const { return {filter, first + row, 0, 0}; }
  DEVICE Pixel<Config> placed(const Params& params, int row) const {
    return phase.placed(Pixel<Config>::of_result(params, first + row));
  }
};

// A rectangle of one image, for stride 1: a strip 8 pixels wide for each part of the tile. It is loaded once per
// chunk, with its halo, and every tap reads that patch through a shifted descriptor.
template <class Config>
struct PixelPatch {
  using Params = typename Config::Params;
  static constexpr int WIDTH = 8 * (Config::TILE_M / Config::WARPGROUP_M), HEIGHT = Config::WARPGROUP_M / 8;
  static constexpr int PITCH = (WIDTH + (Config::S - 1) * Config::DILATION_W) * Config::ROW_BYTES;
  static constexpr int SLAB_STEPS = Config::R * Config::S;
  static constexpr int SLAB_BYTES = (HEIGHT + (Config::R - 1) * Config::DILATION_H) * PITCH;
  static constexpr bool TURNED = false;
  Pixel<Config> corner;

  static DEVICE PixelPatch at(const Params& params, const Phase<Config>&, int index) {
    const int across = params.patches_across.split(index), down = params.patches_down.split(index);
    return {{index, down * HEIGHT, across * WIDTH}};
  }

  DEVICE void load(const Params& params, u32 slab, u32 barrier, int group, Step<Config> step) const {
    ptx::tma_load(slab, params.x_map, barrier, group * Config::C + step.channel, corner.q - params.pad_left,
                  corner.p - params.pad_top, corner.n);
  }

  static DEVICE u64 descriptor(u32 slab, int part, int tap_index) {
    const auto tap = Tap<Config>::at(tap_index);
    const int shift = tap.r * Config::DILATION_H * PITCH + tap.s * Config::DILATION_W * Config::ROW_BYTES;
    return matrix_descriptor<Config>(slab + part * 8 * Config::ROW_BYTES, PITCH) + (shift >> 4);
  }

  DEVICE bool holds(const Params& params, int row) const {
    const auto at = pixel(params, row);
    return at.p < int(params.p.value) && at.q < int(params.q.value);
  }
  DEVICE Pixel<Config> pixel(const Params&, u32 row) const {
    return {corner.n, corner.p + int(row / 8 % HEIGHT), corner.q + int(row / Config::WARPGROUP_M * 8 + row % 8)};
  }
  DEVICE Box box(const Params& params, int filter, int row) const {
    const auto at = pixel(params, row);
    return {filter, at.q, at.p, at.n};
  }
};

// A turned slab: each warpgroup's part of the tile is some boxes.
template <class Config>
struct TurnedSlab {
  static constexpr int SIDE = Config::TILE_K, BOX_BYTES = SIDE * Config::ROW_BYTES;
  static constexpr int PARTS = Config::TILE_M / Config::WARPGROUP_M, BOXES = ceil_div(Config::WARPGROUP_M, SIDE);
  static constexpr int SLAB_STEPS = 1, SLAB_BYTES = PARTS * BOXES * BOX_BYTES;
  static constexpr bool TURNED = true;

  // Calls `load(address, first row)` for each box.
  template <class LoadBox>
  static DEVICE void each_box(u32 slab, LoadBox load) {
#pragma unroll
    for (int box = 0; box < PARTS * BOXES; ++box) {
      load(slab + box * BOX_BYTES, box / BOXES * Config::WARPGROUP_M + box % BOXES * SIDE);
    }
  }

  static DEVICE u64 descriptor(u32 slab, int part, int) {
    return matrix_descriptor<Config>(slab + part * BOXES * BOX_BYTES, 8 * Config::ROW_BYTES, BOX_BYTES);
  }
};

// Consecutive pixels of one image whose channels are planes, for a 1x1 filter.
template <class Config>
struct PlaneRun : TurnedSlab<Config> {
  using Params = typename Config::Params;
  Pixel<Config> corner;  // its q counts through the whole plane

  static DEVICE PlaneRun at(const Params& params, const Phase<Config>&, int index) {
    const int across = params.patches_across.split(index);
    return {{}, {index, 0, across * Config::TILE_M}};
  }

  DEVICE void load(const Params& params, u32 slab, u32 barrier, int group, Step<Config> step) const {
    this->each_box(slab, [&](u32 box, int row) {
      ptx::tma_load(box, params.x_map, barrier, corner.q + row, group * Config::C + step.channel, corner.n, 0);
    });
  }

  DEVICE bool holds(const Params& params, int row) const { return corner.q + row < params.h * params.w; }
  DEVICE Pixel<Config> pixel(const Params& params, int row) const {
    int p = corner.q + row;
    const int q = params.q.split(p);
    return {corner.n, p, q};
  }
};

// The slabs that one block multiplies, of a tile's whole sum. From `overlapping` on, they skip SKIPPED slices.
struct Slabs {
  int begin, overlapping, end;
};

// The tile scheduler's unit of work. Filters vary fastest, so blocks that run together read the same pixels.
template <class Config>
struct ImageTile {
  using Params = typename Config::Params;
  using Pixels = Choose<Config::LOAD == Load::patch, PixelPatch<Config>,
                        Choose<Config::LOAD == Load::planar, PlaneRun<Config>, PixelRun<Config>>>;
  static constexpr u32 TILES_N = ceil_div(Config::K, Config::TILE_N), CHUNKS = ceil_div(Config::C, Config::TILE_K);
  static constexpr int SLICES = ceil_div(lesser(Config::C, Config::TILE_K), Step<Config>::SLICE);
  static constexpr int SKIPPED = Step<Config>::OVERLAP / Step<Config>::SLICE;
  Pixels pixels;
  Phase<Config> phase;
  int group, first_filter;

  // Phases differ in their work. They vary faster still, and turn by one in each round, so every block gets all in
  // turn.
  static DEVICE ImageTile at(const Params& params, u32 index) {
    index = in_order(params, index, params.tiles);
    Phase<Config> phase;
    if constexpr (Config::PHASED) {
      int round = index / phase.COUNT;
      params.round_tiles.split(round);
      phase = phase.at((index + round) % phase.COUNT);
      index /= phase.COUNT;
    }
    return {Pixels::at(params, phase, index / (TILES_N * Config::GROUPS)), phase, int(index / TILES_N % Config::GROUPS),
            int(index % TILES_N * Config::TILE_N)};
  }

  DEVICE void pin() {
    ptx::pin_register(pixels.corner.n);
    ptx::pin_register(pixels.corner.p);
    ptx::pin_register(pixels.corner.q);
  }

  DEVICE Slabs slabs(const Params&) const {
    const u32 each = phase.taps() / Pixels::SLAB_STEPS, all = CHUNKS * each,
              rank = Config::SPLIT_K > 1 ? blockIdx.y : 0;
    return {int(all * rank / Config::SPLIT_K), int(all - each), int(all * (rank + 1) / Config::SPLIT_K)};
  }

  DEVICE void load_pixels(const Params& params, u32 stage, u32 barrier, int slab) const {
    pixels.load(params, stage, barrier, group, Step<Config>::at(phase, slab * Pixels::SLAB_STEPS));
  }

  DEVICE void load_filters(const Params& params, u32 stage, u32 barrier, int index) const {
    const auto step = Step<Config>::at(phase, index);
    const auto tap = phase.weight(step.tap);
    const int channel = step.channel + (Config::GROUPS_ALONG_CHANNELS ? group * Config::C : 0);
    const int filter = first_filter + (Config::GROUPS_ALONG_CHANNELS ? 0 : group * Config::K);
    if constexpr (Config::FILTERS_TURNED) {
#pragma unroll
      for (int row = 0; row < Config::TILE_N; row += Config::TILE_K) {
        ptx::tma_load(stage + row * Config::ROW_BYTES, params.f_map, barrier, filter + row, tap.s, tap.r, channel);
      }
    } else {
      ptx::tma_load(stage, params.f_map, barrier, channel, tap.s, tap.r, filter);
    }
  }
};
