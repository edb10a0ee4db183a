"""The layers and the loss as functions."""

import warnings

from softlane import _native
from softlane._implicit import implicit_dim
from softlane._loss import LossConfig
from softlane._native import Tensor
from softlane._tensor import kinds, math
from softlane._tensor.composed import check_indices, gather, where
from softlane._tensor.creation import arange, rand
from softlane._tensor.kinds import checked
from softlane._tensor.math import sigmoid, tanh
from softlane._types import Reduction

__all__ = [
    "cross_entropy",
    "dropout",
    "linear",
    "log_softmax",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]


def _class_dim(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    checked(op, "input", input)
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


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Returns int64 rows that are 1 at each label. By default the largest is the last class."""
    if num_classes == -1:
        num_classes = int(checked("one_hot", "tensor", tensor).max()) + 1
    check_indices("one_hot", "tensor", tensor, num_classes)
    return (tensor.unsqueeze(-1) == arange(num_classes, device=tensor.device)).long()


def _reduced(op: str, losses: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{op}: reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return (losses.double().sum() / divisor).to(losses.dtype)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Returns minus each label's entry of `input`, which holds log-probabilities in dim 1."""
    op, shape = "nll_loss", checked("nll_loss", "input", input).shape
    dim = min(len(shape) - 1, 1)
    if not input.dtype.is_floating_point:
        raise kinds.DTypeError(f"{op}: input has dtype {input.dtype}, but must be floating")
    if dim < 0 or checked(op, "target", target).shape != (*shape[:dim], *shape[dim + 1 :]):
        raise kinds.ShapeError(
            f"{op}: target has shape {tuple(target.shape)}, but must have that of input, "
            f"{tuple(shape)}, without its classes"
        )
    if weight is not None and checked(op, "weight", weight).shape != (shape[dim],):
        raise kinds.ShapeError(
            f"{op}: weight has shape {tuple(weight.shape)}, but must be ({shape[dim]},)"
        )
    counts = target != ignore_index
    labels = where(counts, target, 0)
    check_indices(op, "target", labels, shape[dim])
    own = counts if weight is None else where(counts, weight[labels], 0)
    losses = where(counts, -gather(input, dim, labels.unsqueeze(dim)).squeeze(dim) * own, 0)
    return _reduced(op, losses, reduction, own.double().sum())


def mse_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """Returns the squared differences."""
    op = "mse_loss"
    if checked(op, "input", input).shape != checked(op, "target", target).shape:
        shapes = f"{tuple(target.shape)}, which differs from the input's, {tuple(input.shape)}"
        warnings.warn(f"{op}: target has shape {shapes}, so they are broadcast", stacklevel=2)
    squares = (input - target) ** 2
    if not squares.dtype.is_floating_point:
        raise kinds.DTypeError(f"{op}: input has dtype {input.dtype}, but must be floating")
    return _reduced(op, squares, reduction, squares.numel())


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p`, and divides the rest by 1 - `p`."""
    checked("dropout", "input", input)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p is {p}, but must be from 0 to 1")
    if not training or p == 0:
        return input
    if not input.dtype.is_floating_point:
        raise kinds.DTypeError(f"dropout: input has dtype {input.dtype}, but must be floating")
    stays = (rand(input.shape, device=input.device) >= p).to(input.dtype)
    factors = stays * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(factors) if inplace else input * factors
