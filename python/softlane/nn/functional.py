"""The layers and the loss as functions."""

from softlane import _native
from softlane._implicit import implicit_dim
from softlane._loss import LossConfig
from softlane._native import Tensor
from softlane._tensor import kinds, math
from softlane._types import Reduction

__all__ = ["cross_entropy", "linear", "log_softmax", "relu", "softmax"]


def _class_dim(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input is of type {type(input).__name__}, but must be a Tensor")
    return implicit_dim(op, input.ndim, stacklevel) if dim is None else dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: kinds.dtype | None = None
) -> Tensor:
    """Returns the softmax along `dim`. None warns, and is 0 for 0, 1 or 3 dims, else 1."""
    dim = _class_dim("softmax", input, dim, _stacklevel)
    return input.softmax(dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: kinds.dtype | None = None
) -> Tensor:
    """Returns the logarithm of `softmax`."""
    dim = _class_dim("log_softmax", input, dim, _stacklevel)
    return input.log_softmax(dim, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Returns the loss for logits with their classes in dim 1: see `softlane.cross_entropy`."""
    config = LossConfig(ignore_index, reduction, label_smoothing)
    return _native.tensor_cross_entropy(input, target, weight, None, config, None)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight.T + bias`."""
    return _native.linear(input, weight, bias)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Returns `input` with its negative elements set to 0."""
    result: Tensor = math.relu(input)
    return input.copy_(result) if inplace else result
