// A warp's 16 x 8 accumulator tile and the mma.sync that adds to it, for every type and math mode.
//
// All types have one layout in bytes. A k-block is 32 bytes along the reduction, of which a lane holds four words of A
// and two of B. Any conversion of a word depends on that word alone, so the compiler does it once for all its uses.
//
// Config:
//   PRECISION: the math mode.
//   MMA_BYTES: the bytes along the reduction in one instruction. It is 16 on Turing, and 32 later.
//   MMA_FP8: whether the tensor cores take float8. If not, it is converted to float16.

template <class Config>
struct WarpMma {
  using Element = typename Config::Element;
  using Accumulator = typename Config::Accumulator;
  static constexpr bool HALF = Config::PRECISION == Precision::half;
  conditional_t<HALF, u32[2], Accumulator[4]> acc;

  // Elements 0 and 1 are in row `lane / 4` of the tile, and elements 2 and 3 are 8 rows below.
  DEVICE Accumulator operator[](int i) const {
    if constexpr (HALF) return ptx::to_f32(f16{u16(acc[i / 2] >> i % 2 * 16)});
    else return acc[i];
  }

  // Accumulates one k-block.
  DEVICE void mma(const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (Config::MMA_BYTES == 16 || (is_same_v<Element, e4m3> && !Config::MMA_FP8)) {
      mma_half_block(a[0], a[1], b0);
      mma_half_block(a[2], a[3], b1);
    } else if constexpr (is_integer<Element>) {
      ptx::mma_32_bytes<Element, typename Config::Weight>(acc, a, b0, b1);
    } else if constexpr (Config::PRECISION == Precision::tf32) {
      const u32 rounded[] = {ptx::to_tf32(a[0]), ptx::to_tf32(a[1]), ptx::to_tf32(a[2]), ptx::to_tf32(a[3])};
      ptx::mma_32_bytes<tf32>(acc, rounded, ptx::to_tf32(b0), ptx::to_tf32(b1));
    } else if constexpr (sizeof(Element) == 2) {
      ptx::mma_32_bytes<Element>(acc, a, b0, b1);
    } else {
      mma_and_promote(a, b0, b1);
    }
  }

  // Accumulates the first or the last 16 bytes of a k-block.
  DEVICE void mma_half_block(u32 a0, u32 a1, u32 b) {
    if constexpr (is_integer<Element>) {
      ptx::mma_16_bytes<Element, typename Config::Weight>(acc, a0, a1, b);
    } else if constexpr (is_same_v<Element, e4m3>) {
      // The conversion permutes the reduction, but in the same way for both operands.
      const u32 a[] = {ptx::e4m3_to_f16(a0), ptx::e4m3_to_f16(a1), ptx::e4m3_to_f16(a0 >> 16),
                       ptx::e4m3_to_f16(a1 >> 16)};
      if constexpr (Config::MMA_BYTES == 32) {
        ptx::mma_32_bytes<f16>(acc, a, ptx::e4m3_to_f16(b), ptx::e4m3_to_f16(b >> 16));
      } else {
        ptx::mma_16_bytes(acc, a[0], a[1], ptx::e4m3_to_f16(b));
        ptx::mma_16_bytes(acc, a[2], a[3], ptx::e4m3_to_f16(b >> 16));
      }
    } else {
      ptx::mma_16_bytes(acc, a0, a1, b);
    }
  }

 private:
  // Tensor cores round their accumulator toward zero, and keep only 13 bits of it for float8. So for float8 and tf32x3,
  // each k-block starts from zero and is then promoted by an ordinary addition. tf32x3's two small products come first,
  // so that they lose no bits to the large one.
  DEVICE void mma_and_promote(const u32 (&a)[4], u32 b0, u32 b1) {
    f32 partial[4] = {};
    if constexpr (Config::PRECISION == Precision::tf32x3) {
      u32 remainders[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) remainders[i] = ptx::tf32_remainder(a[i]);
      ptx::mma_32_bytes<tf32>(partial, remainders, b0, b1);
      ptx::mma_32_bytes<tf32>(partial, a, ptx::tf32_remainder(b0), ptx::tf32_remainder(b1));
    }
    ptx::mma_32_bytes<conditional_t<sizeof(Element) == 4, tf32, Element>>(partial, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += partial[i];
  }
};
