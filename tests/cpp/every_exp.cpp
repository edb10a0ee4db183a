// Holds the float32 exponential and tanh of one instruction set to their bounds, on every float in
// their range, or with an argument n on every n-th.
#include <cmath>
#include <cstdio>
#include <string>

#include "core/load_step.h"
#include "cpu/float_mode.h"
#include "cpu/simd/vec.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

using V = Vec<float>;

/// From a maximum of 256 on it is subtracted first, and 88 below it nothing is left.
constexpr float kReach = 256 + 88;

struct Worst {
  double error = 0;
  float at = 0;

  void add(double found, float x) {
    if (!(found <= error)) *this = {found, x};
  }
};

void check(const V& x, Worst& of_exp, Worst& of_tanh) {
  // The shift only changes the result's exponent, so any that keeps it in range will do.
  const core::Shift<V> shift = core::shift_for(minimum(V(255), maximum(V(-255), x + V(20))));
  const V e = core::scaled_exp(x, shift.rounder, shift.floor);
  const V t = core::hyperbolic_tangent(x);
  for (int i = 0; i < V::kSize; ++i) {
    using C = core::Constants<float>;
    const double input = x.lane(i);
    const auto power = static_cast<int>(C::kRounder + C::kBias - shift.rounder.lane(i));
    const double exact = std::ldexp(std::exp(input), -power);
    if (exact > 1e-37 && input < 256)
      of_exp.add(std::abs(e.lane(i) / exact - 1) * 0x1p24, x.lane(i));
    if (std::abs(input) < 1e-37) continue;
    const double tanh = std::tanh(input);
    of_tanh.add(std::ldexp(std::abs(t.lane(i) - tanh), 23 - std::ilogb(tanh)), x.lane(i));
  }
}

bool check_all(std::uint32_t step) {
  const KernelFloatMode mode;
  Worst of_exp;
  Worst of_tanh;
  for (std::uint32_t bits = 0; bits <= core::bits_as<std::uint32_t>(kReach);) {
    V x(0);
    for (int i = 0; i < V::kSize; ++i, bits += step) x.set_lane(i, core::bits_as<float>(bits));
    check(x, of_exp, of_tanh);
    check(-x, of_exp, of_tanh);
  }
  std::printf("exp is off by up to %.3f u, at %a; tanh by up to %.3f ULP, at %a\n", of_exp.error,
              of_exp.at, of_tanh.error, of_tanh.at);
  // Softmax has 4 ULP for this error twice, in a term and in the sum, and for two roundings.
  return of_exp.error <= 1.5 && of_tanh.error <= 3;
}

}  // namespace
}  // namespace softlane::cpu::SOFTLANE_ISA

int main(int count, char** arguments) {
  const auto step = count > 1 ? static_cast<std::uint32_t>(std::stoul(arguments[1])) : 1;
  return softlane::cpu::SOFTLANE_ISA::check_all(step) ? 0 : 1;
}
