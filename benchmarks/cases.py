"""What is measured: the ops, shapes, dtypes and inputs."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from benchmarks.reference import log_softmax

Array = npt.NDArray[Any]

# For each op, the arrays of the logits' size that it must read or write.
OPS = {
    "softmax": 2,
    "log_softmax": 2,
    "logsumexp": 1,
    "softmax_backward": 3,
    "log_softmax_backward": 3,
    "cross_entropy_index": 2,
    "cross_entropy_dense": 3,
}
# The classes are always dim 1.
SHAPES = (
    "4x10",
    "65536x10",
    "256x1000",
    "800x128",
    "100x897",
    "30x4096",
    "3x32000",
    "24576x128",
    "12288x1024",
    "1x128256",
    "512x50257",
    "256x128256",
    "8x21x128x128",
)
DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
}
# The last runs only where it is asked for.
USUAL_DTYPES = ("float32", "bfloat16")
INPUTS = ("normal", "causal", "spread", "offset")


def drawn_shapes(seed: int, count: int = 30) -> list[str]:
    """Returns shapes of up to 2**24 elements: a fifth with an inner dim, a fifth with padding."""
    rng = np.random.default_rng(seed)

    def between(least: int, most: int) -> int:
        return int(least * ((most + 1) / least) ** rng.random())

    shapes = []
    for i in range(count):
        width = between(2, 300_000)
        most_rows = min(100_000, 2**24 // width)
        inner = between(2, most_rows) if i % 5 == 3 else 1
        shape = f"{between(1, most_rows // inner)}x{width}" + (f"x{inner}" if inner > 1 else "")
        shapes.append(shape + (f"+{between(1, 64)}" if i % 5 == 4 else ""))
    return shapes


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    op: str
    shape: tuple[int, ...]
    dtype: str
    inputs: str
    threads: int
    # The unused elements after each row, for the contenders that take strides.
    padding: int = 0

    @staticmethod
    def of(op: str, shape: str, dtype: str, inputs: str, threads: int) -> "Case":
        """For a shape such as 256x1000, or with padding 256x1000+24."""
        sizes, _, padding = shape.partition("+")
        return Case(
            op, tuple(map(int, sizes.split("x"))), dtype, inputs, threads, int(padding or 0)
        )

    @property
    def shape_name(self) -> str:
        """The inverse."""
        return "x".join(map(str, self.shape)) + (f"+{self.padding}" if self.padding else "")

    def padded(self, array: Array) -> Array:
        """Returns an argument with the padding in its memory, unless it holds labels."""
        if not self.padding or array.shape != self.shape:
            return array
        widths = [(0, self.padding * (d == 1)) for d in range(array.ndim)]
        return np.pad(array, widths)[:, : self.shape[1]]

    @property
    def bytes_moved(self) -> int:
        """The least memory traffic that the op needs."""
        return OPS[self.op] * math.prod(self.shape) * int(np.dtype(DTYPES[self.dtype]).itemsize)

    @property
    def rows(self) -> int:
        """The number of softmaxes."""
        return math.prod(self.shape) // self.shape[1]

    def arguments(self) -> tuple[Array, ...]:
        """Returns the op's arguments, the same on every run."""
        rng = np.random.default_rng(0)
        dtype = DTYPES[self.dtype]
        classes = self.shape[1]
        x = rng.standard_normal(self.shape, np.float32)
        x *= 30 if self.inputs == "spread" else 3
        x += 1000 * (self.inputs == "offset")
        batch = self.shape[:1] + self.shape[2:]
        visible = np.full(batch, classes)
        if self.inputs == "causal":
            visible = np.arange(self.rows).reshape(batch) % classes + 1
            index = np.arange(classes).reshape(-1, *[1] * (len(self.shape) - 2))
            x[index >= visible[:, None]] = -np.inf

        if self.op.endswith("_backward"):
            output = log_softmax(x) if self.op.startswith("log") else np.exp(log_softmax(x))
            return rng.standard_normal(self.shape, np.float32).astype(dtype), output.astype(dtype)
        if self.op == "cross_entropy_index":
            return x.astype(dtype), rng.integers(visible)
        if self.op == "cross_entropy_dense":
            target = rng.random(self.shape, np.float32) * np.isfinite(x)
            return x.astype(dtype), (target / target.sum(1, keepdims=True)).astype(dtype)
        return (x.astype(dtype),)
