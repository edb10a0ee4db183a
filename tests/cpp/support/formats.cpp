#include "support/formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace softlane::test {
namespace {

struct Format {
  int fraction_bits;
  int max_exponent;
};

Format format_of(DType dtype) {
  constexpr std::array<Format, 4> kFormats = {{{10, 15}, {7, 127}, {23, 127}, {52, 1023}}};
  return kFormats.at(static_cast<std::size_t>(dtype));
}

/// x * 2^power. The library's ldexp is slow, and seldom needed.
double scale(double x, int power) {
  if (power < -1022) return std::ldexp(x, power);
  return x * std::bit_cast<double>(static_cast<std::uint64_t>(power + 1023) << 52U);
}

int exponent_of(Format format, double x) {
  const int field = static_cast<int>(std::bit_cast<std::uint64_t>(std::abs(x)) >> 52U);
  return std::clamp(field - 1023, 1 - format.max_exponent, format.max_exponent);
}

std::uint16_t encode_half(Format format, double x) {
  const int one = 1 << format.fraction_bits;
  const int infinity = (2 * format.max_exponent + 1) * one;
  const int exponent = exponent_of(format, x);
  const double steps = std::nearbyint(scale(std::abs(x), format.fraction_bits - exponent));
  const double bits =
      std::min<double>((exponent + format.max_exponent - 1) * one + steps, infinity);
  return (std::isnan(x) ? infinity + one / 2 : static_cast<int>(bits)) +
         (std::signbit(x) ? 0x8000 : 0);
}

double decode_half(Format format, int bits) {
  const int one = 1 << format.fraction_bits;
  const int field = bits % 0x8000 / one;
  const int fraction = bits % one;
  double size = scale(fraction + (field > 0 ? one : 0),
                      std::max(field, 1) - format.max_exponent - format.fraction_bits);
  if (field == 2 * format.max_exponent + 1) size = fraction == 0 ? HUGE_VAL : std::nan("");
  return bits >= 0x8000 ? -size : size;
}

template <class T>
T read(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof(T));
  return value;
}

}  // namespace

double largest(DType dtype) {
  const Format format = format_of(dtype);
  return scale(2 - scale(1, -format.fraction_bits), format.max_exponent);
}

double ulp(DType dtype, double x) {
  const Format format = format_of(dtype);
  return scale(1, exponent_of(format, x) - format.fraction_bits);
}

void encode(DType dtype, double x, std::byte* to) {
  const auto put = [&](auto value) { std::memcpy(to, &value, sizeof(value)); };
  if (dtype == DType::kFloat64) return put(x);
  if (dtype == DType::kFloat32) return put(static_cast<float>(x));
  if (is_half(dtype)) return put(encode_half(format_of(dtype), x));
  const auto integer = static_cast<std::int64_t>(x);
  std::memcpy(to, &integer, size_of(dtype));
}

double decode(DType dtype, const std::byte* from) {
  if (dtype == DType::kInt64) return static_cast<double>(read<std::int64_t>(from));
  if (dtype == DType::kUInt8) return std::to_integer<int>(*from);
  if (dtype == DType::kFloat64) return read<double>(from);
  if (dtype == DType::kFloat32) return read<float>(from);
  return decode_half(format_of(dtype), read<std::uint16_t>(from));
}

}  // namespace softlane::test
