"""A pass of a head in the library, as a function and as an operator for each task.

A pass returns the task's results, and then the gradients that are `needed`, one for each operand.
A backward pass of Scores returns only the gradients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from softlane.torch._arguments import compute_type
from softlane.torch._library import operator, ops
from softlane.torch._operators import result_like
from softlane.torch.head._layer import OPERANDS, Layer, Options, Pass
from softlane.torch.head._products import products_for
from softlane.torch.head._shards import Shards
from softlane.torch.head._tasks import Divergence, Loss, Picks, Scores, Task


class Upstream(NamedTuple):
    """The gradients of a task's results. A forward pass has none, and takes the first for 1."""

    grad_output: Tensor | None = None
    entropy_grad: Tensor | None = None


def pass_for(layer: Layer, options: Options) -> Pass:
    """Returns the pass that finds no gradients."""
    shards = None if options.group is None else Shards(options.group)
    return Pass(options.memory_budget, options.num_classes, shards, products_for(layer))


def gradient_types(layer: Layer, options: Options, is_final: bool) -> list[torch.dtype | None]:
    """Returns the dtypes of the operands' gradients, which are rounded only once they are whole."""
    is_final = layer.linear_weight is None or (is_final and options.group is None)
    operands = layer[:OPERANDS]
    return [x if x is None else x.dtype if is_final else compute_type(x.dtype) for x in operands]


def _empty_results(layer: Layer, task: Task, upstream: Upstream) -> list[Tensor]:
    """Scores that nothing asks for would cost a backward pass time."""
    is_unused = isinstance(task, Scores) and upstream.grad_output is not None
    return [] if is_unused else task.empty(layer)


def run(
    layer: Layer,
    task: Task,
    options: Options,
    upstream: Upstream,
    needed: Sequence[bool],
    kept_logits: Tensor | None = None,
) -> list[Tensor]:
    """Runs a pass. With an upstream gradient, `kept_logits` has those of the forward pass."""
    is_backward = upstream.grad_output is not None
    results, dtypes = (
        _empty_results(layer, task, upstream),
        gradient_types(layer, options, is_backward),
    )
    gradients = [
        result_like(x, dtype) if is_on else None
        for x, dtype, is_on in zip(layer, dtypes, needed, strict=False)
    ]
    step = Pass(*pass_for(layer, options)[:4], kept_logits, is_backward, *upstream, gradients)
    task.run(layer, step, results)
    return [*results, *(x for x in gradients if x is not None)]


def _empty(
    layer: Layer, task: Task, options: Options, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    dtypes = gradient_types(layer, options, upstream.grad_output is not None)
    wanted = zip(layer, dtypes, needed, strict=False)
    return [
        *_empty_results(layer, task, upstream),
        *(torch.empty_like(x, dtype=dtype) for x, dtype, is_on in wanted if is_on),
    ]


@operator(_empty)
def linear_loss(
    layer: Layer, task: Loss, options: Options, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    """Runs a pass of the cross-entropy."""
    return run(layer, task, options, upstream, needed)


@operator(_empty)
def linear_scores(
    layer: Layer, task: Scores, options: Options, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    """Runs a pass of the scores for each token."""
    return run(layer, task, options, upstream, needed)


@operator(_empty)
def linear_picks(
    layer: Layer, task: Picks, options: Options, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    """Runs a pass of the gathered log-probabilities."""
    return run(layer, task, options, upstream, needed)


@operator(_empty)
def linear_divergence(
    layer: Layer, task: Divergence, options: Options, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    """Runs a pass of the distillation loss."""
    return run(layer, task, options, upstream, needed)


KERNELS = {
    Loss: linear_loss,
    Scores: linear_scores,
    Picks: linear_picks,
    Divergence: linear_divergence,
}
OPERATORS = {task: getattr(ops, kernel.__name__).default for task, kernel in KERNELS.items()}
