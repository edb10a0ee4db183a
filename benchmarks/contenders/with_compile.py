"""torch.compile, specialised to each shape."""

import torch

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry, with_pytorch

version = with_pytorch.version


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:
    """Returns the calls for one case."""
    # Past a limit on recompilations it would fall back to eager without a word.
    torch.compiler.reset()
    eager = with_pytorch.function_for(case.op)
    compiled = torch.compile(lambda *a: eager(*a), dynamic=False, fullgraph=True)
    return Entry(with_pytorch.call_for(case, arguments, compiled), None, with_pytorch.to_numpy)
