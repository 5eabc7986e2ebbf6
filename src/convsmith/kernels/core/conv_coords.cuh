// The coordinates of a convolution: output pixels, filter taps, and the phases of a transposed convolution.
//
// As an implicit GEMM, M is the output pixels N x P x Q, N is one group's K filters, and the reduction runs over the
// taps R x S and, fastest, one group's C channels. codegen/conv_config.py generates these members.
//
// A 3-D convolution adds a depth to each: D to the input, T to the filter, and Z to the output. The structs here list
// their depth last, so that code for two dimensions can leave it out; it is then zero, and folds away.
//
// Config:
//   Element, Weight: the types of the input and of the second operand.
//   WGRAD: whether the kernel computes the gradient of the weight.
//   RANK: the axes that a window moves along, 2 or 3. With 3, each array in Params is a VolumeView.
//   GROUPS, C, T, R, S: the groups, the channels of one group, and the filter's depth, height and width.
//   STRIDE_D, STRIDE_H, STRIDE_W, DILATION_D, DILATION_H, DILATION_W: as in the call.
//   PADDED, PADDING: whether a window can leave the image, and the Padding that it then reads.
//   HAS_FILL: whether Padding::zeros stands for another value, such as a zero point.
//   FLIP: whether the filter is reversed along every axis.
//   GROUPS_ALONG_CHANNELS: whether the weight's groups follow each other along its channels, as in dgrad.
//   PHASED: whether the input is dilated, as in a strided dgrad. T, R, S and the strides then describe one phase.
//   PhaseD, PhaseH, PhaseW: the AxisPhase of each axis.
//   EQUAL_PHASES: whether all phases have the same number of pixels.
//   FILTERS, GROUP_K: the filters of one group, and the channels from one group to the next in an array of results.
//     Only kernels that give K another meaning have them: wgrad, where K counts the weights of a filter, and depthwise.
// Params:
//   x, f: the input, and the second operand. That is the weight, or for wgrad the gradient of the output.
//   n, h, w: the input's images, height and width.
//   p, q, pixels: the output's height and width, and N x P x Q. If PHASED, these are of the largest phase.
//   result_h, result_w: if PHASED, the height and width of the whole output.
//   pad_top, pad_left: the padding before each axis.
//   d, z, result_d, pad_front: at rank 3, the same for the depth.
//   fill: the byte that HAS_FILL speaks of.

// To the left of "a b c" come, in this order: zeros or the fill value; "c b"; "a a"; "b c"; "b a".
enum class Padding { zeros, reflect, replicate, circular, symmetric };

// An output pixel.
template <class Config>
struct Pixel {
  using Count = typename Config::Count;
  using Offset = typename Config::Offset;
  Count n, p, q, z = 0;

  // The pixel in row `m` of the GEMM.
  static DEVICE Pixel at(const typename Config::Params& params, Count m) {
    const Count q = params.q.divmod(m), p = params.p.divmod(m);
    Count z = 0;
    if constexpr (Config::RANK == 3) z = params.z.divmod(m);
    return {m, p, q, z};
  }
  // Like `at`, but good only for addressing the result and the epilogue's operands. It may then need no division.
  static DEVICE Pixel of_result(const typename Config::Params& params, Count m) {
    return Config::EVEN_RESULT ? Pixel{0, 0, m} : at(params, m);
  }
  DEVICE Offset offset_in(const View& view) const {
    return Offset(n) * Offset(view.n) + Offset(p) * Offset(view.h) + Offset(q) * Offset(view.w);
  }
  DEVICE Offset offset_in(const VolumeView& view) const {
    return offset_in(static_cast<const View&>(view)) + Offset(z) * Offset(view.d);
  }
};

// A position in the filter window.
template <class Config>
struct Tap {
  static constexpr int PER_PLANE = Config::R * Config::S, COUNT = Config::T * PER_PLANE;
  int r, s, t = 0;

  static DEVICE Tap at(u32 index) {
    if constexpr (Config::T == 1) return {int(index / Config::S), int(index % Config::S)};
    else return {int(index / Config::S % Config::R), int(index % Config::S), int(index / PER_PLANE)};
  }
  DEVICE int index() const { return (Config::T == 1 ? r : t * Config::R + r) * Config::S + s; }
  // The position of the weight that multiplies the input at this tap.
  DEVICE Tap weight() const {
    return Config::FLIP ? Tap{Config::R - 1 - r, Config::S - 1 - s, Config::T - 1 - t} : *this;
  }
};

// The stride along an array's depth, which is zero if it has none.
DEVICE i64 depth_stride(const View&) { return 0; }
DEVICE i64 depth_stride(const VolumeView& view) { return view.d; }

// The plane of the input at which the windows of output plane `z` begin. It may lie in the padding.
template <class Config, class Count>
DEVICE Count first_plane([[maybe_unused]] const typename Config::Params& params, [[maybe_unused]] Count z) {
  if constexpr (Config::RANK == 3) return z * Config::STRIDE_D - params.pad_front;
  else return 0;
}

// The depth of the input.
template <class Config>
DEVICE typename Config::Count input_planes([[maybe_unused]] const typename Config::Params& params) {
  if constexpr (Config::RANK == 3) return params.d;
  else return 1;
}

// Where a filter begins in the weight. A group has K filters.
template <class Config, int K = Config::K>
DEVICE typename Config::Offset filter_offset(const View& weight, int group, int filter) {
  using Offset = typename Config::Offset;
  if constexpr (Config::GROUPS_ALONG_CHANNELS) {
    return Offset(filter) * Offset(weight.n) + Offset(group * Config::C) * Offset(weight.c);
  } else {
    return Offset(group * K + filter) * Offset(weight.n);
  }
}

// The coordinate in [0, size) that the padded coordinate `x` reads. The padding is at most one image wide.
template <Padding MODE, class Count>
DEVICE Count fold_coordinate(Count x, Count size) {
  if constexpr (MODE == Padding::reflect) return x < 0 ? -x : x < size ? x : 2 * (size - 1) - x;
  else if constexpr (MODE == Padding::replicate) return x < 0 ? 0 : x < size ? x : size - 1;
  else if constexpr (MODE == Padding::circular) return x < 0 ? x + size : x < size ? x : x - size;
  else if constexpr (MODE == Padding::symmetric) return x < 0 ? -1 - x : x < size ? x : 2 * size - 1 - x;
  else return x;
}

// Whether 0 <= x < size, in one comparison.
template <class Count>
DEVICE bool within(Count x, Count size) {
  return make_unsigned_t<Count>(x) < make_unsigned_t<Count>(size);
}

// One phase of one axis. A transposed convolution is a convolution whose inputs lie INPUT_DILATION apart, with zeros
// between. Every INPUT_DILATION-th output, from `first_output` on, meets real inputs with the same subset of the
// filter's TAPS. Those outputs form a plain sub-convolution, a phase, and no zero is ever multiplied.
//
// Config describes the phase with the most taps and the earliest windows; this one's windows lie `shift` inputs later.
// LEAD is the padding before the axis, modulo INPUT_DILATION. INVERSE is the inverse of DILATION / GCD modulo STEP.
template <int INPUT_DILATION_, int DILATION, int TAPS, int LEAD, int INVERSE, int PHASES_>
struct AxisPhase {
  static constexpr int INPUT_DILATION = INPUT_DILATION_, PHASES = PHASES_;
  static constexpr u32 GCD = math::gcd(INPUT_DILATION, DILATION), STEP = INPUT_DILATION / GCD;  // between its taps
  int first_output = 0, first_tap = 0, taps = TAPS, shift = 0;

  static DEVICE AxisPhase at(int index) {
    if constexpr (INPUT_DILATION == 1) return {};
    const u32 distance = u32(LEAD - index + INPUT_DILATION) % INPUT_DILATION;
    const int first = conditional_t<(STEP < 1 << 16), u32, u64>(distance / GCD) * INVERSE % STEP;
    if (distance % GCD || first >= TAPS) return {index, 0, 0, 0};
    return {index, first, int((TAPS - first + STEP - 1) / STEP),
            int((u32(first) * DILATION + index - LEAD) / INPUT_DILATION)};
  }
  // Divides by `taps`, as Divisor does. A phase with any taps has MOST or one fewer, so both divisors are constants.
  DEVICE int divmod(u32& index) const {
    constexpr u32 MOST = ceil_div(TAPS, STEP), FEWER = math::max(MOST - 1, 1u);
    const u32 dividend = index;
    index = INPUT_DILATION > 1 && taps < MOST ? index / FEWER : index / MOST;
    return dividend - index * (INPUT_DILATION > 1 ? taps : TAPS);
  }
  // The position, in the whole filter, of the weight for one of this phase's taps.
  template <bool FLIP>
  DEVICE int weight(int tap) const {
    const int position = first_tap + tap * STEP;
    return FLIP ? TAPS - 1 - position : position;
  }
};

// A phase of all axes. A plain convolution has one phase, and all of this then folds to constants.
template <class Config>
struct Phase {
  using Params = typename Config::Params;
  using PhaseD = typename Config::PhaseD;
  using PhaseH = typename Config::PhaseH;
  using PhaseW = typename Config::PhaseW;
  static constexpr u32 PER_PLANE = PhaseH::PHASES * PhaseW::PHASES, COUNT = PhaseD::PHASES * PER_PLANE;
  PhaseH h;
  PhaseW w;
  PhaseD d;

  static DEVICE Phase at(u32 index) {
    const u32 in_plane = PhaseD::PHASES > 1 ? index % PER_PLANE : index;
    return {PhaseH::at(in_plane / PhaseW::PHASES), PhaseW::at(in_plane % PhaseW::PHASES),
            PhaseD::at(PhaseD::PHASES > 1 ? index / PER_PLANE : 0)};
  }

  // Up to four phases are unrolled, so that each one's taps are constants.
  template <class Visit>
  static DEVICE void each(Visit visit) {
#pragma unroll(COUNT <= 4 ? COUNT : 1)
    for (u32 index = 0; index < COUNT; ++index) visit(at(index), index);
  }

  DEVICE bool has(Tap<Config> tap) const {
    return !Config::PHASED || (tap.r < h.taps && tap.s < w.taps && tap.t < d.taps);
  }
  DEVICE u32 taps() const { return Config::PHASED ? h.taps * w.taps * d.taps : Tap<Config>::COUNT; }
  DEVICE Tap<Config> tap(u32 index) const {
    const int s = w.divmod(index);
    if constexpr (Config::T == 1) return {int(index), s};
    const int r = h.divmod(index);
    return {r, s, int(index)};
  }
  DEVICE Tap<Config> weight(Tap<Config> tap) const {
    return {h.template weight<Config::FLIP>(tap.r), w.template weight<Config::FLIP>(tap.s),
            d.template weight<Config::FLIP>(tap.t)};
  }

  // From a pixel of the sub-convolution to the pixel of the whole result.
  DEVICE Pixel<Config> to_result(const Pixel<Config>& pixel) const {
    return {pixel.n, pixel.p * PhaseH::INPUT_DILATION + h.first_output,
            pixel.q * PhaseW::INPUT_DILATION + w.first_output, pixel.z * PhaseD::INPUT_DILATION + d.first_output};
  }
  static DEVICE bool in_result(const Params& params, const Pixel<Config>& pixel) {
    if constexpr (Config::EQUAL_PHASES) return true;
    else if constexpr (Config::RANK == 2) return pixel.p < params.result_h && pixel.q < params.result_w;
    else return pixel.p < params.result_h && pixel.q < params.result_w && pixel.z < params.result_d;
  }
};
