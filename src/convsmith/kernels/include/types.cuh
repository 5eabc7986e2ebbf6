// The plain types that kernels, their parameters and the PTX layer share.

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;

// The 16-bit types are storage only: they are widened before any arithmetic.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// What the driver's encoder writes for the tensor memory accelerator (TMA).
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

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
