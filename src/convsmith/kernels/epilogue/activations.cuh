// Fast forms of the functions that would otherwise take longer than a short convolution. In float32 their error is
// below 5e-7, except in rough_silu; where the result is above one, that is a relative error.

DEVICE f64 sigmoid(f64 x) { return 1 / (1 + ptx::exp(-x)); }
DEVICE f32 sigmoid(f32 x) { return ptx::reciprocal(1 + ptx::exp2(x * -1.44269504f)); }

// For results of 16 bits. It takes the special function unit once, where a sigmoid takes it twice. Its error is at most
// |x| / 4096, which is half of what rounding x to float16 may cause.
DEVICE f32 rough_silu(f32 x) { return ptx::fma(0.5f * x, ptx::rough_tanh(0.5f * x), 0.5f * x); }

// Q(t), the tail of the normal distribution, for t from 0 to 16, where it has become zero. The polynomial approximates
// log2(Q), and was fitted for the least maximum error in Q itself.
DEVICE f32 normal_tail(f32 t) {
  constexpr f32 COEFFICIENTS[] = {-6.47757901e-4f, 7.72404345e-3f, -5.29267378e-2f, -4.59082723e-1f, -1.15111685f, -1};
  f32 log2_tail = 1.77552083e-5f;
#pragma unroll
  for (const f32 coefficient : COEFFICIENTS) log2_tail = ptx::fma(log2_tail, t, coefficient);
  return ptx::exp2(log2_tail);
}

DEVICE f64 gelu(f64 x) { return x * 0.5 * (1 + ptx::erf(x * 0.70710678118654752)); }
// GELU is max(x, 0) - t Q(t), where t = |x|.
DEVICE f32 gelu(f32 x) {
  const f32 t = ptx::minimum(ptx::abs(x), 16.f);
  return ptx::fma(-t, normal_tail(t), ptx::maximum(x, 0.f));
}

DEVICE f64 gelu_slope(f64 x) {
  return 0.5 * (1 + ptx::erf(x * 0.70710678118654752)) + x * ptx::exp(-0.5 * x * x) * 0.39894228040143268;
}
// At -t the slope is Q(t) - t p(t), where p is the normal density. The slopes at t and -t add up to one.
DEVICE f32 gelu_slope(f32 x) {
  const f32 t = ptx::minimum(ptx::abs(x), 16.f);
  const f32 below = ptx::fma(-t, ptx::exp2(ptx::fma(t * t, -0.72134752f, -1.32574806f)), normal_tail(t));
  return x > 0 ? 1 - below : below;
}

// round(x) + zero, clamped to the limits of an integer type of at most 16 bits. Adding and subtracting MAGIC rounds to
// even, in a quarter of the time that the rounding instruction takes.
template <class Compute>
DEVICE Compute quantised(Compute x, Compute zero, int low, int high) {
  constexpr Compute MAGIC = sizeof(Compute) == 4 ? 0x1.8p23 : 0x1.8p52;
  return (ptx::minimum(ptx::maximum(x, low - zero), high - zero) + MAGIC) - (MAGIC - zero);
}
