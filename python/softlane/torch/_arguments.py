"""Which tensors the kernels take, and the dtypes and shapes that PyTorch gives results."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softlane import cuda
from softlane.torch import _compat

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
FLOATS_TEXT = "float16, bfloat16, float32 or float64"
_MOST_DIMS = 63


@functools.cache
def _has_passed(device: int, family: str) -> bool:
    if torch.version.hip is not None or not cuda.is_available():
        return False
    failure = cuda.self_check(device)[family]
    if failure is not None:
        warnings.warn(
            f"softlane does not use its {family} kernels on cuda:{device}, as they have failed "
            f"their self-check ({failure}). Results stay right, but gain no speed.",
            stacklevel=1,
        )
    return failure is None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def works_on_gpu(device: int, family: str) -> bool:
    """Returns whether a family of kernels may be used there, and warns once if it has failed."""
    return _has_passed(device, family)


def runs_on(x: Tensor, family: str) -> bool:
    """Returns whether a family of kernels may be used on the device of `x`."""
    return bool(x.is_cpu or x.is_meta or (x.is_cuda and works_on_gpu(x.device.index, family)))


def is_strided(x: Any) -> bool:
    """Returns whether `x` is an ordinary tensor: no subclass, and neither sparse nor nested."""
    return type(x) in _compat.TENSOR_TYPES and x.layout == torch.strided and not x.is_nested


def is_supported(x: Any, family: str = "softmax") -> bool:
    """Returns whether `x` is a tensor of a kind, device and dtype that the kernels take."""
    if not is_strided(x) or x.dtype not in FLOATS or x.ndim > _MOST_DIMS:
        return False
    # These two have no way to transform a custom derivative.
    if _compat.is_transformed() and (torch.compiler.is_compiling() or _compat.is_functionalizing()):
        return False
    return runs_on(x, family)


def is_pytorchs_loss(
    x: Any, target: Any, weight: Any, ignore_index: int, smoothing: float, weight_type: Any = None
) -> bool:
    """Returns whether the kernel takes these arguments, and PyTorch would not refuse them."""
    if not (is_supported(x, "loss") and is_strided(target) and target.device == x.device):
        return False
    shape = x.shape
    if not shape or 0 in shape or not 0 <= smoothing <= 1:
        return False
    if weight is not None and not (
        is_strided(weight)
        and (weight.device, weight.shape) == (x.device, (shape[class_dim(x)],))
        and weight.dtype in (x.dtype, weight_type)
        and not weight.requires_grad
    ):
        return False
    if target.dtype in FLOATS:
        return target.shape == shape and ignore_index < 0
    is_label = target.dtype == torch.int64 or (target.dtype == torch.uint8 and len(shape) <= 2)
    return is_label and target.shape == batch_shape(x, class_dim(x))


def check_tensors(op: str, **tensors: Any) -> None:
    """Raises unless all are tensors on the device of the first. Those after it may be None."""
    first = next(iter(tensors.values()))
    for position, (name, x) in enumerate(tensors.items()):
        if x is None and position > 0:
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name} is a {type(x).__name__}, but must be a tensor")
        if x.device != first.device:
            raise RuntimeError(
                f"{op}: {name} is on {x.device}, but the input is on {first.device}; move {name} "
                f"with .to('{first.device}')"
            )


def check_floating(op: str, **tensors: Tensor | None) -> None:
    """Raises unless each is None or has a dtype that the kernels take."""
    for name, x in tensors.items():
        if x is not None and x.dtype not in FLOATS:
            raise TypeError(f"{op}: {name} has dtype {x.dtype}, but must be {FLOATS_TEXT}")


def as_weights(x: Any) -> Any:
    """Returns a mask of booleans or integers as the weights of its rows, and all else as it is."""
    is_mask = isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex())
    return x.float() if is_mask else x


def check_constant(op: str, **tensors: Tensor | None) -> None:
    """Raises if one of these would be asked for a gradient, which the op does not have."""
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{op}: {name} requires a gradient, but must be a constant; pass its detach()"
            )


def check_shape(op: str, name: str, x: Tensor | None, shape: Any, why: str) -> None:
    """Raises unless `x` is None or has this shape."""
    if x is not None and tuple(x.shape) != tuple(shape):
        raise ValueError(
            f"{op}: {name} has shape {tuple(x.shape)}, but must be {tuple(shape)}, {why}"
        )


def class_dim(x: Tensor, dim: int | None = None) -> int:
    """Returns the dim of a loss's classes. By default it is 1, or 0 if there is no other."""
    return min(len(x.shape) - 1, 1) if dim is None else dim % max(len(x.shape), 1)


def batch_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    """Returns the shape of logits without their classes, for a `dim` that is not negative."""
    shape = tuple(x.shape)
    return shape[:dim] + shape[dim + 1 :]


def reduced_shape(x: Tensor, dim: Sequence[int], keepdim: bool) -> list[int]:
    """Returns the shape of `x` with the dims `dim` removed, or of size 1."""
    reduced = [d % max(x.ndim, 1) for d in dim]
    return [1 if d in reduced else n for d, n in enumerate(x.shape) if keepdim or d not in reduced]


def result_type(x: Tensor, on_cpu_too: bool = False) -> torch.dtype:
    """Under autocast, PyTorch's loss is float32, and on a GPU the rest of the family is too."""
    if x.dtype.itemsize == 2 and (x.is_cuda or (on_cpu_too and x.is_cpu)):
        return torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
    return x.dtype


def compute_type(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the dtype that the kernels compute in for inputs and results of these."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
