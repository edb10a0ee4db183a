"""Looks for the sizes at which the fused head is slower than unfused PyTorch."""

import argparse
import itertools

import torch

from benchmarks.heads import head_calls
from benchmarks.timing import median_seconds

TOKENS = [1, 2, 4, 5, 8, 16, 64, 256, 1024, 4096]
# Features and classes.
LAYERS = [(64, 1000), (768, 1000), (256, 8000), (576, 49152)]
DTYPES = ["bfloat16", "float16", "float32", "float64"]


def main() -> None:
    """Prints softlane's speed over PyTorch's, with a column for each number of tokens."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--layer", type=int, nargs=2, action="append", metavar="N")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print(" " * 36 + "".join(f"{tokens:6}" for tokens in flags.tokens))
    for dtype, (features, classes), learns in itertools.product(
        flags.dtypes, flags.layer or LAYERS, (False, True)
    ):
        print(
            f"{dtype:8} {features:5} x {classes:6} {'gradients' if learns else 'loss':12}", end=""
        )
        for tokens in flags.tokens:
            calls = head_calls(tokens, features, classes, getattr(torch, dtype), learns)
            pair = {name: calls[name] for name in ("softlane", "pytorch")}
            own, theirs = median_seconds(pair, flags.rounds, 1).values()
            print(f"{theirs / own:6.2f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
