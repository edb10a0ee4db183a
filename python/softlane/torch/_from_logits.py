"""Autograd for a Scoring of logits that are in memory."""

from typing import Any

import torch
from torch import Tensor

from softlane.torch import _kernels, _unfused
from softlane.torch._operators import is_eager
from softlane.torch._scoring import Scoring


def results_of(ctx: Any, loss: Tensor, statistics: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
    """Returns a Function's outputs: the loss, and if asked for, the entropy and the hits."""
    if not scoring.extras.entropy:
        return (loss,)
    correct = statistics[..., 3] == 1
    ctx.mark_non_differentiable(correct)
    ctx.set_materialize_grads(False)
    return loss, statistics[..., 2].clone(), correct


def upstream_of(grads: Any, statistics: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of the loss and of the entropy, from those of these outputs."""
    loss_grad = statistics.new_zeros(statistics.shape[:-1]) if grads[0] is None else grads[0]
    return loss_grad, grads[1] if len(grads) > 1 else None


def is_one_kernel(grads: Any, scoring: Scoring) -> bool:
    """Returns whether nothing needs to see into a backward pass."""
    if not torch.is_grad_enabled() and is_eager(*grads):
        return True
    if scoring.is_shared:
        raise RuntimeError(
            "softlane.torch: with classes split over processes, a backward pass cannot be "
            "differentiated or batched"
        )
    return False


def _real_classes(x: Tensor, scoring: Scoring) -> Tensor:
    return (
        x
        if scoring.vocabulary is None
        else x.narrow(_kernels.class_dim(x), 0, scoring.vocabulary.own)
    )


def unfused(x: Tensor, target: Tensor, scoring: Scoring) -> tuple[Tensor, ...]:
    """Returns what FromLogits does, for a call without shards."""
    x = _real_classes(x, scoring)
    if scoring.extras.entropy:
        return _unfused.token_scores(x, target, scoring.ignore_index, scoring.extras)
    options = scoring.ignore_index, scoring.reduction, scoring.smoothing, scoring.extras
    return (_unfused.cross_entropy(x, target, scoring.weight, *options),)


class FromLogits(torch.autograd.Function):  # type: ignore[misc]
    """Saves the logits and a few values for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, scoring: Scoring, dtype: Any) -> Any:
        """Returns results_of()."""
        loss, statistics = scoring.forward(_real_classes(x, scoring), target, dtype)
        ctx.scoring = scoring
        ctx.save_for_backward(x, target, statistics, scoring.weight)
        return results_of(ctx, loss, statistics, scoring)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Returns the logits' gradient."""
        (x, target, statistics, _), scoring = ctx.saved_tensors, ctx.scoring
        upstream = upstream_of(grads, statistics)
        if not is_one_kernel(upstream, scoring):
            (result,) = _unfused.gradients(
                lambda x: unfused(x, target, scoring), [x], [True], upstream
            )
            return result, None, None, None
        result = _kernels.result_like(x, x.dtype)
        real = _real_classes(result, scoring)
        if real.shape != x.shape:
            dim = _kernels.class_dim(x)
            result.narrow(dim, real.shape[dim], x.shape[dim] - real.shape[dim]).zero_()
        scoring.backward(_real_classes(x, scoring), target, statistics, upstream, real)
        return result, None, None, None
