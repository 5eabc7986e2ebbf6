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
