// N adjacent elements that move in one aligned access, and their conversion to and from a wider compute type.

// 16-bit and 8-bit elements are kept packed in 32-bit words, so that the compiler does not split and rejoin them.
template <class T, int N>
struct alignas(sizeof(T) * N) Vec {
  static constexpr int BYTES = sizeof(T) * N;
  static_assert(BYTES <= 16, "no access is wider than 16 bytes");
  static constexpr bool PACKED = is_storage_float<T> || is_byte_integer<T>;
  using Word = conditional_t<PACKED, conditional_t<BYTES == 1, u8, conditional_t<BYTES == 2, u16, u32>>, T>;
  static constexpr int WORDS = BYTES / sizeof(Word), PER_WORD = N / WORDS;
  Word words[WORDS];

  template <class Value>
  DEVICE Value get(int i) const {
    if constexpr (is_same_v<T, e4m3>) return ptx::to_f32(f16{u16(ptx::e4m3_to_f16(pair(i / 2)) >> i % 2 * 16)});
    else if constexpr (is_storage_float<T>) return ptx::to_f32(T{u16(words[i / 2] >> i % 2 * 16)});
    else if constexpr (PACKED && N == 1) return Value(ptx::opaque(T(words[0])));
    else if constexpr (PACKED) return Value(ptx::extract<T>(words[i / 4], i % 4));
    else return Value(words[i]);
  }

  // Converts as a C cast does: a float that becomes an integer is truncated, and wraps.
  template <class Value>
  static DEVICE Vec cast(const Value* values) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (PACKED) vec.words[i] = pack_word(values + PER_WORD * i);
      else vec.words[i] = cast_one<T>(values[i]);
    }
    return vec;
  }

  // Like `cast`, but a value that becomes an integer is rounded half to even, and saturates.
  template <class Value>
  static DEVICE Vec saturate(const Value* values) {
    if constexpr (is_integer<T>) {
      static_assert(PACKED || is_same_v<T, i32>, "convolutions write no other integers");
      // From sm_86 on, two conversions and their packing are one instruction. So a lone value is converted twice.
      const auto rounded = [&](int i) { return ptx::nearest(values[math::min(i, N - 1)]); };
      Vec vec;
#pragma unroll
      for (int i = 0; i < N; i += PER_WORD) {
        if constexpr (PACKED) {
          const u32 above = N < 4 ? 0 : ptx::saturate_pair<T>(rounded(i + 2), rounded(i + 3), 0);
          vec.words[i / 4] = ptx::saturate_pair<T>(rounded(i), rounded(i + 1), above);
        } else {
          vec.words[i] = rounded(i);
        }
      }
      return vec;
    } else {
      return cast(values);
    }
  }

  // An element that has not been unpacked: the word that holds it, and its index in that word.
  struct Ref {
    Word word;
    int index;
  };
  DEVICE Ref ref(int i) const { return {words[i / PER_WORD], i % PER_WORD}; }

  // The vector whose element i is the Ref `at(i)`. It takes only byte permutations.
  template <class At>
  static DEVICE Vec gather(At at) {
    const auto two = [&](int i) {
      const auto low = at(i), high = at(math::min(i + 1, N - 1));
      const u32 selector =
          sizeof(T) == 2 ? 0x5410 + low.index * 0x22 + high.index * 0x2200 : 0x40 + low.index + high.index * 0x10;
      return ptx::permute_bytes(low.word, high.word, selector);
    };
    Vec vec;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (!PACKED) vec.words[i] = at(i).word;
      else if constexpr (PER_WORD == 4) vec.words[i] = ptx::permute_bytes(two(4 * i), two(4 * i + 2), 0x5410);
      else vec.words[i] = two(2 * i);
    }
    return vec;
  }

  template <class Piece, int PIECES>
  static DEVICE Vec concat(const Piece (&pieces)[PIECES]) {
    constexpr int WIDTH = N / PIECES;
    if constexpr (Piece::PER_WORD < PER_WORD) {
      return gather([&](int i) { return pieces[i / WIDTH].ref(i % WIDTH); });
    } else {
      Vec vec;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) vec.words[i] = pieces[i / Piece::WORDS].words[i % Piece::WORDS];
      return vec;
    }
  }

  // Every element is this byte.
  static DEVICE Vec splat(u8 byte) {
    Vec vec;
#pragma unroll
    for (Word& word : vec.words) word = byte * 0x01010101u;
    return vec;
  }

  static DEVICE Vec load(const void* address) { return *static_cast<const Vec*>(address); }
  DEVICE void store(void* address) const { *static_cast<Vec*>(address) = *this; }

 private:
  DEVICE u16 pair(int i) const { return words[i / 2] >> i % 2 * 16; }

  template <class To, class Value>
  static DEVICE To cast_one(Value value) {
    if constexpr (!is_integer<To> || is_integer<Value> || is_same_v<To, bool>) return To(value);
    else if constexpr (sizeof(To) == 8 || is_same_v<To, u32>) return To(ptx::truncate(f64(value)));
    else return To(ptx::truncate(value));
  }

  template <class Value>
  static DEVICE u32 pack_word(const Value* values) {
    u32 word = 0;
    if constexpr (is_storage_float<T>) {
#pragma unroll
      for (int i = 0; i < PER_WORD; i += 2) {
        word |= ptx::downcast_pair<T>(values[i], N == 1 ? 0 : values[i + 1]) << 8 * i;
      }
    } else {
#pragma unroll
      for (int i = 0; i < PER_WORD; ++i) word |= u32(cast_one<u8>(values[i])) << 8 * i;
    }
    return word;
  }
};

// Loads and converts COUNT adjacent elements of type T. The address must be as aligned as their total size allows.
template <class T, class Value, int COUNT>
DEVICE void read_run(const void* address, Value (&values)[COUNT]) {
  constexpr int WIDTH = math::gcd(COUNT, 16 / sizeof(T));
#pragma unroll
  for (int i = 0; i < COUNT; i += WIDTH) {
    const auto vec = Vec<T, WIDTH>::load(static_cast<const T*>(address) + i);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) values[i + j] = vec.template get<Value>(j);
  }
}
