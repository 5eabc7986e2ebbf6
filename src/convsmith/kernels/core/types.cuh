// The plain types that kernels, their parameters and the PTX layer share.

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

// The narrow floats are storage only: they are widened before any arithmetic.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
// float32 as tensor cores read it, which is without its last 13 bits. It only names their instructions.
struct tf32;

// What the driver's encoder writes for the tensor memory accelerator (TMA).
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

template <class T>
constexpr bool is_narrow_float = same_type<T, f16> || same_type<T, bf16> || same_type<T, e4m3>;
template <class T>
constexpr bool is_byte_integer = same_type<T, i8> || same_type<T, u8>;
template <class T>
constexpr bool is_integer = !is_narrow_float<T> && !same_type<T, f32> && !same_type<T, f64>;

// What a kernel on tensor cores may leave out.
enum class Precision { full, tf32, tf32x3, half };

// A number that a generic lambda can use as a constant.
template <int VALUE_>
struct Constant {
  static constexpr int VALUE = VALUE_;
};

// A loop that is unrolled whatever its size: NVRTC gives up on the pragma where the body seems large.
template <int END, int FIRST = 0, class Visit>
DEVICE void unrolled(Visit visit) {
  if constexpr (FIRST < END) {
    visit(Constant<FIRST>{});
    unrolled<END, FIRST + 1>(visit);
  }
}

template <bool CONDITION, class Yes, class No>
struct Choice {
  using Type = Yes;
};
template <class Yes, class No>
struct Choice<false, Yes, No> {
  using Type = No;
};
template <bool CONDITION, class Yes, class No>
using Choose = typename Choice<CONDITION, Yes, No>::Type;
