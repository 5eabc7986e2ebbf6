// Warp shuffles of values of 4 or 8 bytes.

template <class T>
DEVICE T shuffle(T value, int lane) {
  union {
    T value;
    int words[sizeof(T) / 4];
  } bits{value};
#pragma unroll
  for (int& word : bits.words) word = ptx::shuffle(word, lane);
  return bits.value;
}

template <class T>
DEVICE T shuffle_xor(T value, u32 distance) {
  return shuffle(value, threadIdx.x % 32 ^ distance);
}

// Transposes a square matrix of which each of COUNT lanes holds a row. The lanes are SPACING apart, and `at(i)` is a
// reference to element i of this lane's row. Each round exchanges the off-diagonal blocks of one size.
template <int COUNT, int SPACING, class At>
DEVICE void transpose_across_lanes(At at) {
#pragma unroll
  for (int size = 1; size < COUNT; size *= 2) {
    const bool in_bottom_half = threadIdx.x & size * SPACING;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i & size) continue;
      const auto left = at(i), right = at(i + size);
      const auto received = shuffle_xor(in_bottom_half ? left : right, size * SPACING);
      at(i) = in_bottom_half ? received : left;
      at(i + size) = in_bottom_half ? right : received;
    }
  }
}
