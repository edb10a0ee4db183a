"""The functions as PyTorch has them. What softlane does not take goes to PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softlane._implicit import implicit_dim
from softlane.torch import _autograd, _kernels
from softlane.torch._operators import is_direct, ops
from softlane.torch._takes import FLOATS, is_dense, loss_type, result_type, takes_logits, takes_loss


def _is_dim(dim: object, x: Tensor) -> bool:
    return type(dim) is int and -max(x.ndim, 1) <= dim < max(x.ndim, 1)


def _run(rule: Any, x: Tensor, *options: Any) -> Tensor:
    if not is_direct(x):
        return rule.apply(x, *options)
    if x.requires_grad and torch.is_grad_enabled():
        return rule.apply_directly(x, *options)
    return rule.kernel(x, *options)


def normalise(
    name: str, x: Tensor, dim: int | None, stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns the "softmax" or the "log_softmax"."""
    # torch.softmax has the dtype where the function in torch.nn.functional has _stacklevel.
    if not isinstance(stacklevel, int):
        dtype, stacklevel = stacklevel, 3
    if dim is None and isinstance(x, Tensor):
        dim = implicit_dim(name, x.ndim, stacklevel)
    if (
        dtype in FLOATS
        and is_dense(x)
        and (x.dtype not in FLOATS or x.dtype.itemsize >= dtype.itemsize)
    ):
        # A wider dtype needs no copy, as the kernel converts what it loads.
        x = x.to(dtype)
    if not (takes_logits(x) and _is_dim(dim, x) and (dtype is None or dtype in FLOATS)):
        return getattr(functional, name)(x, dim, dtype=dtype)
    options = [dim], result_type(x) if dtype is None else dtype, name == "log_softmax"
    if torch.compiler.is_compiling():
        return ops.softmax(x, *options)
    return _run(_autograd.softmax, x, *options)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. The result keeps the input's order of dims in memory."""
    return normalise("log_softmax", input, dim, _stacklevel, dtype)


def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`torch.logsumexp`."""
    dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim]
    if out is not None or not (
        takes_logits(input)
        and type(keepdim) is bool
        and all(_is_dim(d, input) for d in dims)
        and 0 < len(dims) == len({d % max(input.ndim, 1) for d in dims})
    ):
        return torch.logsumexp(input, dim, keepdim, out=out)
    if torch.compiler.is_compiling():
        return ops.logsumexp(input, dims, keepdim, result_type(input))
    return _run(_autograd.logsumexp, input, dims, keepdim, result_type(input))


def run_loss(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    """Returns the loss, for arguments that pass `takes_loss` and `is_direct`."""
    if (x.requires_grad or target.requires_grad) and torch.is_grad_enabled():
        return _autograd.cross_entropy.apply_directly(x, target, weight, *options)
    return _kernels.cross_entropy_alone(x, target, weight, *options)


def check_loss_type(dtype: torch.dtype | None) -> None:
    """Raises unless a loss can have this dtype."""
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(
            f"cross_entropy: dtype is {dtype}, but must be float16, bfloat16, float32 or float64"
        )


def takes_options(ignore_index: Any, reduction: Any, smoothing: Any) -> bool:
    """Returns whether a loss's options are of the types that the kernel takes."""
    return (
        reduction in ("none", "mean", "sum")
        and isinstance(ignore_index, int)
        and isinstance(smoothing, float | int)
    )


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the loss, in `dtype` or else in PyTorch's."""
    own = result_type(x, on_cpu_too=True) if is_dense(x) else None
    if not (
        takes_options(ignore_index, reduction, smoothing)
        and takes_loss(x, target, weight, ignore_index, smoothing, dtype or own)
    ):
        if dtype is not None:
            x, weight = (t if t is None else t.to(dtype) for t in (x, weight))
        loss = functional.cross_entropy(
            x, target, weight, None, ignore_index, None, reduction, smoothing
        )
        return loss if dtype is None else loss.to(dtype)
    options = ignore_index, reduction, float(smoothing), dtype or loss_type(own, target)
    if torch.compiler.is_compiling():
        return ops.cross_entropy(x, target, weight, *options)[0]
    if is_direct(x, target, weight):
        return run_loss(x, target, weight, *options)
    return _autograd.cross_entropy.apply(x, target, weight, *options)[0]
