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
