// Padding that stands for pixels of the image. TMA pads with zeros only, so these write the pixels over its zeros.
#include "gemm/sm90/mainloop.cuh"

// Each pixel of a patch's border is a copy of one that the same patch holds; the host has checked this. So the consumer
// copies within shared memory, while its previous k-tile is still on the tensor cores. Tiles in the interior skip all
// of it. The border along the depth needs no copy, as the load itself takes the right plane.
//
// It takes the place of a prologue in the mainloop.
template <class Config>
struct PatchBorder {
  using Patch = PixelsOf<Config>;
  using Chunk = Vec<u32, 4>;
  static constexpr u32 THREADS = ConsumerCoords<Config>::CONSUMER_THREADS, CHUNKS = Config::ROW_BYTES / sizeof(Chunk);
  static constexpr int COPIES = Config::PRECISION == Precision::tf32x3 ? 2 : 1;
  static constexpr bool GIVES_FRAGMENTS = false;
  const typename Config::Params& params;
  int top, left;

  template <class Tile>
  DEVICE void prepare(const Tile& tile, int) {
    top = tile.pixels.corner.p - params.pad_top;
    left = tile.pixels.corner.q - params.pad_left - Patch::LEAD;
  }

  DEVICE void apply(u32 stage, int consumer) const {
    if (top >= 0 && left >= 0 && top + Patch::ROWS <= params.h && left + Patch::COLUMNS <= params.w) return;
    char* const patch = ptx::shared_memory() + (stage - ptx::shared_address(ptx::shared_memory()));
#pragma unroll 1
    for (u32 pixel = threadIdx.x % THREADS; pixel < Patch::ROWS * Patch::COLUMNS; pixel += THREADS) {
      const int h = fold_coordinate<Config::PADDING>(top + int(pixel / Patch::COLUMNS), params.h);
      const int w = fold_coordinate<Config::PADDING>(left + int(pixel % Patch::COLUMNS), params.w);
      // Where a tile overhangs the result, its patch goes on beyond the padding. No stored output reads those pixels.
      if (!within(h, params.h) || !within(w, params.w)) continue;
      if (!within(h - top, Patch::ROWS) || !within(w - left, Patch::COLUMNS)) continue;
      const u32 source = (h - top) * Patch::COLUMNS + (w - left);
      if (source != pixel) copy_pixel(patch, source, pixel);
    }
    ptx::fence_async_proxy();
    ptx::barrier_sync(PROLOGUE_BARRIER + consumer, THREADS);
  }

 private:
  static DEVICE u32 swizzled(u32 pixel, u32 chunk) { return swizzled_chunk<Config::ROW_BYTES>(pixel, chunk); }

  static DEVICE void copy_pixel(char* patch, u32 from, u32 to) {
#pragma unroll 1
    for (u32 i = 0; i < COPIES * CHUNKS; i += 2) {
      char* const copy = patch + i / CHUNKS * Config::PIXEL_STAGE_BYTES;
      const u32 chunk = i % CHUNKS;
      const Chunk even = Chunk::load(copy + swizzled(from, chunk)), odd = Chunk::load(copy + swizzled(from, chunk + 1));
      even.store(copy + swizzled(to, chunk));
      odd.store(copy + swizzled(to, chunk + 1));
    }
  }
};

// An im2col load holds one tap of each window, so its border must come from global memory. A thread takes every 64th
// row of the stage, and copies those that lie in the padding.
template <class Config, class Tile>
struct WindowBorder : NoTransform<Config> {
  using Element = typename Config::Element;
  using Offset = typename Config::Offset;
  static constexpr int WARPS = 2, THREADS = 32 * WARPS, ROWS = ceil_div(Tile::WINDOW_ROWS, THREADS);
  static constexpr int VECTOR = 16 / sizeof(Element), CHUNKS = Config::ROW_BYTES / 16;
  static constexpr bool READS_GLOBAL_MEMORY = true;
  const Element* sources[ROWS];  // null for a row that stays as it is
  int channels[ROWS];

  DEVICE void prepare(const Tile& tile, int k_tile) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const auto held = tile.window_row(this->params, k_tile, row(i));
      sources[i] = Tile::WINDOW_ROWS % THREADS == 0 || row(i) < Tile::WINDOW_ROWS ? source_of(held) : nullptr;
      channels[i] = held.channel;
    }
  }

  DEVICE void apply(char* stage) const {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (!sources[i]) continue;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const bool exists = Config::C % Config::TILE_K == 0 || channels[i] + chunk * VECTOR < Config::C;
        const u32 destination = ptx::shared_address(stage) + swizzled_chunk<Config::ROW_BYTES>(row(i), chunk);
        if (exists) ptx::cp_async<16>(destination, sources[i] + chunk * VECTOR, true);
      }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

 private:
  static DEVICE u32 row(int i) { return i * THREADS + threadIdx.x % THREADS; }

  DEVICE const Element* source_of(const WindowRow<Config>& held) const {
    const auto& params = this->params;
    const auto corner = BoxCoord<Config>::of_window(params, held.group * Config::C + held.channel, held.output);
    const int h = corner.h + held.tap.r * Config::DILATION_H, w = corner.w + held.tap.s * Config::DILATION_W;
    const int d = corner.d + held.tap.t * Config::DILATION_D;
    const bool inside = within(h, params.h) && within(w, params.w) && within(d, input_planes<Config>(params));
    if (inside || corner.n >= params.n) return nullptr;
    const Pixel<Config> pixel{corner.n, fold_coordinate<Config::PADDING>(h, params.h),
                              fold_coordinate<Config::PADDING>(w, params.w),
                              plane_at<Config>(params, held.output, held.tap)};
    return static_cast<const Element*>(params.x.data) + (pixel.offset_in(params.x) + Offset(corner.c));
  }
};

template <class Config>
constexpr bool FOLDS_BORDER = Config::PADDED && Config::PADDING != Padding::zeros;

template <class Config>
using PatchBorderOf =
    conditional_t<FOLDS_BORDER<Config> && Config::LOAD != Load::im2col, PatchBorder<Config>, NoPrologue<Config>>;

template <class Config, class Tile, bool IM2COL = true>
using WindowBorderOf = conditional_t<FOLDS_BORDER<Config> && IM2COL, WindowBorder<Config, Tile>, NoTransform<Config>>;
