// N neighbouring elements that move in one aligned access, and their conversion to and from the type of the sums.

// Narrow floats and bytes travel in 32-bit words, which spares the compiler from splitting and rejoining them.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr int BYTES = sizeof(T) * N;
  static_assert(BYTES <= 16, "no access is wider than 16 bytes");
  static constexpr bool PACKED = is_narrow_float<T> || is_byte_integer<T>;
  using Word = Choose<PACKED, Choose<BYTES == 1, u8, Choose<BYTES == 2, u16, u32>>, T>;
  static constexpr int WORDS = BYTES / sizeof(Word), PER_WORD = N / WORDS;
  Word words[WORDS];

  template <class Sum>
  DEVICE Sum get(int i) const {
    if constexpr (same_type<T, e4m3>) return ptx::widen(f16{u16(ptx::e4m3_to_f16(pair(i / 2)) >> i % 2 * 16)});
    else if constexpr (is_narrow_float<T>) return ptx::widen(T{u16(words[i / 2] >> i % 2 * 16)});
    else if constexpr (PACKED && N == 1) return Sum(ptx::opaque(T(words[0])));
    else if constexpr (PACKED) return Sum(ptx::extract<T>(words[i / 4], i % 4));
    else return Sum(words[i]);
  }

  // A float that is to be an integer is truncated, and wraps.
  template <class Sum>
  static DEVICE Pack of(const Sum* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (PACKED) pack.words[i] = packed(values + PER_WORD * i);
      else pack.words[i] = converted<T>(values[i]);
    }
    return pack;
  }

  // A value that is to be an integer is rounded half to even, and saturates.
  template <class Sum>
  static DEVICE Pack nearest(const Sum* values) {
    if constexpr (is_integer<T>) {
      static_assert(PACKED || same_type<T, i32>, "convolutions write no other integers");
      // From sm_86 on, two conversions and their packing become one instruction. So a lone value goes twice.
      const auto whole = [&](int i) { return ptx::nearest(values[lesser(i, N - 1)]); };
      Pack pack;
#pragma unroll
      for (int i = 0; i < N; i += PER_WORD) {
        if constexpr (PACKED) {
          const u32 above = N < 4 ? 0 : ptx::saturate_pair<T>(whole(i + 2), whole(i + 3), 0);
          pack.words[i / 4] = ptx::saturate_pair<T>(whole(i), whole(i + 1), above);
        } else {
          pack.words[i] = whole(i);
        }
      }
      return pack;
    } else {
      return of(values);
    }
  }

  struct Place {
    Word word;
    int index;  // of an element in it
  };
  DEVICE Place place(int i) const { return {words[i / PER_WORD], i % PER_WORD}; }

  // Element i comes from the place `at(i)`.
  template <class At>
  static DEVICE Pack gathered(At at) {
    const auto two = [&](int i) {
      const auto low = at(i), high = at(lesser(i + 1, N - 1));
      const u32 selector =
          sizeof(T) == 2 ? 0x5410 + low.index * 0x22 + high.index * 0x2200 : 0x40 + low.index + high.index * 0x10;
      return ptx::permute_bytes(low.word, high.word, selector);
    };
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (!PACKED) pack.words[i] = at(i).word;
      else if constexpr (PER_WORD == 4) pack.words[i] = ptx::permute_bytes(two(4 * i), two(4 * i + 2), 0x5410);
      else pack.words[i] = two(2 * i);
    }
    return pack;
  }

  // From shorter packs, end to end.
  template <class Piece, int PIECES>
  static DEVICE Pack joined(const Piece (&pieces)[PIECES]) {
    constexpr int WIDTH = N / PIECES;
    if constexpr (Piece::PER_WORD < PER_WORD) {
      return gathered([&](int i) { return pieces[i / WIDTH].place(i % WIDTH); });
    } else {
      Pack pack;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) pack.words[i] = pieces[i / Piece::WORDS].words[i % Piece::WORDS];
      return pack;
    }
  }

  // Every element is this byte.
  static DEVICE Pack repeating(u8 byte) {
    Pack pack;
#pragma unroll
    for (Word& word : pack.words) word = byte * 0x01010101u;
    return pack;
  }

  static DEVICE Pack load(const void* address) { return *static_cast<const Pack*>(address); }
  DEVICE void store(void* address) const { *static_cast<Pack*>(address) = *this; }

 private:
  DEVICE u16 pair(int i) const { return words[i / 2] >> i % 2 * 16; }

  template <class To, class Sum>
  static DEVICE To converted(Sum value) {
    if constexpr (!is_integer<To> || is_integer<Sum> || same_type<To, bool>) return To(value);
    else if constexpr (sizeof(To) == 8 || same_type<To, u32>) return To(ptx::truncate(f64(value)));
    else return To(ptx::truncate(value));
  }

  template <class Sum>
  static DEVICE u32 packed(const Sum* values) {
    u32 word = 0;
    if constexpr (is_narrow_float<T>) {
#pragma unroll
      for (int i = 0; i < PER_WORD; i += 2) word |= ptx::narrow_pair<T>(values[i], N == 1 ? 0 : values[i + 1]) << 8 * i;
    } else {
#pragma unroll
      for (int i = 0; i < PER_WORD; ++i) word |= u32(converted<u8>(values[i])) << 8 * i;
    }
    return word;
  }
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
