"""A copy that moves as many bytes as the op must, on the same threads: the floor."""

import numpy as np
import torch

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry


def version() -> str:
    """Returns what does the copying."""
    return "Tensor.copy_"


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:  # noqa: ARG001
    """Returns the calls for one case."""
    torch.set_num_threads(case.threads)
    # NumPy's memory, like the inputs', is on huge pages where the system allows.
    source, target = (torch.from_numpy(np.ones(case.bytes_moved // 8, np.float32)) for _ in "st")
    return Entry(None, lambda: target.copy_(source))
