"""Times softlane on a GPU beside PyTorch eager, torch.compile and a device copy.

Each contender's calls are captured in a CUDA graph, so the times leave out the host's share. The
contenders take turns, and softlane's result is checked against float64 first.
"""

import argparse
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import DTYPES, USUAL_DTYPES
from benchmarks.gpu_jobs import JOBS, Arguments, Job, bind

Call = Callable[[], Any]
# A job, a shape and a dtype.
Case = tuple[str, str, str]

# One or more for each tier, with those of language models first. The classes are always dim 1.
SHAPES = (
    "2048x128256",
    "4096x50257",
    "32768x4096",
    "4096x32768",
    "1024x262144",
    "131072x1024",
    "1048576x128",
    "4194304x10",
    "1x128256",
    "4x33554432",
    "64x21x256x256",
)
# The jobs that get every shape even in a quick run, and the shapes that the others get.
HEADLINE_JOBS = ("loss", "cross_entropy_index", "softmax")
HEADLINE_SHAPES = SHAPES[:3]
# Sampling's batches.
DECODING_SHAPES = ("1x151936", "64x151936", "256x32768")
# A quick run has torch.compile only for these cases, which come first.
FIRST_CASES = [
    ("loss", SHAPES[0], "bfloat16"),
    ("head", SHAPES[0], "bfloat16"),
    ("distillation", SHAPES[0], "bfloat16"),
    ("sample_top_k", DECODING_SHAPES[0], "float32"),
    ("sample_top_p", DECODING_SHAPES[0], "float32"),
]
# From this size an input is far beyond the caches, and should move at this share of a copy's speed.
LARGE_BYTES = 100e6
TARGET = 0.9


def cases_of(options: argparse.Namespace) -> list[Case]:
    """Returns the cases, with the most telling first in case the time runs out."""

    def shapes_of(job: str) -> Any:
        own = DECODING_SHAPES if job.startswith("sample") else HEADLINE_SHAPES
        return options.shapes or (own if JOBS[job].is_for_tokens else SHAPES)

    def rank(case: Case) -> tuple[bool, bool, bool]:
        job, shape, dtype = case
        is_headline = shape in HEADLINE_SHAPES + DECODING_SHAPES
        return not is_headline, dtype != "bfloat16", job not in HEADLINE_JOBS

    cases = [(j, s, dtype) for j in options.ops for s in shapes_of(j) for dtype in options.dtypes]
    if options.quick:
        cases = [
            c for c in cases if c in FIRST_CASES or c[0] in HEADLINE_JOBS or not any(rank(c)[:2])
        ]
    return sorted(cases, key=lambda case: (case not in FIRST_CASES, rank(case)))


def relative_error(job: Job, arguments: Arguments) -> float:
    """Returns softlane's largest error, as a share of the largest exact result.

    A head's is that of its contract, in the Frobenius norm.
    """
    wide = tuple(x.double() if x.is_floating_point() else x for x in arguments)
    exact = bind(job.eager, wide, job.eager_needs_autograd)()
    own = bind(job.own, arguments, job.own_needs_autograd)()
    norm = 2 if job.passes is None else math.inf
    return float(
        torch.linalg.vector_norm(own - exact, norm) / torch.linalg.vector_norm(exact, norm)
    )


def allowed_error(job: Job, dtype: torch.dtype) -> float:
    """Returns the most that `relative_error` may give."""
    if job.check is not None:
        # A row's logprob moves by the share of a token at top-p's boundary.
        return 1e-3
    if job.passes is not None:
        return float(8 * torch.finfo(dtype).eps)
    return 1e-5 if dtype.itemsize > 2 else 4e-3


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
    name, shape, dtype = case
    job, sizes = JOBS[name], [int(size) for size in shape.partition("+")[0].split("x")]
    sizes = sizes[:2] if job.is_for_tokens else sizes
    torch.manual_seed(0)
    arguments = job.draw(3 * torch.randn(sizes, device=device), getattr(torch, dtype))
    error = relative_error(job.check or job, arguments)
    if not error <= allowed_error(job, arguments[0].dtype):
        raise ArithmeticError(f"softlane's result is off by {error:.3g}")

    calls = {
        "softlane": bind(job.own, arguments, job.own_needs_autograd),
        "pytorch": bind(job.eager, arguments, job.eager_needs_autograd),
    }
    moved = job.bytes_moved(arguments)
    if moved is not None:
        source = torch.zeros(moved // 2, dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        calls["copy"] = lambda: target.copy_(source)
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(lambda *a: job.eager(*a), dynamic=False, fullgraph=True)
        calls["compile"] = bind(compiled, arguments, job.eager_needs_autograd)
    is_large = moved is not None and arguments[0].nbytes > LARGE_BYTES
    repeats = 1 if moved is None else 5 if is_large else 50
    timers = {key: timer(call, repeats, device) for key, call in calls.items()}
    turns = [{key: run() for key, run in timers.items()} for _ in range(rounds)]
    seconds = {key: statistics.median(turn[key] for turn in turns) for key in timers}
    return {
        "op": name,
        "shape": shape,
        "dtype": dtype,
        "is_large": is_large,
        # Under a soft cap and on short rows, instructions and not memory set the pace.
        "has_target": is_large and name not in ("loss_softcap", "distillation") and sizes[1] > 1024,
        "error": error,
        "terabytes_per_second": moved and moved / seconds["softlane"] / 1e12,
        "seconds": seconds,
        "speedup": {key: seconds[key] / seconds["softlane"] for key in seconds},
    }


def summary(results: list[dict[str, Any]]) -> str:
    """Returns the geometric mean against eager, and how many large inputs reach the target."""
    mean = math.exp(statistics.mean(math.log(r["speedup"]["pytorch"]) for r in results))
    large = [result["speedup"]["copy"] for result in results if result["has_target"]]
    return (
        f"Geometric mean: {mean:.2f}x PyTorch eager. {sum(share >= TARGET for share in large)} of "
        f"{len(large)} large inputs reach {TARGET:.0%} of a copy's bandwidth."
    )


def main() -> None:
    """Measures the cases, and writes the results after each. It goes on after one that fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--dtypes", nargs="+", default=USUAL_DTYPES, choices=DTYPES)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--quick", action="store_true", help="fewer cases, and less torch.compile")
    parser.add_argument(
        "--compile-seconds",
        type=float,
        default=200,
        help="after this long the remaining cases go without torch.compile",
    )
    options = parser.parse_args()
    card = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    results: list[dict[str, Any]] = []
    failures: list[str] = []
    start = time.monotonic()
    cases = cases_of(options)
    for number, case in enumerate(cases, 1):
        label = f"{number:3}/{len(cases)} {case[0]:21} {case[1]:14} {case[2]:9}"
        has_time = time.monotonic() - start < options.compile_seconds
        compiles = has_time and (not options.quick or case in FIRST_CASES)
        try:
            results.append(measure(case, options.device, options.rounds, compiles))
            ratios = results[-1]["speedup"].items()
            line = "  ".join(f"{x:5.2f}x {name}" for name, x in ratios if name != "softlane")
        except Exception as error:
            traceback.print_exc()
            line = f"FAILED: {error}"
            failures.append(f"{' '.join(case)}: {error}")
        print(label, line, flush=True)
        report = {
            "card": card,
            "torch": torch.__version__,
            "results": results,
            "failures": failures,
        }
        options.output.write_text(json.dumps(report, indent=1))
    if results:
        print(f"{card}. {summary(results)}")
    sys.exit(f"{len(failures)} cases failed" if failures else None)


if __name__ == "__main__":
    main()
