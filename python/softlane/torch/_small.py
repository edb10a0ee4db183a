"""The autograd nodes of small calls on the CPU, which native code checks, allocates and computes.

Each saves the same tensors as the general op does, as a checkpoint may run a call again by that
route. It leaves to that op any backward pass that is differentiated, transformed or watched.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane._loss import LossConfig
from softlane.torch import _autograd, _compat

# As PyTorch's operator numbers them.
REDUCTIONS = ("none", "mean", "sum")


def _generally(op: _autograd.Op, grad: Tensor, saved: Any, **attributes: Any) -> Any:
    """Returns the gradient of the logits, from a stand-in for the op's own context."""
    needed = (True, False, False, False)
    ctx = SimpleNamespace(saved_tensors=saved, needs_input_grad=needed, scale=None, **attributes)
    return op.backward(ctx, grad)[0]


class SoftlaneSoftmax(torch.autograd.Function):  # type: ignore[misc]
    """Softmax or its logarithm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[int, bool]) -> Any:
        """The options are the dim, and whether to take the logarithm."""
        ctx.options = dim, is_log = options
        output = _native.torch_small_softmax(x, dim, is_log)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Returns the gradient of `x`."""
        (output,), (dim, is_log) = ctx.saved_tensors, ctx.options
        found = _native.torch_small_softmax_backward(grad, output, dim, is_log)
        if found is None:
            options = {"dim": [dim], "is_log": is_log, "dtype": output.dtype}
            found = _generally(_autograd.softmax, grad, [output], **options)
        return found, None


class SoftlaneLogsumexp(torch.autograd.Function):  # type: ignore[misc]
    """Logsumexp along one dim."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[int, bool]) -> Any:
        """The options are `dim` and `keepdim`."""
        ctx.options = dim, keepdim = options
        output = _native.torch_small_logsumexp(x, dim, keepdim)
        ctx.save_for_backward(x, output.clone())
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """Returns the gradient of `x`."""
        (x, output), (dim, keepdim) = ctx.saved_tensors, ctx.options
        found = _native.torch_small_logsumexp_backward(grad, x, output, dim)
        if found is None:
            return _generally(_autograd.logsumexp, grad, [x, None, output], dim=[dim]), None
        return found.mul_(grad if keepdim else grad.unsqueeze(dim)), None


class SoftlaneCrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """The loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, others: tuple[Tensor, Any, Any, bool]) -> Any:
        """The others are the target, the weight, the options, and whether to save a copy of `x`.

        A copy is a second result, so that a second derivative finds its way back to `x`.
        """
        target, weight, ctx.options, copies = others
        loss, statistics = _native.torch_small_loss(x, target, weight, ctx.options, True)
        x = x.clone(memory_format=torch.contiguous_format) if copies else x
        ctx.save_for_backward(x, target, weight, statistics)
        ctx.set_materialize_grads(False)
        return (loss, x) if copies else loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_copy: Tensor | None = None) -> Any:
        """Returns the gradient of `x`."""
        if grad is None:
            return of_copy, None
        x, target, weight, statistics = ctx.saved_tensors
        found = _native.torch_small_loss_backward(grad, x, target, weight, statistics, ctx.options)
        if found is None:
            reduction, ignore_index, smoothing = ctx.options
            config = LossConfig(ignore_index, REDUCTIONS[reduction], smoothing)
            saved = x, target, weight, None, statistics, None
            found = _generally(_autograd.loss, grad, saved, config=config, dtype=x.dtype)
        return found if of_copy is None else found + of_copy, None


softmax = _compat.direct_apply(SoftlaneSoftmax)
logsumexp = _compat.direct_apply(SoftlaneLogsumexp)
loss = _compat.direct_apply(SoftlaneCrossEntropy)
