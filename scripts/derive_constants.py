"""Derives the constants of exp, log1p and tanh, and prints src/core/constants.h.

Pass its output through clang-format.
"""

from collections.abc import Callable
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Real = type[np.float32] | type[np.float64]
Function = Callable[[Any], Any]
# From a maximum of this size on, a row of floats has it subtracted.
EXACT_FROM = 192

HEADER = """\
// Written by scripts/derive_constants.py. Edit that script, not this file.
#pragma once

#include "core/lanes.h"

namespace softlane::core {

template <class Real>
struct Constants;

/// For an exponential that looks up the first bits of its fraction.
template <int kSize>
struct ExpTable;
"""


def fit(
    target: Function, weight: Function, series: list[Any], span: tuple[Any, Any], real: Real
) -> tuple[list[float], float]:
    """Returns the polynomial of least weighted maximum error, and that error.

    Lawson's iteration corrects the Taylor `series`, so doubles are enough for the solve. Each
    coefficient is rounded to `real` in turn and the later ones are fitted again to make up for it.
    """
    low, high = span
    nodes = [low + (high - low) * (1 - mp.cospi((i + 0.5) / 400)) / 2 for i in range(400)]
    weights = np.array([float(weight(x)) for x in nodes])
    scaled = np.array([float(x / high) for x in nodes])
    terms = list(series)

    def residual() -> Any:
        values = [target(x) - sum(c * x**k for k, c in enumerate(terms)) for x in nodes]
        return weights * np.array([float(value) for value in values])

    for first in range(len(terms)):
        powers = np.arange(first, len(terms))
        basis, wanted = weights[:, None] * scaled[:, None] ** powers, residual()
        emphasis = np.ones(len(nodes))
        for _ in range(200):
            root = np.sqrt(emphasis)
            step = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
            emphasis *= np.abs(basis @ step - wanted)
            emphasis /= emphasis.max()
        for power, change in zip(powers, step, strict=True):
            terms[power] += mp.mpf(float(change)) / high ** int(power)
        terms[first] = mp.mpf(float(real(float(terms[first]))))
    return [float(term) for term in terms], float(np.abs(residual()).max())


def literal(value: Any, real: Real = np.float32) -> str:
    """Returns the nearest `real`, as C++."""
    mantissa, exponent = float(real(float(value))).hex().split("p")
    return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{'F' if real is np.float32 else ''}"


def polynomial(function: str, terms: list[Any], real: Real = np.float32) -> str:
    """Returns a function that evaluates it by Horner's rule."""
    steps = "".join(f"    p = mul_add(p, x, V({literal(c, real)}));\n" for c in terms[-2::-1])
    return (
        f"  template <class V>\n  SOFTLANE_INLINE static V {function}(const V& x) {{\n"
        f"    V p({literal(terms[-1], real)});\n{steps}    return p;\n  }}\n"
    )


def describe_table(size: int) -> str:
    """Returns the specialisation of ExpTable for that many entries.

    The entries are g 2^(j / size). Of all floats g up to 1.4, it takes the one for which they are
    nearest to floats themselves, as in Gal's accurate tables.
    """
    steps = np.exp2(np.arange(size) / size)
    firsts = np.arange(1, 1.4, 2.0**-23)
    low, high = np.zeros_like(firsts), np.zeros_like(firsts)
    for step in steps:
        error = (firsts * step).astype(np.float32) / (firsts * step) - 1
        low, high = np.minimum(low, error), np.maximum(high, error)
    best = np.argmin(high - low)
    entries = (firsts[best] * steps).astype(np.float32)

    # The Taylor series, with its next two terms economised. That leaves a constant for the gain.
    reach = float(mp.ln2) / (2 * size) * 1.001
    tail = [float(np.float32(c)) for c in (1 / 2 + reach**2 / 24, 1 / 6 + reach**2 / 138)]
    r = np.linspace(-reach, reach, 2001)
    gains = np.outer(entries / steps, (1 + r + r * r * (tail[0] + tail[1] * r)) / np.exp(r))
    gain, error = (gains.max() + gains.min()) / 2, np.ptp(gains) / (gains.max() + gains.min())

    # A whole number of steps times `factor` is exact, and `factor * cofactor` is nearest to ln 2.
    most_steps = (EXACT_FROM / float(mp.ln2) + 128) * size
    factors = np.arange(1, 2**24 / most_steps, 2)
    cofactors = (float(mp.ln2) / factors).astype(np.float32)
    misses = np.abs(factors * cofactors / float(mp.ln2) - 1)
    pair = np.argmin(misses)

    def listed(values: Any) -> str:
        # Each entry's bits, less what shifting its index into the exponent field will add to them.
        indices = np.arange(size, dtype=np.uint32) * (2**23 // size)
        words = values.astype(np.float32).view(np.uint32) - (127 << 23) - indices
        return ", ".join(f"0x{word:08x}" for word in words)

    return (
        f"template <>\nstruct ExpTable<{size}> {{\n"
        f"  /// The bits of kGain 2^(j / {size}), less (127 + j / {size}) << 23.\n"
        f"  static constexpr std::uint32_t kEntries[] = {{{listed(entries)}}};\n"
        f"  static constexpr float kGainHi = {literal(gain)};\n"
        f"  static constexpr float kGainLo = {literal(gain - float(np.float32(gain)))};\n"
        f"  /// The same with a gain of 1.\n"
        f"  static constexpr std::uint32_t kPlainEntries[] = {{{listed(steps)}}};\n"
        f"  /// Their product is ln 2, to a relative {misses[pair]:.1e}. The first has few bits.\n"
        f"  static constexpr float kLn2Factor = {literal(factors[pair])};\n"
        f"  static constexpr float kLn2Cofactor = {literal(cofactors[pair])};\n\n"
        f"  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / {2 * size}. With the entries' "
        f"roundings, that is\n  /// to {error * 2**24:.3f} u.\n{polynomial('exp_tail', tail)}}};\n"
    )


def describe_coarse() -> str:
    """Returns the polynomial for results in half precision."""
    half = mp.mpf("0.5001")
    series = [mp.ln2**k / mp.factorial(k) for k in range(4)]
    terms, error = fit(lambda x: 2**x, lambda x: 2**-x, series, (-half, half), np.float32)
    # The same from 0 to 1: 2^x = sqrt(2) 2^(x - 1/2).
    shifted = np.polynomial.Polynomial(terms)(np.polynomial.Polynomial([-0.5, 1])) * np.sqrt(2)
    return (
        f"/// 2^x, to a relative {error:.1e}.\nstruct CoarseExp2 {{\n"
        f"  /// For |x| <= 1/2.\n{polynomial('around_zero', terms)}\n"
        f"  /// For x from 0 to 1.\n{polynomial('of_fraction', list(shifted.coef))}}};\n"
    )


def describe(
    real: Real, name: str, exp_terms: int, log_terms: int, exact_from: int, tanh_terms: int = 0
) -> str:
    """Returns the specialisation of Constants for one type. Only a GPU's floats need a tanh."""
    info = np.finfo(real)
    unit = 2.0 ** -(info.nmant + 1)
    # n * kLn2Hi must be exact for every n that the range reduction meets.
    largest_n = int(exact_from / mp.ln2) + info.maxexp
    bits = info.nmant + 1 - largest_n.bit_length()
    ln2_hi = mp.floor(mp.ln2 * 2**bits) / 2**bits

    reach = mp.ln2 / 2 * mp.mpf("1.001")
    exp_poly, exp_error = fit(
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        [1 / mp.factorial(k + 2) for k in range(exp_terms)],
        (-reach, reach),
        real,
    )
    log_poly, log_error = fit(
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        lambda z: z / 2,
        [mp.mpf(2) / (2 * k + 3) for k in range(log_terms)],
        (0, (3 - 2 * mp.sqrt(2)) ** 2 * mp.mpf("1.001")),
        real,
    )
    tanh = ""
    if tanh_terms > 0:
        tanh_poly, tanh_error = fit(
            lambda z: (mp.tanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / mp.tanh(mp.sqrt(z)),
            mp.taylor(mp.tanh, 0, 2 * tanh_terms + 1)[3::2],
            (0, mp.mpf(1)),
            real,
        )
        tanh = (
            f"\n  /// tanh(y) = y + y x tanh_tail(x) for x = y^2 < 1, "
            f"to {tanh_error / unit:.3f} u.\n{polynomial('tanh_tail', tanh_poly)}"
        )
    values = [
        ("kLargest", info.max, "the largest finite value"),
        ("kBias", info.maxexp - 1, "of the exponent field"),
        ("kRounder", 1.5 * 2**info.nmant, "adding it rounds to an integer"),
        ("kExactFrom", exact_from, "from this |max| up, x - max is exact"),
        ("kLog2E", 1 / mp.ln2, "1 / ln 2"),
        ("kLn2Hi", ln2_hi, f"the first {bits} bits of ln 2"),
        ("kLn2Lo", mp.ln2 - ln2_hi, "the rest of ln 2"),
        ("kSqrt2", mp.sqrt(2), "the square root of 2"),
    ]
    fields = "".join(
        f"  /// {note}\n  static constexpr {name} {key} = {literal(value, real)};\n"
        for key, value, note in values
    )
    return (
        f"template <>\nstruct Constants<{name}> {{\n{fields}\n"
        f"  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 2, "
        f"to {exp_error / unit:.3f} u.\n{polynomial('exp_tail', exp_poly, real)}\n"
        f"  /// 2 atanh(s) = 2 s + s x atanh_tail(x) for x = s^2 < 0.0295, "
        f"to {log_error / unit:.3f} u.\n{polynomial('atanh_tail', log_poly, real)}{tanh}}};\n"
    )


def main() -> None:
    """Prints the header."""
    print(HEADER)
    print(
        describe(np.float32, "float", exp_terms=5, log_terms=3, exact_from=EXACT_FROM, tanh_terms=7)
    )
    print(describe(np.float64, "double", exp_terms=10, log_terms=7, exact_from=2048))
    print(describe_table(8), describe_table(16), describe_coarse(), sep="\n")
    print("}  // namespace softlane::core")


if __name__ == "__main__":
    main()
