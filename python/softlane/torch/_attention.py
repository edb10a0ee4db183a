"""Softmax with a scale, a mask or causality."""

from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane.torch import _kernels, _unfused
from softlane.torch._autograd import unfused_softmax_backward
from softlane.torch._operators import is_direct
from softlane.torch._options import check_integer, check_number, check_tensor
from softlane.torch._takes import FLOATS, is_dense


class _MaskedSoftmax(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, dim: int, scale: float, causal: bool, dtype: Any
    ) -> Tensor:
        result = _kernels.result_like(x, dtype)
        hidden = None if mask is None else mask.expand(x.shape)
        _native.torch_masked_softmax(x, result, dim, scale, hidden, causal)
        ctx.options = dim, scale, x.dtype, None if mask is None else mask.shape
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (output,), (dim, scale, dtype, mask_shape) = ctx.saved_tensors, ctx.options
        if not (ctx.needs_input_grad[1] or torch.is_grad_enabled()) and is_direct(grad):
            result = _kernels.result_like(output, dtype)
            _native.torch_scaled_softmax_backward(grad, output, result, dim, scale)
            return result, *[None] * 5
        unscaled = unfused_softmax_backward(grad, output, dim, is_log=False)
        for_mask = unscaled.sum_to_size(mask_shape) if ctx.needs_input_grad[1] else None
        return unscaled * scale, for_mask, *[None] * 4


def _check_mask(mask: Any, x: Tensor) -> None:
    check_tensor("softmax", "mask", mask, x.device)
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(
            f"softmax: mask has dtype {mask.dtype}, but must be bool (True where an entry counts) "
            "or floating (added to the input)"
        )
    pairs = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.ndim > x.ndim or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"softmax: mask has shape {tuple(mask.shape)}, but must broadcast to the input's, "
            f"{tuple(x.shape)}"
        )


def softmax(x: Tensor, dim: Any, dtype: Any, scale: Any, mask: Any, causal: Any) -> Tensor:
    """Checks the options, and returns `softmax(scale * x + mask)` in `dtype`."""
    if x.dtype not in FLOATS or dtype not in FLOATS:
        name, found = ("input has dtype", x.dtype) if dtype in FLOATS else ("dtype is", dtype)
        raise TypeError(
            f"softmax: {name} {found}, but must be float16, bfloat16, float32 or float64"
        )
    scale = 1.0 if scale is None else check_number("softmax", "scale", scale)
    dim, rank = check_integer("softmax", "dim", dim), max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"softmax: dim is {dim}, but input has shape {tuple(x.shape)} "
            f"(valid: {-rank}..{rank - 1})"
        )
    if not isinstance(causal, bool):
        raise TypeError(f"softmax: causal is a {type(causal).__name__}, but must be True or False")
    if causal and (x.ndim < 2 or dim % rank != rank - 1):
        raise ValueError(
            f"softmax: dim is {dim} of shape {tuple(x.shape)}, but with causal=True it must be the "
            "last of two dims or more"
        )
    if mask is not None:
        _check_mask(mask, x)
    if _unfused.is_needed(x, mask) or not (mask is None or is_dense(mask)):
        return _unfused.softmax(
            x.to(torch.promote_types(x.dtype, dtype)), dim, scale, mask, causal
        ).to(dtype)
    return _MaskedSoftmax.apply(x, mask, dim, scale, causal, dtype)
