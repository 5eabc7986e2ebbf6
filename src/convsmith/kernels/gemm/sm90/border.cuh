// Gives a patch a border that replicates or reflects the image, in place of the zeros that TMA has put there.
//
// Each pixel of that border is a copy of one that the same patch holds; the host has checked this. So the consumer
// copies within shared memory, while its previous k-tile is still on the tensor cores. Tiles in the interior skip all
// of it. The border along the depth needs no copy, as the load itself takes the right plane.
#include "gemm/sm90/mainloop.cuh"

// It takes the place of a prologue in the mainloop.
template <class Config>
struct PatchBorder {
  using Patch = PixelsOf<Config>;
  using Chunk = Vec<u32, 4>;
  static constexpr u32 THREADS = ConsumerCoords<Config>::CONSUMER_THREADS, CHUNKS = Config::ROW_BYTES / sizeof(Chunk);
  static constexpr int COPIES = Config::PRECISION == Precision::tf32x3 ? 2 : 1;
  const typename Config::Params& params;
  int top, left;

  template <class Tile>
  DEVICE void prepare(const Tile& tile, int) {
    top = tile.pixels.corner.p - params.pad_top;
    left = tile.pixels.corner.q - params.pad_left;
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
  static DEVICE u32 swizzled(u32 pixel, u32 chunk) {
    return pixel * Config::ROW_BYTES + (chunk ^ pixel / (8 / CHUNKS) % CHUNKS) * sizeof(Chunk);
  }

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

template <class Config>
using BorderOf =
    conditional_t<Config::PADDED && Config::PADDING != Padding::zeros, PatchBorder<Config>, NoPrologue<Config>>;
