// N neighbouring elements that move in one aligned access, and their conversion to and from the type of the sums.

// 16-bit elements travel as pairs in 32-bit words, which spares the compiler from splitting and rejoining them.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static_assert(sizeof(T) * N <= 16, "no access is wider than 16 bytes");
  static constexpr bool NARROW = sizeof(T) == 2;
  using Word = Choose<NARROW, Choose<N == 1, u16, u32>, T>;
  static constexpr int WORDS = sizeof(T) * N / sizeof(Word);
  Word words[WORDS];

  template <class Sum>
  DEVICE Sum get(int i) const {
    if constexpr (NARROW) return ptx::widen(T{u16(words[i / 2] >> i % 2 * 16)});
    else return Sum(words[i]);
  }

  template <class Sum>
  static DEVICE Pack of(const Sum* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (NARROW) pack.words[i] = ptx::narrow_pair<T>(values[2 * i], N == 1 ? 0 : values[2 * i + 1]);
      else pack.words[i] = T(values[i]);
    }
    return pack;
  }

  static DEVICE Pack load(const void* address) { return *static_cast<const Pack*>(address); }
  DEVICE void store(void* address) const { *static_cast<Pack*>(address) = *this; }
};
