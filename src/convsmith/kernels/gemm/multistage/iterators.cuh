// The operands of the implicit GEMM in each direction. No operand exists as a matrix; an iterator computes addresses.
//
// An iterator splits each address into a part that depends on the operand's row, which is computed once for a tile, and
// a part that depends on the position in the reduction, which is computed once for each k-tile. Rows past the end of
// the operand repeat valid rows, and their accumulators are never stored.
//     using Element, Row;
//     static constexpr int VECTOR;          the elements that one aligned load takes
//     static constexpr Axis CONTIGUOUS;
//     static constexpr bool HAS_FILL;       whether masked elements are `params.fill`, and not zero
//     Row row(int index_in_tile) const;
//     K k(int k_tile, int index_in_k_tile) const;
//     Location<Element> locate(Row, K) const;
//
// Config:
//   A_TRANSPOSED, B_TRANSPOSED: whether each operand's vectors run along its rows, and not along the reduction. That
//     is always so in wgrad. Elsewhere it serves a planar input under a 1x1 filter, and contiguous filters.
//   A_VECTOR, B_VECTOR: the VECTOR of each operand.
//   A_BY_PIXEL, B_BY_PIXEL: whether each operand is contiguous along its pixels, and not along its channels.
#include "core/conv_coords.cuh"

// The GEMM axis along which an operand is contiguous in memory. Consecutive threads follow it.
enum class Axis { rows, reduction };

// A position in the reduction of fprop or dgrad.
template <class Config>
struct WindowK {
  Tap<Config> tap;
  int channel;
  bool valid;

  static DEVICE WindowK at(const Phase<Config>& phase, u32 k_tile, u32 index) {
    constexpr u32 C = Config::C, TILE_K = Config::TILE_K;
    if constexpr (C % TILE_K == 0) {  // a k-tile lies within one tap, which is then the same for all threads
      return {phase.tap(k_tile / (C / TILE_K)), int(k_tile % (C / TILE_K) * TILE_K + index), true};
    } else {
      const u32 k = k_tile * TILE_K + index;
      const bool valid = (!Config::PHASED && Tap<Config>::COUNT * C % TILE_K == 0) || k < phase.taps() * C;
      return {phase.tap(valid ? k / C : 0), int(k % C), valid};
    }
  }
};

// A position in the reduction of wgrad, which runs over the output pixels.
template <class Config>
struct PixelK {
  typename Config::Count m;
  bool valid;

  static DEVICE PixelK at(const typename Config::Params& params, typename Config::Count k_tile, int index) {
    const auto m = k_tile * Config::TILE_K + index;
    return {m < params.pixels ? m : 0, m < params.pixels};
  }
};

template <class Element>
struct Location {
  const Element* address;
  bool inside;  // if not, the value is zero or the fill, and the address must not be read
};

// Operand A of fprop and dgrad: the im2col matrix of the input, with one output pixel in each row.
template <class Config, int VECTOR_ = Config::A_VECTOR>
struct Im2colIterator {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  static constexpr int VECTOR = VECTOR_;
  static constexpr Axis CONTIGUOUS = Config::A_BY_PIXEL ? Axis::rows : Axis::reduction;
  static constexpr int PIXEL_VECTOR = Config::A_TRANSPOSED && !Config::WGRAD ? VECTOR : 1;
  static constexpr bool ZERO_BORDER = Config::PADDED && Config::PADDING == Padding::zeros;
  static constexpr bool HAS_FILL = Config::HAS_FILL;
  static constexpr bool FOLDED_BORDER = Config::PADDED && !ZERO_BORDER;
  // If one word can mark the rows, columns and planes of a window that are outside the image, a bounds check takes two
  // instructions.
  static constexpr int PLANE_BITS = Config::RANK == 3 ? Config::T : 0, FIRST_PLANE_BIT = Config::R + Config::S;
  static constexpr bool MASKED = ZERO_BORDER && FIRST_PLANE_BIT + PLANE_BITS <= 32 && !Config::WGRAD;

  struct ImageRow {
    Offset origin;
    Count h, w;
    u32 outside;
    static constexpr Count d = 0;
  };
  struct VolumeRow : ImageRow {
    Count d;
  };
  using Row = conditional_t<Config::RANK == 3, VolumeRow, ImageRow>;

  const typename Config::Params& params;
  int group;
  Count first;
  Phase<Config> phase;

  DEVICE Row row(int index) const { return window(math::min<Count>(first + index, params.pixels - PIXEL_VECTOR)); }
  DEVICE WindowK<Config> k(int k_tile, int index) const { return WindowK<Config>::at(phase, k_tile, index); }

  DEVICE Row window(Count m) const {
    const auto pixel = Pixel<Config>::at(params, m);
    const Count d = first_plane<Config>(params, pixel.z) + phase.d.shift;
    const Count h = pixel.p * Config::STRIDE_H - params.pad_top + phase.h.shift;
    const Count w = pixel.q * Config::STRIDE_W - params.pad_left + phase.w.shift;
    Row row{ImageRow{Offset(pixel.n) * Offset(params.x.n) + Offset(group * Config::C) * channel_stride(), h, w, 0}};
    if constexpr (Config::RANK == 3) row.d = d;
    if constexpr (!FOLDED_BORDER) row.origin += offset(d, h, w);
    if constexpr (MASKED) {
#pragma unroll
      for (int r = 0; r < Config::R; ++r) row.outside |= u32(!within(h + r * Config::DILATION_H, params.h)) << r;
#pragma unroll
      for (int s = 0; s < Config::S; ++s) {
        row.outside |= u32(!within(w + s * Config::DILATION_W, params.w)) << (Config::R + s);
      }
#pragma unroll
      for (int t = 0; t < PLANE_BITS; ++t) {
        row.outside |= u32(!within(d + t * Config::DILATION_D, planes())) << (FIRST_PLANE_BIT + t);
      }
    }
    return row;
  }

  DEVICE Location<Element> locate(const Row& row, const WindowK<Config>& k) const {
    const Count dd = k.tap.t * Config::DILATION_D, dh = k.tap.r * Config::DILATION_H, dw = k.tap.s * Config::DILATION_W;
    Offset shift = Offset(k.channel) * channel_stride();
    bool inside = k.valid;
    if constexpr (FOLDED_BORDER) {
      shift += offset(fold_coordinate<Config::PADDING>(row.d + dd, planes()),
                      fold_coordinate<Config::PADDING>(row.h + dh, params.h),
                      fold_coordinate<Config::PADDING>(row.w + dw, params.w));
    } else {
      shift += offset(dd, dh, dw);
    }
    if constexpr (MASKED) {
      const u32 plane_bit = PLANE_BITS ? 1u << (FIRST_PLANE_BIT + k.tap.t) : 0;
      inside &= !(row.outside & (1u << k.tap.r | 1u << (Config::R + k.tap.s) | plane_bit));
    } else if constexpr (ZERO_BORDER) {
      inside &= within(row.h + dh, params.h) && within(row.w + dw, params.w) && within(row.d + dd, planes());
    }
    return {static_cast<const Element*>(params.x.data) + (row.origin + shift), inside};
  }

 private:
  DEVICE Offset channel_stride() const { return VECTOR > PIXEL_VECTOR ? 1 : Offset(params.x.c); }
  DEVICE Count planes() const { return input_planes<Config>(params); }
  DEVICE Offset offset(Count d, Count h, Count w) const {
    return Offset(h) * Offset(params.x.h) + Offset(w) * Offset(params.x.w) + Offset(d) * Offset(depth_stride(params.x));
  }
};

// Operand B of fprop and dgrad: the weight, with one filter in each row.
template <class Config>
struct FilterIterator {
  using Element = typename Config::Weight;
  using Offset = typename Config::Offset;
  // For a row past the last filter, a plain load reads that filter again from L1, which is cheaper than a predicate.
  // cp.async skips the row: it may bypass L1, and all the blocks would queue up for the same lines of L2.
  struct Row {
    Offset offset;
    bool valid;
  };
  static constexpr int VECTOR = Config::B_VECTOR, FILTER_VECTOR = Config::B_TRANSPOSED ? VECTOR : 1;
  static constexpr Axis CONTIGUOUS = Config::B_TRANSPOSED ? Axis::rows : Axis::reduction;
  static constexpr bool HAS_FILL = false;

  const typename Config::Params& params;
  int group, first;
  Phase<Config> phase;

  DEVICE Row row(int index) const {
    const int filter = Config::K % Config::TILE_N ? math::min(first + index, Config::K - FILTER_VECTOR) : first + index;
    return {filter_offset<Config>(params.f, group, filter), !Config::B_ASYNC || filter == first + index};
  }
  DEVICE WindowK<Config> k(int k_tile, int index) const { return WindowK<Config>::at(phase, k_tile, index); }

  DEVICE Location<Element> locate(const Row& row, const WindowK<Config>& k) const {
    const Tap<Config> tap = phase.weight(k.tap);
    const Offset channel_stride = VECTOR > FILTER_VECTOR ? 1 : Offset(params.f.c);
    const Offset shift = tap.r * Offset(params.f.h) + tap.s * Offset(params.f.w) + k.channel * channel_stride +
                         tap.t * Offset(depth_stride(params.f));
    return {static_cast<const Element*>(params.f.data) + (row.offset + shift), row.valid && k.valid};
  }
};

// Operand A of wgrad: the gradient of the output, with one of its channels in each row.
template <class Config>
struct GradientIterator {
  using Element = typename Config::Element;
  using Offset = typename Config::Offset;
  using Row = Offset;
  static constexpr int VECTOR = Config::A_VECTOR;
  static constexpr Axis CONTIGUOUS = Config::A_BY_PIXEL ? Axis::reduction : Axis::rows;
  static constexpr bool HAS_FILL = false;

  const typename Config::Params& params;
  int group, first;

  DEVICE Row row(int index) const {
    const int filter = first + index < Config::GROUP_K ? first + index : 0;
    return Offset(group * Config::GROUP_K + filter) * (VECTOR > 1 ? 1 : Offset(params.f.c));
  }
  DEVICE PixelK<Config> k(int k_tile, int index) const { return PixelK<Config>::at(params, k_tile, index); }

  DEVICE Location<Element> locate(Row row, const PixelK<Config>& k) const {
    const Offset shift = Pixel<Config>::at(params, k.m).offset_in(params.f);
    return {static_cast<const Element*>(params.f.data) + (row + shift), k.valid};
  }
};

// Operand B of wgrad: the transposed im2col matrix, with one tap and channel in each row.
template <class Config>
struct TransposedIm2colIterator {
  using Element = typename Config::Element;
  using Row = WindowK<Config>;
  static constexpr int VECTOR = Config::B_VECTOR;
  static constexpr Axis CONTIGUOUS = Config::B_BY_PIXEL ? Axis::reduction : Axis::rows;
  static constexpr bool HAS_FILL = false;

  Im2colIterator<Config, VECTOR> im2col;
  int first;

  DEVICE Row row(int index) const {
    const u32 weight = first + index < Config::K ? first + index : 0;
    return {Tap<Config>::at(weight / Config::C).weight(), int(weight % Config::C)};
  }
  DEVICE PixelK<Config> k(int k_tile, int index) const { return PixelK<Config>::at(im2col.params, k_tile, index); }

  DEVICE auto locate(const Row& row, const PixelK<Config>& k) const {
    return im2col.locate(im2col.window(k.m), {row.tap, row.channel, k.valid});
  }
};
