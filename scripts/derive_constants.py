"""Derives the constants of exp, log1p and tanh, and prints src/core/constants.h."""

from collections.abc import Callable
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Real = type[np.float32] | type[np.float64]
Function = Callable[[Any], Any]

HEADER = """\
// Written by scripts/derive_constants.py. Edit that script, not this file.
#pragma once

#include "core/lanes.h"

namespace softlane::core {

template <class Real>
struct Constants;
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

    def literal(value: Any) -> str:
        mantissa, exponent = float(real(float(value))).hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{'F' if name == 'float' else ''}"

    def polynomial(function: str, terms: list[float]) -> str:
        steps = "".join(f"    p = mul_add(p, x, V({literal(c)}));\n" for c in terms[-2::-1])
        return (
            f"  template <class V>\n  SOFTLANE_INLINE static V {function}(const V& x) {{\n"
            f"    V p({literal(terms[-1])});\n{steps}    return p;\n  }}\n"
        )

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
        f"  /// {note}\n  static constexpr {name} {key} = {literal(value)};\n"
        for key, value, note in values
    )
    return (
        f"template <>\nstruct Constants<{name}> {{\n{fields}\n"
        f"  /// exp(x) = 1 + x + x^2 exp_tail(x) for |x| <= ln(2) / 2, "
        f"to {exp_error / unit:.3f} u.\n{polynomial('exp_tail', exp_poly)}\n"
        f"  /// 2 atanh(s) = 2 s + s x atanh_tail(x) for x = s^2 < 0.0295, "
        f"to {log_error / unit:.3f} u.\n{polynomial('atanh_tail', log_poly)}{tanh}}};\n"
    )


def main() -> None:
    """Prints the header."""
    print(HEADER)
    print(describe(np.float32, "float", exp_terms=5, log_terms=3, exact_from=256, tanh_terms=7))
    print(describe(np.float64, "double", exp_terms=10, log_terms=7, exact_from=2048))
    print("}  // namespace softlane::core")


if __name__ == "__main__":
    main()
