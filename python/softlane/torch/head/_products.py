"""PyTorch's matrix products and memory, where they serve a head better than softlane's own.

On a GPU they are cuBLAS's either way, and PyTorch's heed its settings, such as TF32. On a CPU they
can use a matrix unit for bfloat16, which softlane has no kernel for.
"""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane.torch.head._layer import Layer

# A CPU's product in half precision has no float32 result, so this many elements pass through a
# buffer at a time.
_BLOCK_ELEMENTS = 1 << 22


def _cpu_dtypes() -> tuple[torch.dtype, ...]:
    # Every Apple CPU has a matrix unit for these, which only its own library can use.
    wide = (torch.float32, torch.float64) if sys.platform == "darwin" else ()
    choices = {
        "": (torch.bfloat16, *wide) if _native.cpu_has_matrix_unit() else wide,
        "own": (),
        "host": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    }
    choice = os.environ.get("SOFTLANE_PRODUCTS", "")
    if choice not in choices:
        raise ValueError(f"softlane: SOFTLANE_PRODUCTS is {choice!r}, but must be own or host")
    return choices[choice]


# The operands whose products are PyTorch's on a CPU.
CPU_DTYPES = _cpu_dtypes()


class Products:
    """What the library calls back. Its matrices are DLPack capsules."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, size: int) -> Tensor:
        """Returns so many bytes."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def multiply(self, first: Any, second: Any, result: Any, adds: bool) -> None:
        """Writes the product of the first two to the result, or adds it."""
        a, b, out = map(torch.from_dlpack, (first, second, result))
        if out.dtype == a.dtype or out.is_cuda:
            wider = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
            torch.addmm(out, a, b, out=out, **wider) if adds else torch.mm(a, b, out=out, **wider)
            return
        size = min(max(_BLOCK_ELEMENTS // b.shape[1], 1), len(a))
        buffer = a.new_empty(size, b.shape[1])
        for rows, to in zip(a.split(size), out.split(size), strict=True):
            (to.add_ if adds else to.copy_)(torch.mm(rows, b, out=buffer[: len(rows)]))


def products_for(layer: Layer) -> Products | None:
    """Returns None if the products are to be softlane's."""
    x = layer.input
    return None if x.is_cpu and (layer.dtype or x.dtype) not in CPU_DTYPES else Products(x.device)
