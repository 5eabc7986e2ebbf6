// All the inline assembly and device intrinsics, one small function each. The emulator replaces this section and
// nothing else. Shared memory is named by its 32-bit address. See
// https://docs.nvidia.com/cuda/parallel-thread-execution

namespace ptx {

// ---- Shared memory, threads and barriers ----

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE int shuffle(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The compiler can neither compute `value` after this call nor use it before.
DEVICE void pin_register(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(int& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
// The same address, but the compiler cannot see how it was computed.
template <class T>
DEVICE T* pinned(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}
template <class T>
DEVICE T* pinned_global(T* pointer) {
  const char* const bytes = pinned(reinterpret_cast<const char*>(pointer));  // NVRTC 13.0 fails on a one-byte struct
  __builtin_assume(__isGlobal(bytes));
  return reinterpret_cast<T*>(const_cast<char*>(bytes));
}

// ---- Arithmetic and conversions ----

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE f32 fma(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
DEVICE f64 fma(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }
DEVICE i32 fma(i32 a, i32 b, i32 c) { return u32(a) * u32(b) + u32(c); }
DEVICE f32 exp(f32 x) { return ::expf(x); }
DEVICE f64 exp(f64 x) { return ::exp(x); }
DEVICE f32 expm1(f32 x) { return ::expm1f(x); }
DEVICE f64 expm1(f64 x) { return ::expm1(x); }
DEVICE f32 log1p(f32 x) { return ::log1pf(x); }
DEVICE f64 log1p(f64 x) { return ::log1p(x); }
DEVICE f32 tanh(f32 x) { return ::tanhf(x); }
DEVICE f64 tanh(f64 x) { return ::tanh(x); }
DEVICE f32 erf(f32 x) { return ::erff(x); }
DEVICE f64 erf(f64 x) { return ::erf(x); }
DEVICE f32 sqrt(f32 x) { return ::sqrtf(x); }
DEVICE f64 sqrt(f64 x) { return ::sqrt(x); }
DEVICE f32 abs(f32 x) { return ::fabsf(x); }
DEVICE f64 abs(f64 x) { return ::fabs(x); }
DEVICE i32 abs(i32 x) { return ::abs(x); }
DEVICE f32 round(f32 x) { return ::rintf(x); }
DEVICE f64 round(f64 x) { return ::rint(x); }
DEVICE f32 floor(f32 x) { return ::floorf(x); }
DEVICE f64 floor(f64 x) { return ::floor(x); }
DEVICE f32 log(f32 x) { return ::logf(x); }
DEVICE f64 log(f64 x) { return ::log(x); }
DEVICE f32 sin(f32 x) { return ::sinf(x); }
DEVICE f64 sin(f64 x) { return ::sin(x); }
DEVICE f32 cos(f32 x) { return ::cosf(x); }
DEVICE f64 cos(f64 x) { return ::cos(x); }
DEVICE f32 tan(f32 x) { return ::tanf(x); }
DEVICE f64 tan(f64 x) { return ::tan(x); }
DEVICE f32 asin(f32 x) { return ::asinf(x); }
DEVICE f64 asin(f64 x) { return ::asin(x); }
DEVICE f32 acos(f32 x) { return ::acosf(x); }
DEVICE f64 acos(f64 x) { return ::acos(x); }
DEVICE f32 atan(f32 x) { return ::atanf(x); }
DEVICE f64 atan(f64 x) { return ::atan(x); }
DEVICE f32 sinh(f32 x) { return ::sinhf(x); }
DEVICE f64 sinh(f64 x) { return ::sinh(x); }
DEVICE f32 cosh(f32 x) { return ::coshf(x); }
DEVICE f64 cosh(f64 x) { return ::cosh(x); }
DEVICE f32 asinh(f32 x) { return ::asinhf(x); }
DEVICE f64 asinh(f64 x) { return ::asinh(x); }
DEVICE f32 acosh(f32 x) { return ::acoshf(x); }
DEVICE f64 acosh(f64 x) { return ::acosh(x); }
DEVICE f32 atanh(f32 x) { return ::atanhf(x); }
DEVICE f64 atanh(f64 x) { return ::atanh(x); }
DEVICE f32 atan2(f32 y, f32 x) { return ::atan2f(y, x); }
DEVICE f64 atan2(f64 y, f64 x) { return ::atan2(y, x); }
DEVICE f32 rsqrt(f32 x) { return ::rsqrtf(x); }
DEVICE f64 rsqrt(f64 x) { return 1 / ::sqrt(x); }
DEVICE f32 pow(f32 x, f32 y) { return ::powf(x, y); }
DEVICE f64 pow(f64 x, f64 y) { return ::pow(x, y); }
DEVICE f32 fmod(f32 x, f32 y) { return ::fmodf(x, y); }
DEVICE f64 fmod(f64 x, f64 y) { return ::fmod(x, y); }

// Toward zero. A value that does not fit gives the nearest that does.
DEVICE i32 truncate(f32 x) { return __float2int_rz(x); }
DEVICE i64 truncate(f64 x) { return __double2ll_rz(x); }

// To the nearest integer, and to the even one in a tie. It saturates too, and NaN gives zero.
DEVICE i32 nearest(i32 x) { return x; }
DEVICE i32 nearest(f32 x) { return __float2int_rn(x); }
DEVICE i32 nearest(f64 x) { return x == x ? __double2int_rn(x) : 0; }

// Two values saturated to bytes, `low` lowest, under the low half of `above`.
template <class T>
DEVICE u32 saturate_pair(i32 low, i32 high, u32 above) {
  if constexpr (is_same_v<T, i8>) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(high), "r"(low));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(high), "r"(low));
  return above;
}

// One instruction each, within two units in the last place. What would be subnormal is zero.
DEVICE f32 exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, whose relative error is at most 2^-11.
DEVICE f32 rough_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmax and fmin, these return NaN if either argument is NaN.
template <class T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}
DEVICE i32 maximum(i32 a, i32 b) { return ::max(a, b); }
#if __CUDA_ARCH__ >= 800
DEVICE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Byte i of the result is the byte of `high`:`low` that digit i of the selector names.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
// A byte by itself, and one of a word. The compiler cannot see that either is short, and so avoids the slow
// conversion of bytes to floats.
DEVICE i32 opaque(i32 byte) {
  asm("" : "+r"(byte));
  return byte;
}
template <class T>
DEVICE i32 extract(u32 word, int byte) {
  i32 value;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(value)
      : "r"(word), "r"(is_same_v<T, i8> ? 0x8880 + 0x1111 * byte : 0x4440 + byte));
  return value;
}

// Two float8 values as two of float16, exactly.
DEVICE u32 e4m3_to_f16(u16 pair) {
  u32 wide;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
#else
  // Moved to their places, the fields give 2^-8 of the value. Only NaN's carry into the exponent's top bit.
  const u32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = (spread & 0x7f007f00) >> 1;
  wide = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide) : "r"(0x5c005c00));
#endif
  return wide;
}

DEVICE f32 to_f32(f16 x) {
  f32 result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
DEVICE f32 to_f32(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

// Rounds two values to nearest even and packs them, `low` lowest. float8 saturates.
template <class T>
DEVICE u32 downcast_pair(f32 low, f32 high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same_v<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  if constexpr (is_same_v<T, f16>) {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    auto rounded = [](f32 x) {
      const u32 bits = __float_as_uint(x);
      return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    pair = rounded(low) | rounded(high) << 16;
  }
#endif
  return pair;
}

template <>
DEVICE u32 downcast_pair<e4m3>(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  auto rounded = [](f32 x) {
    const f32 size = ::fminf(::fabsf(x), 448);
    const u32 bits = __float_as_uint(size), normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
    const u32 subnormal = __float_as_uint(size + 0x1p14f) & 15;  // that sum's last place is worth 2^-9
    return x != x ? 0x7fu : (__float_as_uint(x) >> 24 & 0x80) | (size < 0x1p-6f ? subnormal : normal);
  };
  return rounded(low) | rounded(high) << 8;
#endif
}

// The bits of a float32, rounded to TF32 (sm_80).
DEVICE u32 to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  // Adds half an ulp, and leaves the truncation to the tensor cores. cvt.rna would let some NaNs become infinities.
  bits = __float_as_uint(::fmaf(__uint_as_float(bits & 0xff800000), 0x1p-11f, __uint_as_float(bits)));
#endif
  return bits;
}

// The part of a float32 that TF32 cannot hold, rounded to TF32. It has the value's sign, and is zero only if the value
// is, so its product with an infinity is the same as the value's. The remainder of an infinity is that infinity.
DEVICE u32 tf32_remainder(u32 bits) {
  const f32 x = __uint_as_float(bits), missed = x - __uint_as_float(bits & 0xffffe000);
  // Adding half an ulp rounds it, and makes the NaN that an infinity gives (0x7fffffff) a subnormal.
  return __float_as_uint(::fmaf(x, 0x1p-48f, __uint_as_float(__float_as_uint(missed) + 0x1000)));
}

// ---- Warp-wide matrix instructions (sm_75; those with a K of 32 bytes from sm_80, and on float8 from sm_89) ----

DEVICE void ldmatrix_x4(u32 (&r)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

DEVICE void ldmatrix_x4_transposed(u32 (&r)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

// With a K of 16 bytes. Accumulators of float16 are packed in pairs.
DEVICE void mma_16_bytes(f32 (&d)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a0), "r"(a1), "r"(b));
}
DEVICE void mma_16_bytes(u32 (&d)[2], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
               : "+r"(d[0]), "+r"(d[1])
               : "r"(a0), "r"(a1), "r"(b));
}

#define FOR_BYTE_TYPES(MMA)                                         \
  if constexpr (is_same_v<A, i8> && is_same_v<B, i8>) MMA("s8.s8"); \
  else if constexpr (is_same_v<A, i8>) MMA("s8.u8");                \
  else if constexpr (is_same_v<B, i8>) MMA("u8.s8");                \
  else MMA("u8.u8")

template <class A, class B>
DEVICE void mma_16_bytes(i32 (&d)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
#define MMA(TYPES)                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32." TYPES             \
               ".s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])           \
               : "r"(a0), "r"(a1), "r"(b))
#else
#define MMA(TYPES)                                                                                  \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." TYPES                                        \
               ".s32 {%0, %1}, {%4}, {%6}, {%0, %1};"                                               \
               "mma.sync.aligned.m8n8k16.row.col.s32." TYPES ".s32 {%2, %3}, {%5}, {%6}, {%2, %3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                     \
               : "r"(a0), "r"(a1), "r"(b))
#endif
  FOR_BYTE_TYPES(MMA);
#undef MMA
}

// With a K of 32 bytes.
#define MMA_32_BYTES(FORM, ACC)                                                                            \
  asm volatile("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : ACC(d[0]), ACC(d[1]), ACC(d[2]), ACC(d[3])                                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
DEVICE void mma_32_bytes(f32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same_v<T, f16>) MMA_32_BYTES("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same_v<T, bf16>) MMA_32_BYTES("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same_v<T, tf32>) MMA_32_BYTES("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else MMA_32_BYTES("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}
template <class A, class B>
DEVICE void mma_32_bytes(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPES) MMA_32_BYTES("m16n8k32.row.col.s32." TYPES ".s32", "+r")
  FOR_BYTE_TYPES(MMA);
#undef MMA
}
template <class T>
DEVICE void mma_32_bytes(u32 (&d)[2], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
               : "+r"(d[0]), "+r"(d[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#undef MMA_32_BYTES
#undef FOR_BYTE_TYPES

// ---- Asynchronous copies (sm_80) ----

// Copies BYTES if `inside`; otherwise writes zeros and does not touch `source`. Only 16 bytes can bypass L1.
template <int BYTES, bool THROUGH_L1 = false>
DEVICE void cp_async(u32 destination, const void* source, bool inside) {
  if constexpr (BYTES == 16 && THROUGH_L1) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(inside ? 16 : 0)
                 : "memory");
  } else if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(inside ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source), "n"(BYTES),
                 "r"(inside ? BYTES : 0)
                 : "memory");
  }
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Programmatic dependent launch, PDL (sm_90) ----

DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void grid_dependency_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- mbarriers (sm_90) ----

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Returns once the phase of this parity is over.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred over; RETRY: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra RETRY; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// ---- Tensor memory accelerator (sm_90). Every map has rank 4; coordinates go from the innermost axis out. ----

// True in one lane of a converged warp. The compiler then knows that the branch holds a single thread.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Makes this thread's shared-memory writes visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void prefetch_to_l2(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// There is a coordinate for each axis of the map, from the innermost out.
DEVICE void tma_load(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[4]) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}
DEVICE void tma_load(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(destination),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}
DEVICE void tma_load_im2col(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[4],
                            const u16 (&offsets)[2]) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(destination),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(offsets[0]), "h"(offsets[1])
      : "memory");
}
DEVICE void tma_load_im2col(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[5],
                            const u16 (&offsets)[3]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(destination),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(offsets[0]),
      "h"(offsets[1]), "h"(offsets[2])
      : "memory");
}
DEVICE void tma_store(u32 source, const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(source),
               "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}
DEVICE void tma_store(u32 source, const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(source),
               "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once all but the last PENDING groups have read their shared memory.
template <int PENDING>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void stmatrix_x4_transposed(u32 row, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// ---- Clusters (sm_90) ----

// Publishes this thread's writes to its block's shared memory, and only those: a full release would wait on L2.
DEVICE void cluster_arrive() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;" ::
                   : "memory");
}
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

// If `wanted`, reads 16 bytes at `address` in the shared memory of block `rank` of this cluster.
template <class T>
DEVICE void load_from_rank(T (&values)[4], u32 address, int rank, bool wanted) {
  u32(&v)[4] = reinterpret_cast<u32(&)[4]>(values);
  asm volatile(
      "{ .reg .u32 a; .reg .pred p; setp.ne.b32 p, %6, 0; mapa.shared::cluster.u32 a, %4, %5;"
      " @p ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [a]; }"
      : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])
      : "r"(address), "r"(rank), "r"(int(wanted))
      : "memory");
}

// ---- Warpgroup matrix instructions (sm_90a) ----

// A whole warpgroup gives registers back to its block, or waits until it can take more.
template <int COUNT>
DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// d = a * b, plus d if `accumulate`, for a 64 x N tile and a K of 32 bytes. The operand list grows with N, so
// gemm/sm90/wgmma_ptx.py prints each width. Operands are K-major; a 16-bit one may be transposed, and is then MN-major.
template <class A, class B, int N, bool A_TRANSPOSED, bool B_TRANSPOSED, class Accumulator>
DEVICE void wgmma(Accumulator (&d)[N / 2], u64 a, u64 b, bool accumulate);

// d += a * b. Each warp holds its 16 rows of `a` as it would for mma.sync. The wait must come in the same pass of any
// loop: ptxas 13.0 takes those registers to be free once the loop repeats, and gives no warning.
template <class A, class B, int N, bool B_TRANSPOSED, class Accumulator>
DEVICE void wgmma_from_registers(Accumulator (&d)[N / 2], const u32 (&a)[4], u64 b);

}  // namespace ptx
