// The weights of the filter family, which come either as an array or as scalars in the kernel's parameters.
//
// Config:
//   CHUNK_H, CHUNK_W: the taps that one patch serves. A larger filter is applied one chunk after another.
#include "direct/copy.cuh"

// One plane of ROWS x COLUMNS weights. All the planes are the scalars from FIRST_SCALAR on; or, if that is negative,
// an array of Element. Unrolled code takes scalars as constant operands. Otherwise the current chunk is in shared
// memory, at SMEM_OFFSET.
template <class Config, class Element, int FIRST_SCALAR, int ROWS, int COLUMNS, int SMEM_OFFSET>
struct Weights {
  using Accumulator = typename Config::Accumulator;
  static constexpr int CHUNK_H = math::min(ROWS, Config::CHUNK_H), CHUNK_W = math::min(COLUMNS, Config::CHUNK_W);
  static constexpr int PITCH = COLUMNS > 1 ? round_up(CHUNK_W, 4) : 1, PLANE = round_up(CHUNK_H * PITCH, 4);
  static constexpr bool IS_ARRAY = FIRST_SCALAR < 0, AS_OPERANDS = !IS_ARRAY && Config::UNROLLED;
  const typename Config::Params& params;
  const View& view;
  int t = 0;  // which plane this is
  i64 plane_stride = 0;

  // Starts the copy of the chunk that begins at tap (r0, s0).
  template <class ChannelOf>
  DEVICE void load(int r0, int s0, ChannelOf channel_of) const {
    if constexpr (IS_ARRAY) {
      copy_to_smem<Config, Config::PLANES, PLANE * sizeof(Accumulator), PLANE>(
          ptx::shared_memory() + SMEM_OFFSET, static_cast<const Element*>(view.data), Vec<Accumulator, 1>{},
          [&](int plane) { return PartialOffset<Config>::at(channel_of(plane), view.n); },
          [&](u32 j) {
            const int r = r0 + j / PITCH, s = s0 + j % PITCH;
            return CopyColumn<Config>{tap(r, s), u32(j * sizeof(Accumulator))};
          });
    } else if constexpr (!AS_OPERANDS) {
      // Read as ordinary memory, they all arrive together. The constant cache would miss on one line after another.
      const Accumulator* const scalars = ptx::pinned(params.scalars + first_scalar());
      Accumulator held[ceil_div(PLANE, Config::THREADS)];
#pragma unroll
      for (int i = 0; i * Config::THREADS < PLANE; ++i) {
        const u32 j = i * Config::THREADS + threadIdx.x;
        held[i] =
            scalars[math::min<int>(r0 + j / PITCH, ROWS - 1) * COLUMNS + math::min<int>(s0 + j % PITCH, COLUMNS - 1)];
      }
#pragma unroll
      for (int i = 0; i * Config::THREADS < PLANE; ++i) {
        const u32 j = i * Config::THREADS + threadIdx.x;
        if (j < PLANE) reinterpret_cast<Accumulator*>(ptx::shared_memory() + SMEM_OFFSET)[j] = held[i];
      }
    }
  }

  // Returns a function from a tap of the current chunk to its weight.
  DEVICE auto of(int plane, int r0, int s0) const {
    return [=, scalars = params.scalars, first = first_scalar()](int r, int s) {
      if constexpr (AS_OPERANDS) {
        return scalars[first + (r0 + r) * COLUMNS + s0 + s];
      } else {
        constexpr int WIDTH = 16 / sizeof(Accumulator);
        const int at = COLUMNS > 1 ? s : r;  // a constant, so that adjacent weights come from one load
        const Accumulator* const chunk =
            reinterpret_cast<const Accumulator*>(ptx::shared_memory() + SMEM_OFFSET) + (IS_ARRAY ? plane * PLANE : 0);
        const Accumulator* const row = chunk + (COLUMNS > 1 ? r * PITCH : 0);
        return Vec<Accumulator, WIDTH>::load(row + at / WIDTH * WIDTH).words[at % WIDTH];
      }
    };
  }

  // Any weight of an image filter, whichever chunk is current.
  DEVICE Accumulator fetch(int r, int s) const {
    if constexpr (IS_ARRAY) {
      return Vec<Element, 1>::load(tap(r, s).from(static_cast<const Element*>(view.data))).template get<Accumulator>(0);
    } else {
      return params.scalars[first_scalar() + r * COLUMNS + s];
    }
  }

 private:
  DEVICE int first_scalar() const { return Config::T == 1 ? FIRST_SCALAR : FIRST_SCALAR + t * ROWS * COLUMNS; }
  DEVICE PartialOffset<Config> tap(int r, int s) const {
    return PartialOffset<Config>::at(Config::FLIP ? ROWS - 1 - r : r, view.h, r < ROWS) +
           PartialOffset<Config>::at(Config::FLIP ? COLUMNS - 1 - s : s, view.w, s < COLUMNS) +
           PartialOffset<Config>::at(Config::T == 1 ? 0
                                     : Config::FLIP ? Config::T - 1 - t
                                                    : t,
                                     plane_stride);
  }
};
