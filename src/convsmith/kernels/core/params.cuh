// The kinds of field in a kernel's parameter block. kernels/parameters.py packs them.

// An array by its strides, in elements. Filters are named like images: n is the filter, h and w the tap.
struct View {
  void* data;
  i64 n, c, h, w;
};

// Bytes that the grid asks L2 for before it needs them.
struct Span {
  const char* data;
  u32 bytes, bytes_per_block;
};

// Division by a launch argument, as a multiplication and a shift. Exact for dividends below 2^31.
struct Divisor {
  i64 value;
  u32 multiplier, shift;

  // Leaves the quotient in `x` and returns the remainder.
  DEVICE int split(int& x) const {
    const int dividend = x;
    x = (ptx::multiply_high(x, multiplier) + x) >> shift;
    return dividend - x * int(value);
  }
  DEVICE i64 split(i64& x) const {
    const i64 dividend = x;
    x /= value;
    return dividend - x * value;
  }
};

template <class T>
DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }
DEVICE constexpr int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Which of `count` tiles comes `index`-th. In a network, a launch begins where the one ahead ended: that part is in L2.
template <class Params, class Index, class Count>
DEVICE Index in_order(const Params& params, Index index, Count count) {
  return params.backwards && index < Index(count) ? count - 1 - index : index;
}
