// Holds the float32 exponentials and tanh of one instruction set to their bounds, on every float in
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

/// A maximum of this size is subtracted first, and 88 below a maximum nothing is left.
constexpr float kLimit = core::Constants<float>::kExactFrom;
constexpr float kReach = kLimit + 88;

struct Worst {
  double error = 0;
  float at = 0;

  void add(double found, float x) {
    if (!(found <= error)) *this = {found, x};
  }
};

/// What the terms of a sum are multiplied by.
template <class Vector>
double gain() {
  if constexpr (core::HasExpTable<Vector>) {
    using Table = core::ExpTable<Vector::kTableSize>;
    return double{Table::kGainHi} + Table::kGainLo;
  }
  return 1;
}

struct Errors {
  Worst exp;
  Worst term;
  Worst coarse;
  Worst plain;
  Worst tanh;
};

void check(const V& x, Errors& worst) {
  // The shift only changes the result's exponent, so any that keeps it in range will do.
  const core::Shift<V> shift =
      core::shift_for(minimum(V(kLimit - 0.1F), maximum(V(0.1F - kLimit), x + V(20))));
  const V e = core::scaled_exp(x, shift.rounder, shift.floor);
  const V term = core::term_of(x, shift.rounder, shift.floor);
  const V coarse = core::coarse_exp(x, shift.rounder, shift.floor);
  const V plain = core::plain_exp(x);
  const V t = core::hyperbolic_tangent(x);
  for (int i = 0; i < V::kSize; ++i) {
    using C = core::Constants<float>;
    const double input = x.lane(i);
    const auto power = static_cast<int>(C::kRounder + C::kBias - shift.rounder.lane(i));
    const double exact = std::ldexp(std::exp(input), -power);
    if (exact > 1e-37 && input < kLimit) {
      worst.exp.add(std::abs(e.lane(i) / exact - 1) * 0x1p24, x.lane(i));
      worst.term.add(std::abs(term.lane(i) / (gain<V>() * exact) - 1) * 0x1p24, x.lane(i));
      worst.coarse.add(std::abs(coarse.lane(i) / exact - 1), x.lane(i));
    }
    if (input > -85 && input < 88) {
      worst.plain.add(std::abs(plain.lane(i) / std::exp(input) - 1) * 0x1p24, x.lane(i));
    }
    if (std::abs(input) < 1e-37) continue;
    const double tanh = std::tanh(input);
    worst.tanh.add(std::ldexp(std::abs(t.lane(i) - tanh), 23 - std::ilogb(tanh)), x.lane(i));
  }
}

bool check_all(std::uint32_t step) {
  const KernelFloatMode mode;
  Errors worst;
  for (std::uint32_t bits = 0; bits <= core::bits_as<std::uint32_t>(kReach);) {
    V x(0);
    for (int i = 0; i < V::kSize; ++i, bits += step) x.set_lane(i, core::bits_as<float>(bits));
    check(x, worst);
    check(-x, worst);
  }
  std::printf(
      "At worst, exp is off by %.3f u, a term by %.3f u, a coarse one by %.2e, and tanh by %.3f "
      "ULP\n",
      worst.exp.error, worst.term.error, worst.coarse.error, worst.tanh.error);
  std::printf("That is at %a, %a, %a and %a\n", worst.exp.at, worst.term.at, worst.coarse.at,
              worst.tanh.at);
  std::printf("The exp of a log-probability is off by %.3f u, at %a\n", worst.plain.error,
              worst.plain.at);
  // Softmax has 4 ULP for a term's error twice, in itself and in the sum, and for two roundings.
  return worst.exp.error <= 1.5 && worst.term.error <= 1.5 && worst.coarse.error <= 9e-5 &&
         worst.plain.error <= 2.2 && worst.tanh.error <= 3;
}

}  // namespace
}  // namespace softlane::cpu::SOFTLANE_ISA

int main(int count, char** arguments) {
  const auto step = count > 1 ? static_cast<std::uint32_t>(std::stoul(arguments[1])) : 1;
  return softlane::cpu::SOFTLANE_ISA::check_all(step) ? 0 : 1;
}
