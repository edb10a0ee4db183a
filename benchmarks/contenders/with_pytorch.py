"""PyTorch eager."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry

Function = Callable[..., Any]


def version() -> str:
    """Returns the library's version, and the instruction set that it chose."""
    return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"


def to_tensor(array: Array) -> Any:
    """Returns a tensor that shares the array's memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Any) -> Array:
    """Returns the tensor's values."""
    return np.asarray(tensor.float().numpy())


def function_for(op: str) -> Function:
    """Returns the PyTorch function that does the work of `op`."""
    function: Function = torch.nn.functional.cross_entropy
    if not op.startswith("cross_entropy"):
        function = getattr(torch, f"_{op}_data" if op.endswith("_backward") else op)
    return function


def call_for(case: Case, arguments: tuple[Array, ...], function: Function) -> Callable[[], Any]:
    """Returns a call of `function`, which is function_for(case.op) or stands in for it."""
    torch.set_num_threads(case.threads)
    return call_on_tensors(case.op, to_tensor(arguments[0]), to_tensor(arguments[-1]), function)


def call_on_tensors(op: str, x: Any, second: Any, function: Function) -> Callable[[], Any]:
    """Does the same for the op's first and last argument, on any device."""
    if op.startswith("cross_entropy"):
        x.requires_grad_()
        return lambda: torch.autograd.grad(function(x, second), x)[0]
    if op.endswith("_backward"):
        dtype = x.dtype
        return lambda: function(x, second, 1, dtype)
    return lambda: function(x, 1)


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:
    """Returns the calls for one case."""
    function = function_for(case.op)
    call = call_for(case, arguments, function)
    if case.op.startswith("cross_entropy"):
        return Entry(call, None, to_numpy)
    into = {"grad_input" if case.op == "softmax_backward" else "out": call()}
    return Entry(call, call_for(case, arguments, lambda *a: function(*a, **into)), to_numpy)
