// A warp's 16 x 8 sums on tensor cores, in every type and precision.
//
// All types share one layout of bytes: a slice is 32 bytes of terms, of which a lane holds four words of A and two of
// B. What is done to a word on its way in depends on that word alone, so the compiler does it once for all its uses.

template <class Config>
struct Product {
  using Element = typename Config::Element;
  using Sum = typename Config::Sum;
  static constexpr bool HALF = Config::PRECISION == Precision::half;
  Choose<HALF, u32[2], Sum[4]> sums;

  // Of row `lane / 4` for i < 2, and of that 8 below for the rest.
  DEVICE Sum operator[](int i) const {
    if constexpr (HALF) return ptx::widen(f16{u16(sums[i / 2] >> i % 2 * 16)});
    else return sums[i];
  }

  DEVICE void add(const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (Config::MMA_BYTES == 16 || (same_type<Element, e4m3> && !Config::MMA_FP8)) {
      add_half(a[0], a[1], b0);
      add_half(a[2], a[3], b1);
    } else if constexpr (is_integer<Element>) {
      ptx::mma_32_bytes<Element, typename Config::Weight>(sums, a, b0, b1);
    } else if constexpr (Config::PRECISION == Precision::tf32) {
      const u32 rounded[] = {ptx::to_tf32(a[0]), ptx::to_tf32(a[1]), ptx::to_tf32(a[2]), ptx::to_tf32(a[3])};
      ptx::mma_32_bytes<tf32>(sums, rounded, ptx::to_tf32(b0), ptx::to_tf32(b1));
    } else if constexpr (sizeof(Element) == 2) {
      ptx::mma_32_bytes<Element>(sums, a, b0, b1);
    } else {
      add_promoted(a, b0, b1);
    }
  }

  // The first or the last 16 bytes of a slice.
  DEVICE void add_half(u32 a0, u32 a1, u32 b) {
    if constexpr (is_integer<Element>) {
      ptx::mma_16_bytes<Element, typename Config::Weight>(sums, a0, a1, b);
    } else if constexpr (same_type<Element, e4m3>) {  // as float16. Both operands' terms change order alike.
      const u32 wide[] = {ptx::e4m3_to_f16(a0), ptx::e4m3_to_f16(a1), ptx::e4m3_to_f16(a0 >> 16),
                          ptx::e4m3_to_f16(a1 >> 16)};
      if constexpr (Config::MMA_BYTES == 32) {
        ptx::mma_32_bytes<f16>(sums, wide, ptx::e4m3_to_f16(b), ptx::e4m3_to_f16(b >> 16));
      } else {
        ptx::mma_16_bytes(sums, wide[0], wide[1], ptx::e4m3_to_f16(b));
        ptx::mma_16_bytes(sums, wide[2], wide[3], ptx::e4m3_to_f16(b >> 16));
      }
    } else {
      ptx::mma_16_bytes(sums, a0, a1, b);
    }
  }

 private:
  // Tensor cores round a sum toward zero, and keep only 13 bits of one of float8 products. So they sum each slice
  // alone, and an ordinary addition promotes it to the total. tf32x3's small products go first, and lose nothing.
  DEVICE void add_promoted(const u32 (&a)[4], u32 b0, u32 b1) {
    f32 slice[4] = {};
    if constexpr (Config::PRECISION == Precision::tf32x3) {
      u32 rest[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rest[i] = ptx::tf32_remainder(a[i]);
      ptx::mma_32_bytes<tf32>(slice, rest, b0, b1);
      ptx::mma_32_bytes<tf32>(slice, a, ptx::tf32_remainder(b0), ptx::tf32_remainder(b1));
    }
    ptx::mma_32_bytes<Choose<sizeof(Element) == 4, tf32, Element>>(slice, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += slice[i];
  }
};
