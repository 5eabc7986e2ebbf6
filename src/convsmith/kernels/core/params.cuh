// The types of the fields in a kernel's Params. On the host, program/parameters.py packs them.
//
// Params:
//   tiles: how many tiles the launch computes.
//   reverse_tiles: whether they are taken from the last to the first.

// An array and its strides, in elements. For a weight, n steps through the filters, and h and w through the taps.
struct View {
  void* data;
  i64 n, c, h, w;
};

// The same for an array that also has a depth.
struct VolumeView : View {
  i64 d;
};

// Bytes that the grid prefetches into L2, each block a part.
struct Span {
  const char* data;
  u32 bytes, bytes_per_block;
};

// Division by a launch argument as a multiplication and a shift, like CUTLASS's FastDivmod.
struct Divisor {
  i64 value;
  u32 multiplier, shift;

  // Leaves the quotient in `x` and returns the remainder. It is exact for dividends below 2^31.
  DEVICE int divmod(int& x) const {
    const int dividend = x;
    x = (ptx::multiply_high(x, multiplier) + x) >> shift;
    return dividend - x * int(value);
  }
  DEVICE i64 divmod(i64& x) const {
    const i64 dividend = x;
    x /= value;
    return dividend - x * value;
  }
};

// Which of `count` tiles is computed `index`-th. In a network, successive launches run in opposite directions, so that
// each begins on the data that the one before wrote last, which is still in L2.
template <class Params, class Index, class Count>
DEVICE Index in_order(const Params& params, Index index, Count count) {
  return params.reverse_tiles && index < Index(count) ? count - 1 - index : index;
}
