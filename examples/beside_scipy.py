"""Prints softlane's speed and error beside SciPy's, on logits the size of GPT-2's vocabulary."""

import functools
import timeit

import numpy as np
import scipy.special

import softlane.special


def main() -> None:
    """The two take turns on one input. Errors are against SciPy in float64."""
    x = 3 * np.random.default_rng(0).standard_normal((128, 50257), np.float32)
    print(f"\n{x.shape[0]} x {x.shape[1]} float32 logits (SciPy uses one thread)")
    print(f"{'':12}{'softlane':>22}{'SciPy':>22}{'speed-up':>10}")
    for name in ("softmax", "log_softmax", "logsumexp"):
        exact = getattr(scipy.special, name)(x.astype(np.float64), -1)
        ulp = np.spacing(np.abs(exact).astype(np.float32))
        calls = [
            functools.partial(getattr(m, name), x, -1) for m in (softlane.special, scipy.special)
        ]
        errors = [np.max(np.abs(call() - exact) / ulp) for call in calls]
        seconds = np.median(
            [[timeit.timeit(c, number=1) for c in calls] for _ in range(15)], axis=0
        )
        cells = [f"{t * 1e3:8.1f} ms {e:6.1f} ULP" for t, e in zip(seconds, errors, strict=True)]
        print(f"{name:12}{''.join(cells)}{seconds[1] / seconds[0]:9.1f}x")


if __name__ == "__main__":
    main()
