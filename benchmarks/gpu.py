"""Times the ops on a GPU beside PyTorch eager, torch.compile and a device copy.

Each contender's calls are captured in a CUDA graph, so the times leave out the host's share. The
contenders' graphs are replayed in turns, and each result is checked against float64 first.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import softlane as sl
from benchmarks.cases import DTYPES, OPS, Case
from benchmarks.contenders.with_pytorch import call_on_tensors, function_for

Call = Callable[[], Any]

# One or more for each tier. The classes are always dim 1.
SHAPES = (
    "4194304x10",
    "1048576x128",
    "131072x1024",
    "32768x4096",
    "4096x32768",
    "4096x50257",
    "2048x128256",
    "1024x262144",
    "1x128256",
    "4x33554432",
    "64x21x256x256",
)
# From this size an input is far beyond the caches, and should move at this share of a copy's speed.
LARGE_BYTES = 100e6
TARGET = 0.9


def arguments_for(case: Case, device: str) -> tuple[Any, Any]:
    """Returns the op's first and last argument, the same on every run."""
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    x = 3 * torch.randn(case.shape, device=device)
    second = x
    if case.op.endswith("_backward"):
        x, second = torch.randn_like(x), getattr(torch, case.op.removesuffix("_backward"))(x, 1)
    elif case.op == "cross_entropy_dense":
        second = torch.randn_like(x).softmax(1)
    elif case.op == "cross_entropy_index":
        batch = case.shape[:1] + case.shape[2:]
        return x.to(dtype), torch.randint(case.shape[1], batch, device=device)
    return x.to(dtype), second.to(dtype)


def softlane_call(op: str, x: Any, second: Any) -> Call:
    """Returns a call that gives the result, or for a loss its gradient."""
    if op.startswith("cross_entropy"):
        return lambda: sl.cross_entropy_with_grad(x, second, dtype=torch.float32)[1]
    function = getattr(sl, op)
    return lambda: function(x, second, 1) if op.endswith("_backward") else function(x, 1)


def relative_error(op: str, x: Any, second: Any) -> float:
    """Returns softlane's largest error, as a share of the largest exact result."""
    wide = second.double() if second.is_floating_point() else second
    exact = call_on_tensors(op, x.double().clone(), wide, function_for(op))()
    return float((softlane_call(op, x, second)() - exact).abs().max() / exact.abs().max())


def timer(call: Call, repeats: int, device: str) -> Callable[[], float]:
    """Returns a function that gives the seconds that one call takes."""
    if device == "cpu":

        def on_host() -> float:
            start = time.perf_counter()
            call()
            return time.perf_counter() - start

        return on_host

    # The stream of the capture must have seen the call before, for autograd's sake.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / repeats

    return on_gpu


def measure(case: Case, device: str, rounds: int, compiles: bool) -> dict[str, Any]:
    """Returns one row of the results."""
    x, second = arguments_for(case, device)
    error = relative_error(case.op, x, second)
    if not error <= 8 * torch.finfo(x.dtype).eps:
        raise SystemExit(f"{case}: softlane's result is off by {error:.3g}")

    eager = function_for(case.op)
    source = torch.zeros(case.bytes_moved // 2, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    calls = {
        "softlane": softlane_call(case.op, x, second),
        "pytorch": call_on_tensors(case.op, x.detach(), second, eager),
        "copy": lambda: target.copy_(source),
    }
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(lambda *a: eager(*a), dynamic=False, fullgraph=True)
        calls["compile"] = call_on_tensors(case.op, x.detach(), second, compiled)
    is_large = x.nbytes > LARGE_BYTES
    timers = {name: timer(call, 5 if is_large else 50, device) for name, call in calls.items()}
    turns = [{name: run() for name, run in timers.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in timers}
    return {
        "op": case.op,
        "shape": case.shape_name,
        "dtype": case.dtype,
        "is_large": is_large,
        "error": error,
        "terabytes_per_second": case.bytes_moved / seconds["softlane"] / 1e12,
        "seconds": seconds,
        "speedup": {name: seconds[name] / seconds["softlane"] for name in seconds},
    }


def summary(results: list[dict[str, Any]]) -> str:
    """Returns the geometric mean against eager, and how many large inputs reach the target."""
    mean = math.exp(statistics.mean(math.log(r["speedup"]["pytorch"]) for r in results))
    large = [result["speedup"]["copy"] for result in results if result["is_large"]]
    return (
        f"Geometric mean: {mean:.2f}x PyTorch eager. {sum(share >= TARGET for share in large)} of "
        f"{len(large)} large inputs reach {TARGET:.0%} of a copy's bandwidth."
    )


def main() -> None:
    """Measures the cases, and writes the results after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=list(OPS), choices=OPS)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=DTYPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument(
        "--compile-seconds",
        type=float,
        default=330,
        help="after this long the remaining cases go without torch.compile",
    )
    options = parser.parse_args()
    card = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    results: list[dict[str, Any]] = []
    start = time.monotonic()
    # The headline ops first, in case the time for torch.compile runs out.
    for op in sorted(options.ops, key=lambda op: op not in {"softmax", "cross_entropy_index"}):
        for shape in options.shapes:
            for dtype in options.dtypes:
                case = Case.of(op, shape, dtype, "normal", 1)
                compiles = time.monotonic() - start < options.compile_seconds
                results.append(measure(case, options.device, options.rounds, compiles))
                ratios = results[-1]["speedup"].items()
                line = "  ".join(f"{x:5.2f}x {name}" for name, x in ratios if name != "softlane")
                print(f"{op:21} {shape:14} {dtype:9} {line}", flush=True)
                report = {"card": card, "torch": torch.__version__, "results": results}
                options.output.write_text(json.dumps(report, indent=1))
    print(f"{card}. {summary(results)}")


if __name__ == "__main__":
    main()
