"""Times softlane inside ONNX Runtime: beside its Softmax, and beside the training build's losses.

The losses are first checked to agree with the training build's, on logits from -200 to 200.
"""

import argparse
import itertools
import math
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

import softlane.onnx
from benchmarks.cases import SHAPES, Array, Case
from benchmarks.timing import TURN_SECONDS, median_seconds
from benchmarks.training_build import Runner, TrainingBuild

LOSS_SHAPES = ("8x2", "8x20x10", "7x1024", "2x512x30528")
LABELS = ("dense", "sparse", "weighted")
# Longer than the threads of an idle session spin.
PAUSE_SECONDS = 0.1


class WithSoftlane(Runner):
    """Stock ONNX Runtime, in this process."""

    def options(self) -> Any:
        """Returns options that have softlane's ops."""
        return softlane.onnx.register(super().options())


def sizes(shape: str) -> tuple[int, ...]:
    """Reads a shape such as 4x10."""
    return tuple(map(int, shape.split("x")))


def speedup_of(model: Any, feeds: dict[str, Array], threads: int, rounds: int) -> float:
    """Checks that a model gives the same after `convert`, and returns how much faster it is."""
    sessions = {}
    for name, runner in {"built-in": Runner(), "softlane": WithSoftlane()}.items():
        options = runner.options()
        options.intra_op_num_threads = threads
        source = softlane.onnx.convert(model) if name == "softlane" else model
        sessions[name] = ort.InferenceSession(source.SerializeToString(), options)
    for stock, own in zip(*(s.run(None, feeds) for s in sessions.values()), strict=True):
        np.testing.assert_allclose(own, stock, rtol=1e-3, atol=1e-4 * abs(stock).max())
    calls = {name: lambda s=session: s.run(None, feeds) for name, session in sessions.items()}
    seconds = median_seconds(calls, rounds, threads)  # type: ignore[arg-type]
    return seconds["built-in"] / seconds["softlane"]


def softmax_speedup(op: str, shape: str, threads: int, rounds: int) -> float:
    """Times one node on the benchmark's usual logits."""
    (x,) = Case("softmax", sizes(shape), "float32", "normal", threads).arguments()
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        g (float{list(x.shape)} x) => (float{list(x.shape)} y) {{ y = {op}<axis=1>(x) }}""")
    return speedup_of(model, {"x": x}, threads, rounds)


def load_loss(
    runners: tuple[Any, Any], logits: Array, labels: str, reduction: str, threads: int
) -> None:
    """Gives softlane and the training build a model of the loss and its gradient."""
    rng = np.random.default_rng(1)
    feeds = {"logits": logits, "dY": np.array(0.75, np.float32)}
    if labels == "dense":
        feeds["label"] = rng.random(logits.shape, np.float32) * (2 / logits.shape[-1])
    else:
        feeds["label"] = rng.integers(logits.shape[-1], size=logits.shape[:-1])
    if labels == "weighted":
        feeds["weight"] = rng.random(logits.shape[:-1], np.float32)
    inputs = ", ".join(
        f"{'int64' if x.dtype.kind == 'i' else 'float'}{list(x.shape) or ''} {name}"
        for name, x in feeds.items()
    )
    op = "com.microsoft.SoftmaxCrossEntropy" if labels == "dense" else "SparseSoftmaxCrossEntropy"
    rest = ", ".join(list(feeds)[2:])
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 9, "com.microsoft": 1]>
        g ({inputs}) => (float loss, float{list(logits.shape)} grad) {{
            loss, log_prob = {op}<reduction="{reduction}">(logits, {rest})
            grad = {op}Grad<reduction="{reduction}">(dY, log_prob, {rest}) }}""")
    packed = {name: (x.tobytes(), x.dtype.str, x.shape) for name, x in feeds.items()}
    for runner, source in zip(runners, (softlane.onnx.convert(model), model), strict=True):
        runner.load(source.SerializeToString(), threads, packed)


def disagreement(runners: tuple[Any, Any]) -> list[float]:
    """Returns how far the losses and the gradients differ, as a share of the largest."""
    own, theirs = ([np.frombuffer(y, np.float32) for y in runner.results()] for runner in runners)
    shares = [float(abs(a - b).max() / abs(b).max()) for a, b in zip(own, theirs, strict=True)]
    # The training build adds up to 31 million terms in float32.
    if not (shares[0] <= 1e-2 and shares[1] <= 1e-4):
        raise SystemExit(f"The loss and the gradient differ from the training build's by {shares}")
    return shares


def loss_speedup(runners: tuple[Any, Any], threads: int, rounds: int) -> float:
    """Times the two in turns. Each keeps its own time, which leaves the pipe out."""
    repeats = [math.ceil(TURN_SECONDS / min(r.seconds(1), r.seconds(1))) for r in runners]
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        for runner, count, own in zip(runners, repeats, times, strict=True):
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            if count > 1:
                runner.seconds(count)
            own.append(runner.seconds(count))
    return statistics.median(times[1]) / statistics.median(times[0])


def report(title: str, speedups: list[float]) -> None:
    """Prints a summary, if there were any cases."""
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"Geometric mean, {title}: {mean:.2f}x; worst {min(speedups):.2f}x")


def main() -> None:
    """Prints a row for each case, and the geometric means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES)
    parser.add_argument("--loss-shapes", nargs="*", default=LOSS_SHAPES)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--environment", type=Path, default=Path("build/onnxruntime-training"))
    options = parser.parse_args()

    for op in ("Softmax", "LogSoftmax"):
        speedups = []
        for shape, threads in itertools.product(options.shapes, options.threads):
            speedups.append(softmax_speedup(op, shape, threads, options.rounds))
            print(f"{op:10} {shape:13} {threads} {speedups[-1]:6.2f}x the built-in", flush=True)
        report(op, speedups)

    if not options.loss_shapes:
        return
    runners = WithSoftlane(), TrainingBuild(options.environment)
    speedups = []
    for shape, labels in itertools.product(options.loss_shapes, LABELS):
        rng = np.random.default_rng(0)
        for reduction in ("mean", "sum"):
            load_loss(
                runners, rng.random(sizes(shape), np.float32) * 400 - 200, labels, reduction, 1
            )
            loss, grad = disagreement(runners)
            print(f"{labels:10} {shape:13} {reduction:4} differ by {loss:.0e} and {grad:.0e}")
        for threads in options.threads:
            logits = 3 * rng.standard_normal(sizes(shape), np.float32)
            load_loss(runners, logits, labels, "mean", threads)
            disagreement(runners)
            speedups.append(loss_speedup(runners, threads, options.rounds))
            print(
                f"{labels:10} {shape:13} {threads} {speedups[-1]:6.2f}x the training build",
                flush=True,
            )
    report("loss and gradient", speedups)


if __name__ == "__main__":
    main()
