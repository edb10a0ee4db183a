"""Which arguments the kernels take, and the dtypes that PyTorch gives results."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from softlane import cuda
from softlane.torch import _kernels
from softlane.torch._operators import is_transformed

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES, torch.float64)
_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_MOST_DIMS = 63


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_cuda() -> bool:
    return torch.version.hip is None and cuda.is_available()


def is_dense(x: object) -> bool:
    return type(x) in _TYPES and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]


def _is_functionalizing() -> bool:
    functorch = torch._C._functorch
    layers = functorch.get_interpreter_stack() or ()
    return any(layer.key() == functorch.TransformType.Functionalize for layer in layers)


def takes_logits(x: Any) -> bool:
    """Returns whether `x` is a tensor of a kind, device and dtype that the kernels take."""
    if not is_dense(x) or x.dtype not in FLOATS or x.ndim > _MOST_DIMS:
        return False
    # These two have no way to transform a custom derivative.
    if is_transformed() and (torch.compiler.is_compiling() or _is_functionalizing()):
        return False
    return bool(x.is_cpu or x.is_meta or (x.is_cuda and _has_cuda()))


def result_type(x: Tensor, on_cpu_too: bool = False) -> torch.dtype:
    """Under autocast, PyTorch's loss is float32, and on a GPU the rest of the family is too."""
    if x.dtype in HALVES and (x.is_cuda or (on_cpu_too and x.is_cpu)):
        return torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
    return x.dtype


def takes_loss(
    x: Any, target: Any, weight: Any, ignore_index: int, smoothing: float, weight_type: Any = None
) -> bool:
    """Returns whether the kernel takes these arguments, and PyTorch would not refuse them."""
    if not (
        takes_logits(x) and is_dense(target) and target.device == x.device and 0 <= smoothing <= 1
    ):
        return False
    shape = x.shape
    if not shape or 0 in shape:
        return False
    if weight is not None and not (
        is_dense(weight)
        and (weight.device, weight.shape) == (x.device, (shape[min(len(shape) - 1, 1)],))
        and weight.dtype in (x.dtype, weight_type)
        and not weight.requires_grad
    ):
        return False
    if target.dtype in FLOATS:
        return target.shape == shape and ignore_index < 0
    is_label = target.dtype == torch.int64 or (target.dtype == torch.uint8 and len(shape) <= 2)
    return is_label and target.shape != shape and target.shape == _kernels.batch_shape(x)


def loss_type(own: torch.dtype, target: Tensor) -> torch.dtype:
    """Returns the dtype of PyTorch's loss, for logits of dtype `own`."""
    return torch.promote_types(own, target.dtype) if target.is_floating_point() else own


def widened(x: Tensor) -> Tensor:
    """Returns `x` in the dtype that it is computed in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
