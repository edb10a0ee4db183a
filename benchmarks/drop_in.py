"""Times softlane.torch, and PyTorch's own functions under enable(), beside PyTorch eager."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import softlane.torch as st
from benchmarks.cases import SHAPES, USUAL_DTYPES
from benchmarks.timing import median_seconds

# A function, and whether the backward pass is timed with it.
OPS = {
    "softmax": ("softmax", False),
    "loss": ("cross_entropy", False),
    "softmax+backward": ("softmax", True),
    "log_softmax+backward": ("log_softmax", True),
    "logsumexp+backward": ("logsumexp", True),
    "loss+backward": ("cross_entropy", True),
    "dense_loss+backward": ("cross_entropy", True),
}
PYTORCH = SimpleNamespace(**vars(torch.nn.functional), logsumexp=torch.logsumexp)
CONTENDERS = {"pytorch": PYTORCH, "softlane": st, "enable": PYTORCH}


def calls_for(op: str, shape: tuple[int, ...], dtype: str) -> dict[str, Callable[[], Any]]:
    """Returns each contender's call, which gives the result or else the logits' gradient."""
    torch.manual_seed(0)
    name, with_backward = OPS[op]
    x = torch.randn(shape, dtype=getattr(torch, dtype)).mul_(3).requires_grad_(with_backward)
    batch = shape[:1] + shape[2:]
    second: Any = 1
    upstream = None
    if name == "cross_entropy":
        second = torch.rand_like(x).softmax(1) if "dense" in op else torch.randint(shape[1], batch)
    elif with_backward:
        upstream = torch.randn(batch if name == "logsumexp" else shape, dtype=x.dtype)

    def call_of(function: Callable[..., Any]) -> Callable[[], Any]:
        if with_backward:
            return lambda: torch.autograd.grad(function(x, second), x, upstream)[0]
        return lambda: function(x, second)

    return {key: call_of(getattr(module, name)) for key, module in CONTENDERS.items()}


def prepare(contender: str) -> None:
    """Puts the right kernels in PyTorch's dispatcher."""
    (st.enable if contender == "enable" else st.disable)()


def measure(op: str, shape: str, dtype: str, threads: int, rounds: int) -> dict[str, Any]:
    """Checks each result against PyTorch's, and returns one row of the results."""
    torch.set_num_threads(threads)
    calls = calls_for(op, tuple(map(int, shape.split("x"))), dtype)
    st.disable()
    expected = calls["pytorch"]()
    for key, call in calls.items():
        prepare(key)
        # PyTorch's own error sets the margin.
        margin = (1e-3 if dtype == "float32" else 0.2) * expected.abs().max()
        if not (call() - expected).abs().max() <= margin:
            raise SystemExit(f"{op} {shape} {dtype}: the result of {key} is wrong")
    del expected
    seconds = median_seconds(calls, rounds, threads, prepare)
    speedup = {key: seconds["pytorch"] / seconds[key] for key in calls if key != "pytorch"}
    case = {"op": op, "shape": shape, "dtype": dtype, "threads": threads}
    return case | {"seconds": seconds, "speedup": speedup}


def peak_extra_bytes(contender: str, shape: str) -> int:
    """Returns how far the loss with its backward pass raises a new process's peak memory."""
    code = f"""
from benchmarks.drop_in import calls_for, prepare
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
prepare({contender!r})
calls_for("loss+backward", (4, 10), "float32")[{contender!r}]()
call = calls_for("loss+backward", ({shape.replace("x", ",")}), "float32")[{contender!r}]
before = peak()
call()
print(peak() - before)"""
    return int(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    """Prints a row for each case, the geometric means, and the loss's peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=OPS)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument(
        "--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()})
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--memory-shape", default="512x50257", help="or none")
    parser.add_argument("--output", type=Path, default=Path("build/bench/drop_in.json"))
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    for case in itertools.product(options.ops, options.shapes, USUAL_DTYPES, options.threads):
        op, shape, dtype, threads = case
        results.append(measure(op, shape, dtype, threads, options.rounds))
        ratios = "  ".join(f"{x:5.2f}x {key}" for key, x in results[-1]["speedup"].items())
        milliseconds = results[-1]["seconds"]["pytorch"] * 1e3
        print(
            "{:21} {:13} {:9} {}".format(*case),
            f"{milliseconds:9.3f} ms PyTorch  {ratios}",
            flush=True,
        )
        options.output.write_text(json.dumps(results, indent=1))
    for key in ("softlane", "enable"):
        own = [result["speedup"][key] for result in results if key in result["speedup"]] or [1]
        print(
            f"Geometric mean, {key}: {statistics.geometric_mean(own):.2f}x; worst {min(own):.2f}x"
        )
    for key in CONTENDERS if options.memory_shape != "none" else ():
        megabytes = peak_extra_bytes(key, options.memory_shape) / 1e6
        print(f"Peak extra memory of the loss on {options.memory_shape}, {key}: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
