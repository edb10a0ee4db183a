"""Times `softlane.special.logsumexp` with factors beside SciPy's, and compares their errors."""

import argparse
import functools
import itertools

import numpy as np
import scipy.special

import softlane
import softlane.special
from benchmarks.timing import median_seconds

CASES = (((2000, 2000), 1), ((2000, 2000), 0), ((256, 1000), 1), ((65536, 10), 1), ((10**6,), 0))


def main() -> None:
    """Prints softlane's speed over SciPy's, and each one's largest error in ULP."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    for dtype, (shape, axis) in itertools.product((np.float64, np.float32), CASES):
        a, b = (3 * rng.standard_normal(shape) + 10).astype(dtype), rng.random(shape).astype(dtype)
        exact = np.log((b * np.exp(a.astype(np.longdouble))).sum(axis))
        calls = {
            module: functools.partial(module.logsumexp, a, axis, b)
            for module in (softlane.special, scipy.special)
        }
        errors = [
            np.max(abs(f() - exact) / np.spacing(exact.astype(dtype))) for f in calls.values()
        ]
        ours, theirs = median_seconds(dict(calls), rounds, softlane.get_num_threads()).values()
        print(
            f"{dtype.__name__} {shape!s:14} axis {axis}: {ours * 1e3:7.2f} ms, "
            f"{theirs / ours:5.1f}x SciPy; off by {errors[0]:.2f} ULP, and SciPy by {errors[1]:.2f}"
        )


if __name__ == "__main__":
    main()
