// Stands in for ptx.cuh: the same functions, each a call into the runtime. Using an instruction that the target lacks
// fails to compile, as it would under ptxas.

namespace ptx {

inline char* shared_memory() { return emulated_shared_memory(); }
inline u32 shared_address(const void* pointer) { return emulated_shared_address(pointer); }
inline void sync_block() { emulated_sync_block(); }
inline void sync_warp() { emulated_sync_warp(); }
inline int shuffle(int value, int lane) { return emulated_shuffle(value, lane); }
inline void barrier_sync(int id, int threads) { emulated_barrier(id, threads, true); }
inline void barrier_arrive(int id, int threads) { emulated_barrier(id, threads, false); }
template <class T>
inline void pin_register(T&) {}
template <class T>
inline T* pinned(T* pointer) {
  return pointer;
}
template <class T>
inline T* pinned_global(T* pointer) {
  return pointer;
}

inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
inline f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
inline i32 fma(i32 a, i32 b, i32 c) { return u32(a) * u32(b) + u32(c); }
inline i32 abs(i32 x) { return x < 0 ? -u32(x) : x; }
#define LIBM(NAME, BUILTIN)                                    \
  inline f32 NAME(f32 x) { return __builtin_##BUILTIN##f(x); } \
  inline f64 NAME(f64 x) { return __builtin_##BUILTIN(x); }
LIBM(exp, exp)
LIBM(exp2, exp2)
LIBM(expm1, expm1)
LIBM(log1p, log1p)
LIBM(tanh, tanh)
LIBM(erf, erf)
LIBM(sqrt, sqrt)
LIBM(abs, fabs)
LIBM(round, rint)
LIBM(floor, floor)
LIBM(log, log)
LIBM(sin, sin)
LIBM(cos, cos)
LIBM(tan, tan)
LIBM(asin, asin)
LIBM(acos, acos)
LIBM(atan, atan)
LIBM(sinh, sinh)
LIBM(cosh, cosh)
LIBM(asinh, asinh)
LIBM(acosh, acosh)
LIBM(atanh, atanh)
#undef LIBM
inline f32 atan2(f32 y, f32 x) { return __builtin_atan2f(y, x); }
inline f64 atan2(f64 y, f64 x) { return __builtin_atan2(y, x); }
inline f32 pow(f32 x, f32 y) { return __builtin_powf(x, y); }
inline f64 pow(f64 x, f64 y) { return __builtin_pow(x, y); }
inline f32 fmod(f32 x, f32 y) { return __builtin_fmodf(x, y); }
inline f64 fmod(f64 x, f64 y) { return __builtin_fmod(x, y); }
template <class T>
inline T rsqrt(T x) {
  return 1 / sqrt(x);
}
inline i32 truncate(f32 x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : i32(x < -0x1p31f ? -0x1p31f : x); }
inline i64 truncate(f64 x) { return x >= 0x1p63 ? ~0ull >> 1 : i64(x > -0x1p63 ? x : -0x1p63); }
inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(u8((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8)) << 8 * i;
  return result;
}
inline f32 rough_tanh(f32 x) { return tanh(x); }
template <class T>
inline T reciprocal(T x) {
  return 1 / x;
}
template <class T>
inline T maximum(T a, T b) {
  return a != a || b != b ? a + b : a > b ? a : b;
}
template <class T>
inline T minimum(T a, T b) {
  return a != a || b != b ? a + b : a < b ? a : b;
}

template <class T>
constexpr EmulatedType TYPE = is_same_v<T, f16>    ? EmulatedType::f16
                              : is_same_v<T, bf16> ? EmulatedType::bf16
                              : is_same_v<T, e4m3> ? EmulatedType::e4m3
                              : is_same_v<T, i8>   ? EmulatedType::i8
                              : is_same_v<T, u8>   ? EmulatedType::u8
                                                   : EmulatedType::tf32;

inline i32 nearest(i32 x) { return x; }
inline i32 nearest(f64 x) { return x != x ? 0 : i32(round(minimum(maximum(x, -0x1p31), 0x1p31 - 1))); }
inline i32 nearest(f32 x) { return nearest(f64(x)); }
template <class T>
inline u32 saturate_pair(i32 low, i32 high, u32 above) {
  constexpr i32 LEAST = is_same_v<T, i8> ? -128 : 0;
  const auto byte = [](i32 x) { return u8(minimum(maximum(x, LEAST), LEAST + 255)); };
  return byte(low) | byte(high) << 8 | above << 16;
}
inline i32 opaque(i32 byte) { return byte; }
template <class T>
inline i32 extract(u32 word, int byte) {
  return T(word >> 8 * byte);
}

inline f32 to_f32(f16 x) { return emulated_upcast(x.bits, TYPE<f16>); }
inline f32 to_f32(bf16 x) { return emulated_upcast(x.bits, TYPE<bf16>); }
template <class T>
inline u32 downcast_pair(f32 low, f32 high) {
  return emulated_downcast(low, TYPE<T>) | u32(emulated_downcast(high, TYPE<T>)) << 8 * sizeof(T);
}
inline u32 e4m3_to_f16(u16 pair) {
  return downcast_pair<f16>(emulated_upcast(pair, TYPE<e4m3>), emulated_upcast(pair >> 8, TYPE<e4m3>));
}
inline u32 tf32_remainder(u32 bits) {
  const f32 x = __builtin_bit_cast(f32, bits), missed = x - emulated_upcast(bits, TYPE<tf32>);
  const u32 rounded = (missed == missed ? __builtin_bit_cast(u32, missed) : 0x7fffffff) + 0x1000;
  return __builtin_bit_cast(u32, fma(x, 0x1p-48f, __builtin_bit_cast(f32, rounded)));
}

#define NEEDS(FEATURE) HAS_##FEATURE inline

NEEDS(MMA) void ldmatrix_x4(u32 (&r)[4], u32 row) { emulated_ldmatrix(r, row, false); }
NEEDS(MMA) void ldmatrix_x4_transposed(u32 (&r)[4], u32 row) { emulated_ldmatrix(r, row, true); }
NEEDS(MMA_K16) u32 to_tf32(u32 bits) { return emulated_to_tf32(bits); }

template <class A, class B, class Accumulator>
constexpr EmulatedTypes TYPES = {TYPE<A>, TYPE<B>,
                                 is_same_v<Accumulator, i32>   ? EmulatedType::i32
                                 : is_same_v<Accumulator, u32> ? EmulatedType::f16
                                                               : EmulatedType::f32};
NEEDS(MMA_FP8) void need_float8() { asm(""); }

template <class A = f16, class B = A, class Accumulator, int COUNT>
NEEDS(MMA)
void mma_16_bytes(Accumulator (&d)[COUNT], u32 a0, u32 a1, u32 b) {
  const u32 a[] = {a0, a1};
  emulated_mma(d, a, &b, 16, TYPES<A, B, Accumulator>);
}
template <class A, class B = A, class Accumulator, int COUNT>
NEEDS(MMA_K16)
void mma_32_bytes(Accumulator (&d)[COUNT], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same_v<A, e4m3>) need_float8();
  const u32 b[] = {b0, b1};
  emulated_mma(d, a, b, 32, TYPES<A, B, Accumulator>);
}

template <int BYTES, bool THROUGH_L1 = false>
NEEDS(CP_ASYNC)
void cp_async(u32 destination, const void* source, bool inside) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
  emulated_cp_async(destination, source, BYTES, inside);
}
NEEDS(CP_ASYNC) void cp_async_commit() { emulated_cp_async_commit(); }
template <int PENDING>
NEEDS(CP_ASYNC)
void cp_async_wait() {
  emulated_cp_async_wait(PENDING);
}

NEEDS(PDL) void launch_dependents() {}
NEEDS(PDL) void grid_dependency_wait() { emulated_grid_dependency_wait(); }

NEEDS(TMA) void mbarrier_init(u32 barrier, int arrivals) { emulated_mbarrier_init(barrier, arrivals); }
NEEDS(TMA) void mbarrier_arrive(u32 barrier) { emulated_mbarrier_arrive(barrier, 0); }
NEEDS(TMA) void mbarrier_arrive_expecting(u32 barrier, int bytes) { emulated_mbarrier_arrive(barrier, bytes); }
NEEDS(TMA) void mbarrier_wait(u32 barrier, u32 parity) { emulated_mbarrier_wait(barrier, parity); }

NEEDS(TMA) bool elect_one() { return emulated_elect_one(); }
NEEDS(TMA) void fence_async_proxy() { emulated_fence_async_proxy(); }
NEEDS(TMA) void prefetch_map(const TensorMap&) {}
NEEDS(L2_PREFETCH) void prefetch_to_l2(const void* source, u32 bytes) { emulated_prefetch(source, bytes); }
template <int RANK>
NEEDS(TMA)
void tma_load(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[RANK]) {
  emulated_tma_load(destination, &map, barrier, RANK, at, nullptr);
}
template <int RANK>
NEEDS(TMA)
void tma_load_im2col(u32 destination, const TensorMap& map, u32 barrier, const int (&at)[RANK],
                     const u16 (&offsets)[RANK - 2]) {
  int widened[RANK - 2];
  for (int axis = 0; axis < RANK - 2; ++axis) widened[axis] = offsets[axis];
  emulated_tma_load(destination, &map, barrier, RANK, at, widened);
}
template <int RANK>
NEEDS(TMA)
void tma_store(u32 source, const TensorMap& map, const int (&at)[RANK]) {
  emulated_tma_store(source, &map, RANK, at);
}
NEEDS(TMA) void tma_store_commit() { emulated_tma_store_commit(); }
template <int PENDING>
NEEDS(TMA)
void tma_store_wait() {
  emulated_tma_store_wait(PENDING);
}
NEEDS(TMA) void stmatrix_x4_transposed(u32 row, const u32 (&r)[4]) { emulated_stmatrix_transposed(row, r); }

NEEDS(CLUSTERS) void cluster_arrive() { emulated_cluster_arrive(true); }
NEEDS(CLUSTERS) void cluster_arrive_relaxed() { emulated_cluster_arrive(false); }
NEEDS(CLUSTERS) void cluster_wait() { emulated_cluster_wait(); }
template <class T>
NEEDS(CLUSTERS)
void load_from_rank(T (&v)[4], u32 address, int rank, bool wanted) {
  if (wanted) emulated_load_from_rank(v, address, rank);
}

template <int COUNT>
NEEDS(WGMMA)
void lower_registers() {
  static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256, "setmaxnreg takes a multiple of 8 from 24 to 256");
}
template <int COUNT>
NEEDS(WGMMA)
void raise_registers() {
  lower_registers<COUNT>();
}
NEEDS(WGMMA) void wgmma_fence() { emulated_wgmma_fence(); }
NEEDS(WGMMA) void wgmma_commit() { emulated_wgmma_commit(); }
template <int PENDING>
NEEDS(WGMMA)
void wgmma_wait() {
  emulated_wgmma_wait(PENDING);
}
template <class A, class B, int N, bool A_TRANSPOSED, bool B_TRANSPOSED, class Accumulator>
NEEDS(WGMMA)
void wgmma(Accumulator (&d)[N / 2], u64 a, u64 b, bool accumulate) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "wgmma's N is a multiple of 8 up to 256");
  static_assert(sizeof(A) == 2 || !(A_TRANSPOSED || B_TRANSPOSED), "wgmma transposes only 16-bit operands");
  emulated_wgmma(d, N, nullptr, a, b, accumulate, TYPES<A, B, Accumulator>, A_TRANSPOSED, B_TRANSPOSED);
}
template <class A, class B, int N, bool B_TRANSPOSED, class Accumulator>
NEEDS(WGMMA)
void wgmma_from_registers(Accumulator (&d)[N / 2], const u32 (&a)[4], u64 b) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "wgmma's N is a multiple of 8 up to 256");
  emulated_wgmma(d, N, a, 0, b, true, TYPES<A, B, Accumulator>, false, B_TRANSPOSED);
}

#undef NEEDS

}  // namespace ptx
