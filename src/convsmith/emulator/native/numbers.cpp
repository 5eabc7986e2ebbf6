// Conversions to and from float16, bfloat16, float8 and TF32.
#include <cmath>

#include "machine.hpp"

namespace emulator {
namespace {

// `top` is the greatest code that is a number: infinity, where the format has one.
struct FloatFormat {
  int bits, fraction_bits, bias, top;
  int sign() const { return 1 << (bits - 1); }
};
constexpr FloatFormat FLOAT_FORMATS[] = {{16, 10, 15, 0x7c00}, {16, 7, 127, 0x7f80}, {8, 3, 7, 0x7e}};

std::vector<float> all_values(const FloatFormat& format) {
  std::vector<float> values(1 << format.bits);
  for (int bits = 0; bits < format.sign(); ++bits) {
    const int one = 1 << format.fraction_bits, exponent = bits / one, fraction = bits % one;
    const float finite =
        std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - format.bias - format.fraction_bits);
    values[bits] = bits > format.top ? NAN : bits == format.top && !fraction ? INFINITY : finite;
    values[bits | format.sign()] = -values[bits];
  }
  return values;
}
const std::vector<float> FLOAT_VALUES[] = {all_values(FLOAT_FORMATS[0]), all_values(FLOAT_FORMATS[1]),
                                           all_values(FLOAT_FORMATS[2])};

// Reads the low bits of a word.
inline float widened(u32 bits, EmulatedType type) {
  switch (type) {
    case EmulatedType::tf32:
      return __builtin_bit_cast(float, bits & 0xffffe000);
    case EmulatedType::i8:
      return static_cast<signed char>(bits);
    case EmulatedType::u8:
      return u8(bits);
    case EmulatedType::e4m3:
      return FLOAT_VALUES[int(type)][u8(bits)];
    default:
      return FLOAT_VALUES[int(type)][u16(bits)];
  }
}

}  // namespace
}  // namespace emulator

using namespace emulator;

float emulated_upcast(unsigned bits, EmulatedType type) { return widened(bits, type); }

// Counts the value in units of its last place; a carry out of the fraction then raises the exponent by itself.
unsigned short emulated_downcast(float value, EmulatedType type) {
  const FloatFormat& format = FLOAT_FORMATS[int(type)];
  if (std::isnan(value)) return format.sign() - 1;
  const u16 sign = std::signbit(value) * format.sign();
  if (std::isinf(value)) return sign | format.top;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const i64 units = std::llrint(std::ldexp(std::fabs(double(value)), format.fraction_bits - exponent));
  return sign | std::min<i64>((i64(exponent + format.bias - 1) << format.fraction_bits) + units, format.top);
}

unsigned emulated_to_tf32(unsigned bits) {
  if (std::isnan(__builtin_bit_cast(float, bits))) return 0x7fffe000;
  return (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}
