"""The kernels on tensors that have memory: each allocates its results and calls the library."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softlane import _native

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"softlane.torch needs PyTorch 2.11 or later, but found {torch.__version__}")
_native.torch_connect(torch._C.__file__, Tensor.__dlpack_c_exchange_api__)

_CACHED_FROM = _native.torch_cached_result_bytes
# Copying the form of one of these takes half as long as asking for a shape and a dtype.
_SCALARS = {
    dtype: torch.empty((), dtype=dtype, device="cpu")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


def result_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what `empty_like` does, and so keeps the order of dims in memory."""
    if x.nbytes < _CACHED_FROM or not x.is_cpu:
        return torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    # As a capsule, which spares PyTorch a dozen questions about its owner.
    capsule = _native.torch_cached_like(x, None if dtype is x.dtype else dtype).__dlpack__()
    memory = torch.from_dlpack(capsule)
    if x.is_contiguous():
        return memory
    # The two may differ for dims of size 1 and for broadcast ones.
    strides = torch.empty_like(x, device="meta").stride()
    return memory if memory.stride() == strides else memory.as_strided_(x.shape, strides)


def softmax(x: Tensor, dim: Sequence[int], dtype: torch.dtype, is_log: bool) -> Tensor:
    """Returns the softmax, or its logarithm."""
    result = result_like(x, dtype)
    (_native.torch_log_softmax if is_log else _native.torch_softmax)(x, result, dim)
    return result


def softmax_backward(
    grad: Tensor, output: Tensor, dim: Sequence[int], dtype: torch.dtype, is_log: bool
) -> Tensor:
    """Returns the gradient of the input of either."""
    result = result_like(output, dtype)
    kernel = _native.torch_log_softmax_backward if is_log else _native.torch_softmax_backward
    kernel(grad, output, result, dim)
    return result


def reduced_shape(x: Tensor, dim: Sequence[int], keepdim: bool) -> list[int]:
    """Returns the shape of `x` with the dims `dim` removed, or of size 1."""
    reduced = [d % max(x.ndim, 1) for d in dim]
    return [1 if d in reduced else n for d, n in enumerate(x.shape) if keepdim or d not in reduced]


def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    """Returns the logsumexp."""
    result = x.new_empty(reduced_shape(x, dim, keepdim), dtype=dtype)
    _native.torch_logsumexp(x, result, dim)
    return result


def class_dim(x: Tensor) -> int:
    """Returns the dim of a loss's classes: 1, or 0 if there is no other."""
    return min(len(x.shape) - 1, 1)


def batch_shape(x: Tensor) -> tuple[int, ...]:
    """Returns the shape of logits without their classes."""
    shape = tuple(x.shape)
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


def loss_results(
    x: Tensor, target: Tensor, reduction: str, dtype: torch.dtype, values: int = 2
) -> tuple[Tensor, Tensor]:
    """Returns room for the loss, and for the values of each row that its gradient needs."""
    batch = batch_shape(x)
    is_double = torch.float64 in (x.dtype, target.dtype, dtype)
    return (
        x.new_empty(batch if reduction == "none" else (), dtype=dtype),
        x.new_empty((*batch, values), dtype=torch.float64 if is_double else torch.float32),
    )


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the rows' statistics."""
    loss, statistics = loss_results(x, target, reduction, dtype)
    _native.torch_loss_pass(
        x, target, weight, ignore_index, reduction, smoothing, statistics, loss, None, None, None
    )
    return loss, statistics


def cross_entropy_alone(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the loss, where no gradient will be asked for."""
    if reduction != "none" and x.is_cpu:
        loss = torch.empty_like(_SCALARS[dtype])
    else:
        loss = x.new_empty(batch_shape(x) if reduction == "none" else (), dtype=dtype)
    _native.torch_loss_pass(
        x, target, weight, ignore_index, reduction, smoothing, None, loss, None, None, None
    )
    return loss


def cross_entropy_backward(
    grad: Tensor,
    statistics: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    """Returns the gradient of the logits."""
    result = result_like(x, x.dtype)
    _native.torch_loss_pass(
        x, target, weight, ignore_index, reduction, smoothing, statistics, None, grad, result, None
    )
    return result
