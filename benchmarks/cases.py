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
    "24576x128",
    "12288x1024",
    "1x128256",
    "512x50257",
    "256x128256",
    "8x21x128x128",
)
DTYPES: dict[str, Any] = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
INPUTS = ("normal", "causal", "spread")


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    op: str
    shape: tuple[int, ...]
    dtype: str
    inputs: str
    threads: int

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
