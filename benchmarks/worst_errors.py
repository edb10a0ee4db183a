"""Searches hostile float32 rows for each op's largest error, softlane's and PyTorch's, in ULP."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch

import softlane as sl
from benchmarks import reference
from benchmarks.cases import OPS, Array, Case
from benchmarks.contenders import with_pytorch, with_softlane

WIDTHS = (2, 3, 5, 17, 100, 1000, 50257)


def hostile_rows(rng: np.random.Generator, rows: int, width: int) -> Iterator[tuple[str, Array]]:
    """Yields each kind, with its levels and gaps drawn anew for each row."""
    level, gap = rng.normal(0, 10, (rows, 1)), 40 * rng.random((rows, 1)) ** 2
    noise = rng.standard_normal((rows, width), np.float32)
    offset = rng.choice([-1, 1], (rows, 1)) * 10 ** rng.uniform(1, 6, (rows, 1))
    yield "constant", level + 0 * noise
    yield "sorted", level + gap * np.linspace(-1, 1, width)
    yield "two-valued", level - gap * (noise < rng.normal(size=(rows, 1)))
    yield "one dominant", level - 2 * gap * (noise < noise.max(1, keepdims=True))
    yield "large offset", offset + 3 * noise
    yield "spread", gap * noise


def arguments_for(op: str, x: Array, rng: np.random.Generator) -> tuple[Array, ...]:
    """Half of the labels are a row's argmax, where the loss and its gradient are tiny."""
    if op.endswith("_backward"):
        output = reference.log_softmax(x.astype(np.float64))
        grad = rng.standard_normal(x.shape, np.float32) + rng.integers(2, size=(len(x), 1)) * 3
        saved = output if op.startswith("log") else np.exp(output)
        return grad.astype(np.float32), saved.astype(np.float32)
    if op == "cross_entropy_index":
        return x, np.where(
            rng.random(len(x)) < 0.5, x.argmax(1), rng.integers(x.shape[1], size=len(x))
        )
    if op == "cross_entropy_dense":
        target = rng.random(x.shape, np.float32)
        return x, target / target.sum(1, keepdims=True)
    return (x,)


def errors_on(x: Array, rng: np.random.Generator) -> Iterator[tuple[str, str, float]]:
    """Yields each op's name, each library's, and its largest error on these logits."""
    for op in OPS:
        arguments = arguments_for(op, x, rng)
        exact, size = reference.expected(op, arguments, len(x))
        terms = x.shape[1] if op == "log_softmax" else 1
        case = Case(op, x.shape, "float32", "normal", sl.get_num_threads())
        for name, library in (("softlane", with_softlane), ("pytorch", with_pytorch)):
            entry = library.prepare(case, arguments)
            assert entry.call is not None
            yield (
                op,
                name,
                reference.errors(entry.to_numpy(entry.call()), exact, size, np.float32, terms)[0],
            )
    _, labels = arguments_for("cross_entropy_index", x, rng)
    exact = -reference.log_softmax(x.astype(np.float64))[np.arange(len(x)), labels]
    tensors = torch.from_numpy(x), torch.from_numpy(labels)
    for name, loss in (
        ("softlane", sl.cross_entropy(x, labels, reduction="none")),
        ("pytorch", torch.nn.functional.cross_entropy(*tensors, reduction="none").numpy()),
    ):
        yield (
            "loss of each row",
            name,
            reference.errors(loss, exact, exact, np.float32, x.shape[1])[0],
        )


def main() -> None:
    """Prints the worst that was found, and on what."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elements", type=int, default=10**6, help="for each kind and width")
    parser.add_argument("--widths", type=int, nargs="+", default=[*WIDTHS, 10**7])
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    worst: dict[str, dict[str, tuple[float, str]]] = {}
    for width in options.widths:
        for kind, x in hostile_rows(rng, max(options.elements // width, 1), width):
            for op, name, error in errors_on(x.astype(np.float32), rng):
                found = worst.setdefault(op, {})
                found[name] = max(found.get(name, (0, "")), (error, f"{kind}, {width} wide"))
    for op, found in worst.items():
        print(f"{op:21}", *(f"{name} {e:9.3g} {f'({on})':30}" for name, (e, on) in found.items()))


if __name__ == "__main__":
    main()
