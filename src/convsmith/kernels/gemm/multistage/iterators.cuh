// The operands of the GEMM in each direction, as matrices that exist only as addresses.
//
// A source splits an address into what depends on its `row`, worked out once per tile, and what depends on the `term`
// of the reduction, worked out once per step. Rows past the end repeat earlier ones: their sums are never stored.
#include "core/conv_coords.cuh"

// The GEMM axis along which a source is contiguous in memory; neighbouring threads follow it.
enum class Axis { rows, reduction };

// One position in a window.
template <class Config>
struct Term {
  Tap<Config> tap;
  int channel;
  bool exists;

  static DEVICE Term at(const Phase<Config>& phase, u32 step, u32 within_step) {
    constexpr u32 C = Config::C, TILE_K = Config::TILE_K;
    if constexpr (C % TILE_K == 0) {  // a step stays within one tap, which is then the same for all threads
      return {phase.tap(step / (C / TILE_K)), int(step % (C / TILE_K) * TILE_K + within_step), true};
    } else {
      const u32 k = step * TILE_K + within_step;
      const bool exists = (!Config::PHASED && Config::R * Config::S * C % TILE_K == 0) || k < phase.taps() * C;
      return {phase.tap(exists ? k / C : 0), int(k % C), exists};
    }
  }
};

template <class Element>
struct Location {
  const Element* address;
  bool inside;  // if not, the value is zero or the fill, and the address must not be read
};

// The im2col matrix of the input, a pixel to a row.
template <class Config, int VECTOR_ = Config::A_VECTOR>
struct WindowSource {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  static constexpr int VECTOR = VECTOR_;
  static constexpr Axis CONTIGUOUS = Config::A_BY_PIXEL ? Axis::rows : Axis::reduction;
  static constexpr bool ZERO_BORDER = Config::PADDED && Config::PADDING == Padding::zeros;
  static constexpr bool HAS_FILL = Config::HAS_FILL;
  static constexpr bool FOLDED_BORDER = Config::PADDED && !ZERO_BORDER;
  // One word can say which of a window's rows and columns lie in the image; the border test is then two instructions.
  static constexpr bool MASKED = ZERO_BORDER && Config::R + Config::S <= 32 && !Config::WGRAD;

  struct Row {
    Offset origin;
    Count h, w;
    u32 outside;
  };

  const typename Config::Params& params;
  int group;
  Count first;
  Phase<Config> phase;

  DEVICE Row row(int index) const { return window(lesser<Count>(first + index, params.pixels - 1)); }
  DEVICE Term<Config> term(int step, int within_step) const { return Term<Config>::at(phase, step, within_step); }

  DEVICE Row window(Count m) const {
    const auto pixel = Pixel<Config>::at(params, m);
    const Count h = pixel.p * Config::STRIDE_H - params.pad_top + phase.down.shift;
    const Count w = pixel.q * Config::STRIDE_W - params.pad_left + phase.across.shift;
    Row row{Offset(pixel.n) * Offset(params.x.n) + Offset(group * Config::C) * channel_stride(), h, w, 0};
    if constexpr (!FOLDED_BORDER) row.origin += offset(h, w);
    if constexpr (MASKED) {
#pragma unroll
      for (int r = 0; r < Config::R; ++r) row.outside |= u32(!within(h + r * Config::DILATION_H, params.h)) << r;
#pragma unroll
      for (int s = 0; s < Config::S; ++s) {
        row.outside |= u32(!within(w + s * Config::DILATION_W, params.w)) << (Config::R + s);
      }
    }
    return row;
  }

  DEVICE Location<Element> locate(const Row& row, const Term<Config>& term) const {
    const Count dh = term.tap.r * Config::DILATION_H, dw = term.tap.s * Config::DILATION_W;
    Offset shift = Offset(term.channel) * channel_stride();
    bool inside = term.exists;
    if constexpr (FOLDED_BORDER) {
      shift += offset(fold_coordinate<Config::PADDING>(row.h + dh, params.h),
                      fold_coordinate<Config::PADDING>(row.w + dw, params.w));
    } else {
      shift += offset(dh, dw);
    }
    if constexpr (MASKED) inside &= !(row.outside & (1u << term.tap.r | 1u << (Config::R + term.tap.s)));
    else if constexpr (ZERO_BORDER) inside &= within(row.h + dh, params.h) && within(row.w + dw, params.w);
    return {static_cast<const Element*>(params.x.data) + (row.origin + shift), inside};
  }

 private:
  DEVICE Offset channel_stride() const { return VECTOR > 1 ? 1 : Offset(params.x.c); }
  DEVICE Offset offset(Count h, Count w) const {
    return Offset(h) * Offset(params.x.h) + Offset(w) * Offset(params.x.w);
  }
};

// The weights, a filter to a row.
template <class Config>
struct FilterSource {
  using Element = typename Config::Weight;
  static constexpr bool HAS_FILL = false;
  using Offset = typename Config::Offset;
  using Row = Offset;
  static constexpr int VECTOR = Config::B_VECTOR;
  static constexpr Axis CONTIGUOUS = Axis::reduction;

  const typename Config::Params& params;
  int group, first;
  Phase<Config> phase;

  DEVICE Row row(int index) const {
    const int filter = Config::K % Config::TILE_N ? lesser(first + index, Config::K - 1) : first + index;
    return filter_offset<Config>(params.f, group, filter);
  }
  DEVICE Term<Config> term(int step, int within_step) const { return Term<Config>::at(phase, step, within_step); }

  DEVICE Location<Element> locate(Row row, const Term<Config>& term) const {
    const Tap<Config> tap = phase.weight(term.tap);
    const Offset shift =
        tap.r * Offset(params.f.h) + tap.s * Offset(params.f.w) + term.channel * (VECTOR > 1 ? 1 : Offset(params.f.c));
    return {static_cast<const Element*>(params.f.data) + (row + shift), term.exists};
  }
};

// wgrad sums over the pixels.
template <class Config>
struct PixelTerm {
  typename Config::Count m;
  bool exists;

  static DEVICE PixelTerm at(const typename Config::Params& params, typename Config::Count step, int within_step) {
    const auto m = step * Config::TILE_K + within_step;
    return {m < params.pixels ? m : 0, m < params.pixels};
  }
};

// For wgrad: the result's gradient, a filter to a row. A group's begin GROUP_K channels after the last's.
template <class Config>
struct GradientSource {
  using Element = typename Config::Element;
  static constexpr bool HAS_FILL = false;
  using Offset = typename Config::Offset;
  using Row = Offset;
  static constexpr int VECTOR = Config::A_VECTOR;
  static constexpr Axis CONTIGUOUS = Config::A_BY_PIXEL ? Axis::reduction : Axis::rows;

  const typename Config::Params& params;
  int group, first;

  DEVICE Row row(int index) const {
    const int filter = first + index < Config::GROUP_K ? first + index : 0;
    return Offset(group * Config::GROUP_K + filter) * (VECTOR > 1 ? 1 : Offset(params.f.c));
  }
  DEVICE PixelTerm<Config> term(int step, int within) const { return PixelTerm<Config>::at(params, step, within); }

  DEVICE Location<Element> locate(Row row, const PixelTerm<Config>& term) const {
    const Offset shift = Pixel<Config>::at(params, term.m).offset_in(params.f);
    return {static_cast<const Element*>(params.f.data) + (row + shift), term.exists};
  }
};

// For wgrad: the im2col matrix transposed, a weight of the filter to a row.
template <class Config>
struct TapSource {
  using Element = typename Config::Element;
  static constexpr bool HAS_FILL = false;
  using Row = Term<Config>;
  static constexpr int VECTOR = Config::B_VECTOR;
  static constexpr Axis CONTIGUOUS = Config::B_BY_PIXEL ? Axis::reduction : Axis::rows;

  WindowSource<Config, VECTOR> windows;
  int first;

  DEVICE Row row(int index) const {
    const u32 weight = first + index < Config::K ? first + index : 0;
    return {Tap<Config>::at(weight / Config::C).weight(), int(weight % Config::C)};
  }
  DEVICE PixelTerm<Config> term(int step, int within) const {
    return PixelTerm<Config>::at(windows.params, step, within);
  }

  DEVICE auto locate(const Row& row, const PixelTerm<Config>& term) const {
    return windows.locate(windows.window(term.m), {row.tap, row.channel, term.exists});
  }
};
