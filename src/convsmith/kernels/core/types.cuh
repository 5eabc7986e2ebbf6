// The plain types that kernels, their parameters and the PTX layer have in common.
//
// Every kernel is a function template `kernel_main<Config>`, and the host generates its Config. Each header lists the
// members of Config and of Config::Params that it introduces, as this one does.
//
// Config:
//   THREADS: the threads of a block.
//   Params: the kernel's one argument, a struct.
//   Count: `int`, or `i64` if a count of pixels or elements may reach 2^30.
//   Offset: `int`, or `i64` if an offset into an array, in elements, may not fit 32 bits.

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

// These three are storage types. They are converted to f32 before any arithmetic outside the tensor cores.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
// float32 as tensor cores read it, without its last 13 bits. The type only selects their instructions.
struct tf32;

// The opaque descriptor (CUtensorMap) through which the tensor memory accelerator, TMA, addresses an array.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The math mode of a kernel on tensor cores. It is the `precision` argument of a call.
enum class Precision { full, tf32, tf32x3, half };

// NVRTC comes without the standard library, so these stand in for <type_traits>.
template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <bool CONDITION, class Yes, class No>
struct Conditional {
  using Type = Yes;
};
template <class Yes, class No>
struct Conditional<false, Yes, No> {
  using Type = No;
};
template <bool CONDITION, class Yes, class No>
using conditional_t = typename Conditional<CONDITION, Yes, No>::Type;

template <class T>
using make_unsigned_t = conditional_t<sizeof(T) == 4, u32, u64>;

template <class T>
constexpr bool is_storage_float = is_same_v<T, f16> || is_same_v<T, bf16> || is_same_v<T, e4m3>;
template <class T>
constexpr bool is_byte_integer = is_same_v<T, i8> || is_same_v<T, u8>;
template <class T>
constexpr bool is_integer = !is_storage_float<T> && !is_same_v<T, f32> && !is_same_v<T, f64>;

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } bits{from};
  return bits.to;
}

// An integer that a generic lambda can use as a compile-time constant.
template <int VALUE_>
struct Constant {
  static constexpr int VALUE = VALUE_;
};

// A loop that is always unrolled. NVRTC ignores `#pragma unroll` where the body seems large.
template <int END, int FIRST = 0, class Visit>
DEVICE void unrolled(Visit visit) {
  if constexpr (FIRST < END) {
    visit(Constant<FIRST>{});
    unrolled<END, FIRST + 1>(visit);
  }
}

// For indices and sizes. Values that may be NaN use ptx::minimum and ptx::maximum.
namespace math {
template <class T>
DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
DEVICE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
}  // namespace math

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }
