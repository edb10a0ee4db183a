"""The fused options, spelled out in other operations.

These serve where the fused kernels cannot be seen into: under torch.compile and torch.func, for
gradients of gradients, and for tensors that the kernels do not take.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _functions, _kernels
from softlane.torch._operators import is_direct, label_weights
from softlane.torch._options import Extras
from softlane.torch._takes import takes_logits, widened


def is_needed(x: Tensor, *others: Tensor | None) -> bool:
    """Returns whether the fused kernels cannot be called on these."""
    return torch.compiler.is_compiling() or not (takes_logits(x) and is_direct(x, *others))


def gradients(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    needed: Sequence[bool],
    grads: Sequence[Any],
) -> list[Tensor | None]:
    """Returns gradients of `function(*inputs)` that can be differentiated in turn."""
    with torch.enable_grad():
        # Aliases, so that an input that also lies behind another is not counted twice.
        inputs = [x.view_as(x) if is_on else x for x, is_on in zip(inputs, needed, strict=False)]
        results = function(*inputs)
    used = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None]
    wanted = [x for x, is_on in zip(inputs, needed, strict=False) if is_on]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in used],
            wanted,
            [grad for _, grad in used],
            create_graph=torch.is_grad_enabled(),
        )
    )
    return [next(found) if is_on else None for is_on in needed[: len(inputs)]]


def _loaded(x: Tensor, counts: Tensor | None, extras: Extras) -> Tensor:
    """Returns the logits as the loss sees them, with 0 in the rows that do not count."""
    z = widened(x if counts is None else x.where(counts.unsqueeze(_kernels.class_dim(x)), 0))
    if extras.softcap:
        z = extras.softcap * (z / extras.softcap).tanh()
    return z / extras.temperature


def softmax(x: Tensor, dim: int, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    """Returns the softmax with attention's options, in float32 at least."""
    z = widened(x) * scale
    if mask is None and not causal:
        return _functions.normalise("softmax", z, dim)
    if mask is not None and mask.dtype == torch.bool:
        z = z.where(mask, -math.inf)
    elif mask is not None:
        z = (z + mask.to(z.dtype)).where(mask != -math.inf, -math.inf)
    if causal:
        z = z.where(x.new_ones(x.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    has_any = (z != -math.inf).any(dim, keepdim=True)
    return _functions.normalise("softmax", z.where(has_any, 0), dim).where(has_any, 0)


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    extras: Extras,
) -> Tensor:
    """Returns the loss with its options, in float32 at least."""
    is_dense = target.is_floating_point()
    counts = None if is_dense else target != ignore_index
    z = _loaded(x, counts, extras)
    target = target if is_dense else target.long()
    weight = None if weight is None else weight.to(z.dtype)
    loss = _functions.cross_entropy(z, target, weight, ignore_index, reduction, smoothing)
    if not extras.z_loss:
        return loss
    squares = _functions.logsumexp(z, _kernels.class_dim(x)).square()
    own = torch.ones_like(squares) if is_dense else label_weights(target, weight, ignore_index)
    squares = own * squares
    if reduction != "none":
        squares = squares.sum()
    if reduction == "mean":
        squares = squares / own.sum().where(own.sum() != 0, 1)
    return loss + extras.z_loss * squares


def token_scores(
    x: Tensor, labels: Tensor, ignore_index: int, extras: Extras
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's loss and entropy, and whether its label is its argmax."""
    dim, counts = _kernels.class_dim(x), labels != ignore_index
    z = _loaded(x, counts, extras)
    log_p = _functions.log_softmax(z, dim)
    loss = -log_p.gather(dim, labels.long().where(counts, 0).unsqueeze(dim)).squeeze(dim)
    entropy = -(log_p.exp() * log_p.where(log_p != -math.inf, 0)).sum(dim)
    return loss.where(counts, 0), entropy.where(counts, 0), counts & (z.argmax(dim) == labels)
