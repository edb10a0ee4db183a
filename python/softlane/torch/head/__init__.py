"""The loss heads of language models: logits that come in chunks, or are split over processes.

The library checks a call, and runs its loop over chunks. This package translates, and chooses the
route: straight to the library, to an operator if something traces or watches, or to the reference
under a transform.
"""

from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat, _reference
from softlane.torch._arguments import (
    check_floating,
    check_shape,
    check_tensors,
    class_dim,
    is_strided,
    is_supported,
    reduced_shape,
)
from softlane.torch._library import flat
from softlane.torch.head import _autograd, _checks, _kernels, _shards
from softlane.torch.head._layer import OPERANDS, Layer, Options, Teacher, autocast_type
from softlane.torch.head._shards import is_dtensor, whole
from softlane.torch.head._tasks import Divergence, Loss, Picks, Scores, Task

__all__ = [
    "Divergence",
    "Layer",
    "Loss",
    "Options",
    "Picks",
    "Scores",
    "Teacher",
    "autocast_type",
    "check_labels",
    "is_dtensor",
    "is_split",
    "local_layer",
    "local_logits",
    "local_teacher",
    "logits_at_once",
    "run",
    "whole",
]


def is_split(logits: Any, target: Any, dim: int | None) -> bool:
    """Returns whether these are labels, and a DTensor that is split by its classes."""
    is_shard = is_dtensor(logits) and any(
        placement.is_shard(class_dim(logits, dim)) for placement in logits.placements
    )
    return is_shard and not target.is_floating_point()


def _check_dim(op: str, x: Any, dim: int) -> None:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"{op}: input has shape {tuple(x.shape)}, but needs a dim {dim}")


def check_labels(op: str, x: Any, target: Any, dim: int) -> None:
    """Raises unless `target` has an integer label for each row of the floating tensor `x`."""
    _checks.check_integers(op, "target", x, target)
    check_floating(op, input=x)
    _check_dim(op, x, dim)
    batch = reduced_shape(x, [dim], False)
    check_shape(op, "target", target, batch, "one label for each row of the input")


def logits_at_once(op: str, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """Returns all logits, for a weight that may have further dims between classes and features."""
    check_tensors(op, input=x, linear_bias=bias)
    check_shape(op, "linear_bias", bias, weight.shape[:-1], "one value for each class")
    flat_bias = None if bias is None else bias.flatten()
    layer = Layer(x, weight.flatten(0, -2), flat_bias, dtype=autocast_type(x))
    _checks.check_layer(op, layer)
    return _reference.linear(layer).unflatten(-1, weight.shape[:-1])


def local_logits(op: str, x: Any, dim: int, group: Any) -> tuple[Layer, Any]:
    """Returns this process's logits as a Layer, and the group that has the other classes."""
    check_tensors(op, input=x)
    _check_dim(op, x, dim)
    x, group = _shards.shard_of(op, "input", x, dim, group)
    return Layer(x.movedim(dim, -1)), group


def local_layer(
    op: str, x: Any, weight: Any, bias: Any, group: Any, names: Any = _checks.STUDENT
) -> tuple[Layer, Any]:
    """Returns this process's rows of a linear layer, and the group that has the others."""
    if weight is None:
        layer, group = local_logits(op, x, -1, group)
        return Layer(layer.input, None, bias), group
    weight, group = _shards.shard_of(op, names[1], weight, 0, group)
    bias, _ = _shards.shard_of(op, names[2], bias, 0, None)
    return Layer(whole(x), weight, bias, None, None, autocast_type(x)), group


def local_teacher(op: str, x: Any, weight: Any, bias: Any) -> Teacher:
    """Returns this process's rows of a teacher's layer, which get no gradient."""
    check_tensors(op, teacher_input=x)
    check_tensors(op, teacher_weight=weight, teacher_bias=bias)
    layer, _ = local_layer(op, x, weight, bias, None, _checks.TEACHER)
    return Teacher._make([*(t if t is None else t.detach() for t in layer[:3]), layer.dtype])


def run(
    op: str,
    layer: Layer,
    task: Task,
    group: Any = None,
    memory_budget: Any = None,
    num_classes: Any = None,
) -> Any:
    """Returns the task's results, with their gradients in autograd's care."""
    operands, x = layer[:OPERANDS], layer.input
    tensors = *operands, *task.tensors()
    takes = is_supported(x, "head") and (
        not isinstance(task, Divergence) or is_supported(x, "distillation")
    )
    is_direct = takes and not torch.compiler.is_compiling() and _compat.is_direct(*tensors)
    if not is_direct or group is not None:
        check_tensors(op, input=x)
        with _shards.on_every_rank(op, group, x.device):
            _checks.check_layer(op, layer)
            task.check(op, layer)
            _checks.check_sizes(op, memory_budget=memory_budget, num_classes=num_classes)
            is_fused = (
                takes
                and all(t is None or is_strided(t) for t in tensors)
                and not _compat.is_transformed()
            )
            # The reference knows of no other process.
            if group is not None and not is_fused:
                raise TypeError(f"{op}: with a group, all tensors must be plain ones in memory")
        if not is_fused:
            return task.reference(layer, num_classes)

    options = Options(memory_budget, num_classes, None if group is None else group.group_name)
    learners = _autograd.NOTHING
    if torch.is_grad_enabled():
        learners = [t is not None and t.requires_grad for t in operands]
    if not is_direct:
        early = _autograd.early_gradients(layer, task, learners)
        found = _kernels.OPERATORS[type(task)](*flat(layer, task, options, (None, None), early))
        return found[: len(found) - sum(early)]
    if any(learners):
        return _autograd.apply_directly(*operands, (op, layer, task, options))
    results = task.empty(layer)
    task.run(layer, _kernels.pass_for(layer, options), results)
    return results
