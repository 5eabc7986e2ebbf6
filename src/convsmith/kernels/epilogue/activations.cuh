// The functions that would otherwise outweigh a short convolution. In float32 their error is below 5e-7, and
// relative to the result where that is above one.

DEVICE f64 sigmoid(f64 x) { return 1 / (1 + ptx::exp(-x)); }
DEVICE f32 sigmoid(f32 x) { return ptx::reciprocal(1 + ptx::exp2(x * -1.44269504f)); }

DEVICE f64 gelu(f64 x) { return x * 0.5 * (1 + ptx::erf(x * 0.70710678118654752)); }
// It is max(x, 0) - t Q(t), for t = |x| and the normal distribution's tail Q. The polynomial is log2(Q), fitted for the
// least maximum error in Q itself. From t = 16 on, Q is zero.
DEVICE f32 gelu(f32 x) {
  constexpr f32 TERMS[] = {-6.47757901e-4f, 7.72404345e-3f, -5.29267378e-2f, -4.59082723e-1f, -1.15111685f, -1};
  const f32 t = ptx::minimum(ptx::abs(x), 16.f);
  f32 log2_tail = 1.77552083e-5f;
#pragma unroll
  for (const f32 term : TERMS) log2_tail = ptx::fma(log2_tail, t, term);
  return ptx::fma(-t, ptx::exp2(log2_tail), ptx::maximum(x, 0.f));
}

// round(x) + zero, within the limits of a type of 16 bits at most. Adding and taking away BIG rounds to even, and
// takes a quarter of the time of the instruction for that.
template <class Real>
DEVICE Real quantised(Real x, Real zero, int low, int high) {
  constexpr Real BIG = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
  return (ptx::minimum(ptx::maximum(x, low - zero), high - zero) + BIG) - (BIG - zero);
}
