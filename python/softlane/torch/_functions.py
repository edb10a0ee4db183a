"""The functions. What softlane does not take goes to PyTorch's own, which also words the errors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from softlane import cuda
from softlane._implicit import implicit_dim
from softlane.torch import _autograd, _kernels
from softlane.torch._operators import is_direct, is_transformed, ops

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, *_HALVES, torch.float64)
_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_MOST_DIMS = 63


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_cuda() -> bool:
    return torch.version.hip is None and cuda.is_available()


def _is_dense(x: object) -> bool:
    return type(x) in _TYPES and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]


def _is_functionalizing() -> bool:
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return any(layer.key() == functorch.TransformType.Functionalize for layer in layers)


def takes_logits(x: Any) -> bool:
    """Returns whether `x` is a tensor of a kind, device and dtype that the kernels take."""
    if not _is_dense(x) or x.dtype not in _FLOATS or x.ndim > _MOST_DIMS:
        return False
    # These two have no way to transform a custom derivative.
    if is_transformed() and (torch.compiler.is_compiling() or _is_functionalizing()):
        return False
    return bool(x.is_cpu or x.is_meta or (x.is_cuda and _has_cuda()))


def _is_dim(dim: object, x: Tensor) -> bool:
    return type(dim) is int and -max(x.ndim, 1) <= dim < max(x.ndim, 1)


def _result_type(x: Tensor, on_cpu_too: bool = False) -> torch.dtype:
    """Under autocast, PyTorch's loss is float32, and on a GPU the rest of the family is too."""
    if x.dtype in _HALVES and (x.is_cuda or (on_cpu_too and x.is_cpu)):
        return torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
    return x.dtype


def _run(rule: Any, x: Tensor, *options: Any) -> Tensor:
    if not is_direct(x):
        return rule.apply(x, *options)
    if x.requires_grad and torch.is_grad_enabled():
        return rule.apply_directly(x, *options)
    return rule.kernel(x, *options)


def _normalise(
    name: str, x: Tensor, dim: int | None, stacklevel: Any, dtype: torch.dtype | None
) -> Tensor:
    # torch.softmax has the dtype where the function in torch.nn.functional has _stacklevel.
    if not isinstance(stacklevel, int):
        dtype, stacklevel = stacklevel, 3
    if dim is None and isinstance(x, Tensor):
        dim = implicit_dim(name, x.ndim, stacklevel)
    if (
        dtype in _FLOATS
        and _is_dense(x)
        and (x.dtype not in _FLOATS or x.dtype.itemsize >= dtype.itemsize)
    ):
        # A wider dtype needs no copy, as the kernel converts what it loads.
        x = x.to(dtype)
    if not (takes_logits(x) and _is_dim(dim, x) and (dtype is None or dtype in _FLOATS)):
        return getattr(functional, name)(x, dim, dtype=dtype)
    options = [dim], _result_type(x) if dtype is None else dtype, name == "log_softmax"
    if torch.compiler.is_compiling():
        return ops.softmax(x, *options)
    return _run(_autograd.softmax, x, *options)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. The result keeps the input's order of dims in memory."""
    return _normalise("softmax", input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. The result keeps the input's order of dims in memory."""
    return _normalise("log_softmax", input, dim, _stacklevel, dtype)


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
        return ops.logsumexp(input, dims, keepdim, _result_type(input))
    return _run(_autograd.logsumexp, input, dims, keepdim, _result_type(input))


def takes_loss(
    x: Any, target: Any, weight: Any, ignore_index: int, smoothing: float, weight_type: Any = None
) -> bool:
    """Returns whether the kernel takes these arguments, and PyTorch would not refuse them."""
    if not (
        takes_logits(x) and _is_dense(target) and target.device == x.device and 0 <= smoothing <= 1
    ):
        return False
    shape = x.shape
    if not shape or 0 in shape:
        return False
    if weight is not None and not (
        _is_dense(weight)
        and (weight.device, weight.shape) == (x.device, (shape[min(len(shape) - 1, 1)],))
        and weight.dtype in (x.dtype, weight_type)
        and not weight.requires_grad
    ):
        return False
    if target.dtype in _FLOATS:
        return target.shape == shape and ignore_index < 0
    is_label = target.dtype == torch.int64 or (target.dtype == torch.uint8 and len(shape) <= 2)
    return is_label and target.shape != shape and target.shape == _kernels.batch_shape(x)


def run_loss(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    """Returns the loss, for arguments that pass `takes_loss` and `is_direct`."""
    if (x.requires_grad or target.requires_grad) and torch.is_grad_enabled():
        return _autograd.cross_entropy.apply_directly(x, target, weight, *options)
    return _kernels.cross_entropy_alone(x, target, weight, *options)


def loss_type(own: torch.dtype, target: Tensor) -> torch.dtype:
    """Returns the dtype of PyTorch's loss, for logits of dtype `own`."""
    return torch.promote_types(own, target.dtype) if target.is_floating_point() else own


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, which saves only the logits and two values per row.

    `dtype` is the loss's. `torch.float32` gives half-precision logits a loss in full precision,
    without a copy of them.
    """
    if dtype is not None and dtype not in _FLOATS:
        raise TypeError(
            f"cross_entropy: dtype is {dtype}, but must be float16, bfloat16, float32 or float64"
        )
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    own = _result_type(input, on_cpu_too=True) if _is_dense(input) else None
    if not (
        reduction in ("none", "mean", "sum")
        and isinstance(ignore_index, int)
        and isinstance(label_smoothing, float | int)
        and takes_loss(input, target, weight, ignore_index, label_smoothing, dtype or own)
    ):
        if dtype is not None:
            input, weight = (x if x is None else x.to(dtype) for x in (input, weight))
        loss = functional.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
        return loss if dtype is None else loss.to(dtype)
    options = ignore_index, reduction, float(label_smoothing), dtype or loss_type(own, target)
    if torch.compiler.is_compiling():
        return ops.cross_entropy(input, target, weight, *options)[0]
    if is_direct(input, target, weight):
        return run_loss(input, target, weight, *options)
    return _autograd.cross_entropy.apply(input, target, weight, *options)[0]
