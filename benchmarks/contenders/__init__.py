"""One module per contender. Each has `version()` and `prepare(case, arguments)`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from benchmarks.cases import Array, Case

NAMES = (
    "softlane",
    "commit",
    "pytorch",
    "compile",
    "onnxruntime",
    "onednn",
    "xnnpack",
    "jax",
    "scipy",
    "copy",
)
# The fastest of these on a case is its best peer.
PEERS = ("compile", "onnxruntime", "onednn", "xnnpack", "jax")
# The others get dense arrays where a case has padding.
TAKE_STRIDES = ("softlane", "commit", "pytorch", "compile", "scipy")


@dataclass
class Entry:
    """A contender's ways to run one case. Both return the result, or for a loss its gradient."""

    # As a user writes it, with the result allocated.
    call: Callable[[], Any] | None
    # Into an existing buffer.
    kernel: Callable[[], Any] | None = None
    to_numpy: Callable[[Any], Array] = np.asarray


class Contender(Protocol):
    """What each module here offers."""

    def version(self) -> str:
        """Returns the library's version."""

    def prepare(self, case: Case, arguments: tuple[Array, ...]) -> Entry | None:
        """Returns None if the library cannot run the case."""


def load(name: str) -> Contender:
    """Raises ImportError if the library is not installed."""
    return importlib.import_module(f"{__name__}.with_{name}")
