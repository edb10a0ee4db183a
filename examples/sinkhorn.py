"""Optimal transport by Sinkhorn's iterations in the log domain, beside the library POT's."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ot

import softlane as sl


def sinkhorn(a: Any, b: Any, cost: Any, epsilon: float, steps: int) -> Any:
    """Returns the plan that moves the masses `a` onto `b`, with an entropy of weight `epsilon`."""
    u = np.zeros_like(a)
    for _ in range(steps):
        v = np.log(b) - sl.logsumexp(cost, 0, scale=-1 / epsilon, bias=u[:, None])
        u = np.log(a) - sl.logsumexp(cost, 1, scale=-1 / epsilon, bias=v)
    return np.exp(u[:, None] + v - cost / epsilon)


def main() -> None:
    """The two take turns on two clouds of points."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    cost = ot.dist(*np.random.default_rng(0).random((2, flags.points, 2)))
    mass = np.full(flags.points, 1 / flags.points)
    solvers: dict[str, Callable[[], Any]] = {
        "softlane": lambda: sinkhorn(mass, mass, cost, 0.01, flags.steps),
        "POT": lambda: ot.bregman.sinkhorn_log(
            mass, mass, cost, 0.01, numItermax=flags.steps, stopThr=0, warn=False
        ),
    }
    plans, seconds = {}, np.empty((flags.rounds, 2))
    for turn in range(flags.rounds):
        for i, (name, solve) in enumerate(solvers.items()):
            start = time.perf_counter()
            plans[name] = solve()
            seconds[turn, i] = time.perf_counter() - start
    ours, theirs = np.median(seconds, axis=0)
    print(f"softlane {ours:.3f} s, POT {theirs:.3f} s: {theirs / ours:.1f} times as fast")
    print(f"The plans differ by {np.abs(plans['softlane'] - plans['POT']).sum():.1e} in all.")


if __name__ == "__main__":
    main()
