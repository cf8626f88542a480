// IEEE half precision, bfloat16 and e4m3, for compilers that have no such types.
#include <array>
#include <cmath>

#include "runtime.h"

namespace emulator {
namespace {

const auto half_values = [] {
  std::array<float, 1 << 16> values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                            : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                           : std::ldexp(float(fraction), -24);
    values[bits] = bits >> 15 ? -magnitude : magnitude;
  }
  return values;
}();

}  // namespace

float half_to_float(unsigned short bits) { return half_values[bits]; }

float bfloat16_to_float(unsigned short bits) {
  const unsigned wide = unsigned(bits) << 16;
  float value;
  __builtin_memcpy(&value, &wide, sizeof value);
  return value;
}

float float8_to_float(unsigned char bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  return 256 * half_values[(bits & 0x80) << 8 | (bits & 0x7f) << 7];
}

unsigned char float_to_float8(float value) {
  if (std::isnan(value)) return 0x7f;
  const unsigned sign = std::signbit(value) ? 0x80 : 0;
  const float magnitude = std::fmin(std::fabs(value), 448.f);
  if (magnitude < 0x1p-6f) return sign | unsigned(std::rint(magnitude * 0x1p9f));
  const unsigned bits = __builtin_bit_cast(unsigned, magnitude) - ((127 - 7) << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

unsigned short float_to_bfloat16(float value) {
  unsigned bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned short float_to_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | unsigned(std::rint(magnitude * 0x1p24f));
  const unsigned bits = __builtin_bit_cast(unsigned, magnitude) - ((127 - 15) << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;  // to nearest, ties to even
}

}  // namespace emulator
