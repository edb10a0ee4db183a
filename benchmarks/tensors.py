"""Times the tensor library beside PyTorch's: a training step, and ops on large tensors."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import softlane as sl
from benchmarks.timing import median_seconds

# In `x` and `y` of the chosen size, and their views `rows` (1000 wide) and `short` (10 wide).
EXPRESSIONS = (
    "x + y",
    "x * 2",
    "x / y",
    "x > y",
    "x.relu()",
    "x.exp()",
    "y.log()",
    "x.add_(y, alpha=1e-9)",
    "rows + rows[0]",
    "rows.T.contiguous()",
    "x.sum()",
    "x.mean()",
    "x.max()",
    "x.argmax()",
    "rows.sum(0)",
    "rows.sum(1)",
    "rows.max(0)",
    "rows.max(1)",
    "short.sum(0)",
    "short.sum(1)",
    "short.argmax(1)",
)


def training_step(library: Any, optimizer_name: str) -> Callable[[], object]:
    """Returns one step of the digits example's network, on a batch of 64."""
    nn, rng = library.nn, np.random.default_rng(0)
    x = library.tensor(rng.random((64, 64), np.float32))
    y = library.tensor(rng.integers(10, size=64))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    criterion = nn.CrossEntropyLoss()
    optimizer = getattr(library.optim, optimizer_name)(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    return step


def expression_call(library: Any, expression: str, size: int, dtype: str) -> Callable[[], Any]:
    """Returns a call that evaluates one of EXPRESSIONS."""
    rng, kind = np.random.default_rng(0), getattr(library, dtype)
    x = library.tensor(rng.standard_normal(size, np.float32), dtype=kind)
    y = library.tensor(0.5 + rng.random(size, np.float32), dtype=kind)
    names = {"x": x, "y": y, "rows": x.view(-1, 1000), "short": x.view(-1, 10)}
    call: Callable[[], Any] = eval(f"lambda: {expression}", names)
    return call


def import_seconds(module: str, rounds: int) -> float:
    """Returns the median time of a new interpreter that only imports the module."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(name: str, own: float, theirs: float) -> None:
    """Prints one row."""
    print(
        f"{name:34} {own * 1e3:10.3f} ms {theirs * 1e3:10.3f} ms {theirs / own:6.2f}x", flush=True
    )


def main() -> None:
    """Prints softlane's time, PyTorch's, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10**7, help="a multiple of 1000")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, sl.get_num_threads()}))
    options = parser.parse_args()
    report(
        "import", *(import_seconds(name, min(options.rounds, 3)) for name in ("softlane", "torch"))
    )
    for threads in options.threads:
        print(f"On {threads} thread(s): softlane, PyTorch {torch.__version__}, and their ratio")
        sl.set_num_threads(threads)
        torch.set_num_threads(threads)
        for name in ("SGD", "Adam", *EXPRESSIONS):
            calls = {
                library: expression_call(library, name, options.size, options.dtype)
                if name in EXPRESSIONS
                else training_step(library, name)
                for library in (sl, torch)
            }
            seconds = median_seconds(calls, options.rounds, threads)
            report(name if name in EXPRESSIONS else f"training step, {name}", *seconds.values())


if __name__ == "__main__":
    main()
