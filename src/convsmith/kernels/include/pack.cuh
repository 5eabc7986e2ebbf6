// N neighbouring elements that move in one aligned access, and their conversion to and from the type of the sums.

// 16-bit floats travel as pairs in 32-bit words, which spares the compiler from splitting and rejoining them.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static_assert(sizeof(T) * N <= 16, "no access is wider than 16 bytes");
  static constexpr bool NARROW = is_narrow_float<T>;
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
      else if constexpr (!is_integer<T> || is_integer<Sum> || same_type<T, bool>) pack.words[i] = T(values[i]);
      else if constexpr (sizeof(T) == 8 || same_type<T, u32>) pack.words[i] = T(ptx::truncate(f64(values[i])));
      else pack.words[i] = T(ptx::truncate(values[i]));
    }
    return pack;
  }

  static DEVICE Pack load(const void* address) { return *static_cast<const Pack*>(address); }
  DEVICE void store(void* address) const { *static_cast<Pack*>(address) = *this; }
};

// Reads COUNT neighbours, from an address aligned as their size allows.
template <class T, class Sum, int COUNT>
DEVICE void read_run(const void* address, Sum (&values)[COUNT]) {
  constexpr int WIDTH = common_divisor(COUNT, 16 / sizeof(T));
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    const auto pack = Pack<T, WIDTH>::load(static_cast<const T*>(address) + i);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) values[i + j] = pack.template get<Sum>(j);
  }
}
