// Where a convolution's pixels and taps lie. As a GEMM, its rows (m) are the output pixels N x P x Q, its columns (n)
// one group's K filters, and its reduction (k) runs over the taps R x S and, fastest, one group's C channels.

// Left of "a b c" come: zeros, or a filter's fill value; "c b"; "a a"; "b c"; "b a".
enum class Padding { zeros, reflect, replicate, circular, symmetric };

// An output pixel.
template <class Config>
struct Pixel {
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  Count n, p, q;

  static DEVICE Pixel at(const typename Config::Params& params, Count m) {
    const Count q = params.q.split(m), p = params.p.split(m);
    return {m, p, q};
  }
  // Good for addressing the result and the epilogue's operands. If those are evenly spaced, it takes no division.
  static DEVICE Pixel of_result(const typename Config::Params& params, Count m) {
    return Config::EVEN_RESULT ? Pixel{0, 0, m} : at(params, m);
  }
  DEVICE Offset offset_in(const View& view) const {
    return Offset(n) * Offset(view.n) + Offset(p) * Offset(view.h) + Offset(q) * Offset(view.w);
  }
};

// A position in the filter window.
template <class Config>
struct Tap {
  int r, s;

  static DEVICE Tap at(u32 index) { return {int(index / Config::S), int(index % Config::S)}; }
  // The weight that multiplies the input at this tap.
  DEVICE Tap weight() const { return Config::FLIP ? Tap{Config::R - 1 - r, Config::S - 1 - s} : *this; }
};

// Where a filter begins in the weight. A group has K of them.
template <class Config, int K = Config::K>
DEVICE typename Config::Offset filter_offset(const View& weight, int group, int filter) {
  using Offset = typename Config::Offset;
  if constexpr (Config::GROUPS_ALONG_CHANNELS) {
    return Offset(filter) * Offset(weight.n) + Offset(group * Config::C) * Offset(weight.c);
  } else {
    return Offset(group * K + filter) * Offset(weight.n);
  }
}

// The coordinate inside [0, size) that stands in for `x`. The padding is at most one image wide.
template <Padding MODE, class Count>
DEVICE Count fold_coordinate(Count x, Count size) {
  if constexpr (MODE == Padding::reflect) return x < 0 ? -x : x < size ? x : 2 * (size - 1) - x;
  else if constexpr (MODE == Padding::replicate) return x < 0 ? 0 : x < size ? x : size - 1;
  else if constexpr (MODE == Padding::circular) return x < 0 ? x + size : x < size ? x : x - size;
  else if constexpr (MODE == Padding::symmetric) return x < 0 ? -1 - x : x < size ? x : 2 * size - 1 - x;
  else return x;
}

template <class Count>
DEVICE bool within(Count x, Count size) {
  using Unsigned = Choose<sizeof(Count) == 4, u32, u64>;
  return Unsigned(x) < Unsigned(size);
}

// The inputs of a transposed convolution lie SPREAD apart. Every SPREAD-th output, from `first_output`, meets them with
// the same few of the filter's TAPS, so those outputs are a plain convolution and no gap is ever multiplied. Config
// describes the longest such filter, and the earliest windows; this phase's lie `shift` inputs later.
// LEAD is the padding ahead, modulo SPREAD. INVERSE undoes a multiplication by the dilation, modulo STEP.
template <int SPREAD_, int DILATION, int TAPS, int LEAD, int INVERSE, int PHASES_>
struct AxisPhase {
  static constexpr int SPREAD = SPREAD_, PHASES = PHASES_;
  static constexpr u32 COMMON = common_divisor(SPREAD, DILATION), STEP = SPREAD / COMMON;
  int first_output = 0, first_tap = 0, taps = TAPS, shift = 0;

  static DEVICE AxisPhase at(int index) {
    if constexpr (SPREAD == 1) return {};
    const u32 distance = u32(LEAD - index + SPREAD) % SPREAD;
    const int first = Choose<(STEP < 1 << 16), u32, u64>(distance / COMMON) * INVERSE % STEP;
    if (distance % COMMON || first >= TAPS) return {index, 0, 0, 0};
    return {index, first, int((TAPS - first + STEP - 1) / STEP), int((u32(first) * DILATION + index - LEAD) / SPREAD)};
  }
  // Leaves the quotient by `taps` in `index`, and returns the remainder. A phase with any has MOST or one fewer.
  DEVICE int split(u32& index) const {
    constexpr u32 MOST = ceil_div(TAPS, STEP), FEWER = greater(MOST - 1, 1u);
    const u32 dividend = index;
    index = SPREAD > 1 && taps < MOST ? index / FEWER : index / MOST;
    return dividend - index * (SPREAD > 1 ? taps : TAPS);
  }
  template <bool FLIP>
  DEVICE int weight(int tap) const {
    const int whole = first_tap + tap * STEP;
    return FLIP ? TAPS - 1 - whole : whole;
  }
};

// If nothing is spread there is one phase, and all of this folds to constants.
template <class Config>
struct Phase {
  using Params = typename Config::Params;
  using Down = typename Config::Down;
  using Across = typename Config::Across;
  static constexpr u32 COUNT = Down::PHASES * Across::PHASES;
  Down down;
  Across across;

  static DEVICE Phase at(u32 index) { return {Down::at(index / Across::PHASES), Across::at(index % Across::PHASES)}; }

  // Few phases are unrolled, so that each one's taps are constants.
  template <class Visit>
  static DEVICE void each(Visit visit) {
#pragma unroll(COUNT <= 4 ? COUNT : 1)
    for (u32 index = 0; index < COUNT; ++index) visit(at(index), index);
  }

  DEVICE bool has(Tap<Config> tap) const { return !Config::PHASED || (tap.r < down.taps && tap.s < across.taps); }
  DEVICE u32 taps() const { return Config::PHASED ? down.taps * across.taps : Config::R * Config::S; }
  DEVICE Tap<Config> tap(u32 index) const {
    const int s = across.split(index);
    return {int(index), s};
  }
  DEVICE Tap<Config> weight(Tap<Config> tap) const {
    return {down.template weight<Config::FLIP>(tap.r), across.template weight<Config::FLIP>(tap.s)};
  }

  // From the phase's own count of pixels to the result's.
  DEVICE Pixel<Config> placed(const Pixel<Config>& pixel) const {
    return {pixel.n, pixel.p * Down::SPREAD + down.first_output, pixel.q * Across::SPREAD + across.first_output};
  }
  static DEVICE bool in_result(const Params& params, const Pixel<Config>& placed) {
    if constexpr (Config::WHOLE_PHASES) return true;
    else return placed.p < params.result_h && placed.q < params.result_w;
  }
};
