"""The loss heads of language models: logits that come in chunks, or are split over processes."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane._loss import LossConfig
from softlane.torch import _compat
from softlane.torch._arguments import (
    check_constant,
    check_floating,
    check_shape,
    check_tensors,
    class_dim,
    is_strided,
    is_supported,
    reduced_shape,
)
from softlane.torch._operators import loss_alone, ops
from softlane.torch.head import _checks, _chunks, _gather, _operators, _shards
from softlane.torch.head._shards import is_dtensor, whole

__all__ = ["Call", "check_labels", "is_dtensor", "is_split", "logits_at_once", "whole"]

_SMALL_BYTES = 16 << 20


def is_split(logits: Any, target: Any, dim: int | None) -> bool:
    """Returns whether these are labels, and a DTensor that is split by its classes."""
    is_shard = is_dtensor(logits) and any(
        placement.is_shard(class_dim(logits, dim)) for placement in logits.placements
    )
    return is_shard and not target.is_floating_point()


def check_labels(op: str, x: Any, target: Any, dim: int) -> None:
    """Raises unless `target` has an integer label for each row of the floating tensor `x`."""
    check_tensors(op, target=target)
    check_tensors(op, input=x, target=target)
    check_floating(op, input=x)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"{op}: input has shape {tuple(x.shape)}, but needs a dim {dim}")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"{op}: target has dtype {target.dtype}, but must hold integer labels")
    batch = reduced_shape(x, [dim], False)
    check_shape(op, "target", target, batch, "one label for each row of the input")


def logits_at_once(op: str, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """Returns all logits, for a weight that may have further dims between classes and features."""
    check_tensors(op, input=x, linear_bias=bias)
    check_shape(op, "linear_bias", bias, weight.shape[:-1], "one value for each class")
    layer = x, weight.flatten(0, -2), None if bias is None else bias.flatten()
    _checks.check_layer(op, layer)
    every = torch.ones((), dtype=torch.bool, device=x.device)
    logits = _operators.linear(layer, every, _checks.autocast_type(x), None)
    return logits.unflatten(-1, weight.shape[:-1])


@dataclass
class Call:
    """The options of one call of a head."""

    op: str
    config: LossConfig
    group: Any
    num_classes: Any
    memory_budget: Any = None
    # For gather_logprobs.
    index: Any = None

    def run(self, x: Any, weight: Any, bias: Any, *others: Any) -> tuple[Tensor, ...]:
        """Returns the loss, or the three results of `token_logprobs`.

        `weight` and `bias` are the linear layer's. The others are the labels and their two weights.
        """
        op, (target, *weights) = self.op, map(whole, others)
        check_tensors(op, input=x)
        dim = class_dim(x) if self.config.dim is None else self.config.dim
        if weight is None:
            x, group = _shards.shard_of(op, "input", x, dim, self.group)
        else:
            (x, weight, bias), group = _checks.local_layer(op, (x, weight, bias), self.group)
        given = [t for t in (weight, bias, target, *weights) if t is not None]
        is_fused = is_supported(x) and all(map(is_strided, given)) and not _compat.is_transformed()
        with _checks.on_every_rank(op, group, x.device):
            check_labels(op, x, target, dim)
            self._check((x, weight, bias), weights, target.shape)
            _checks.check_fused(op, group, is_fused)

        shape, x, labels = target.shape, x.movedim(dim, -1), target.long()
        if weight is not None:
            x = x.reshape(labels.numel(), x.shape[-1])
        layer = x, weight, bias
        learns = _checks.learners(layer)
        if is_fused and group is None and not any(learns) and self._is_small(layer, given):
            logits = torch.nn.functional.linear(*layer).view(*shape, len(weight))
            config = self.config._replace(dim=-1)
            # The route below raises it again, in the words of this op.
            with contextlib.suppress(IndexError, ValueError):
                return (loss_alone(logits, labels, *weights, x.dtype, *config),)
        arguments = (
            *layer, labels, *weights, op, x.dtype if weight is None else _checks.autocast_type(x),
            self.memory_budget or _chunks.default_budget(x.device),
            None if group is None else group.group_name, self.num_classes,
            learns, *self.config[:3], -1, *self.config[4:],
        )  # fmt: skip
        if self.index is not None and is_fused:
            return (ops.gather_logprobs(self.index, *arguments)[0],)
        if self.index is not None:
            return (_gather.reference(self.index, *arguments),)
        if not is_fused:
            results = _operators.reference(*arguments)
        else:
            is_eager = not torch.compiler.is_compiling() and _compat.is_eager(x, *given)
            results = (_operators.SoftlaneHead.apply if is_eager else ops.head_loss)(*arguments)
            # All but the statistics, and what follows the results for the tokens.
            results = (results[0], *results[2 : len(_operators.Head.of(arguments).names)])
        return tuple(y.view(shape) if self.config.reduction == "none" else y for y in results)

    def _is_small(self, layer: Any, given: Any) -> bool:
        """Returns whether this is a loss on too few logits to repay the loop over chunks."""
        x, weight, _ = layer
        if self.op != "linear_cross_entropy" or torch.compiler.is_compiling():
            return False
        size = len(x) * len(weight) * x.itemsize
        is_plain = (
            x.is_cpu
            and x.itemsize == _checks.autocast_type(x).itemsize > 2
            and self.num_classes is None
        )
        is_small = 0 < size <= min(self.memory_budget or _SMALL_BYTES, _SMALL_BYTES)
        return is_plain and is_small and _compat.is_direct(x, *given)

    def _check(self, layer: Any, weights: Any, rows: Any) -> None:
        op, named = self.op, dict(zip(("weight", "sample_weight"), weights, strict=True))
        if not torch.compiler.is_compiling():
            _native.check_loss_options(op, self.config)
        _checks.check_sizes(op, memory_budget=self.memory_budget, num_classes=self.num_classes)
        _checks.check_layer(op, layer)
        check_tensors(op, input=layer[0], **named)
        check_floating(op, **named)
        check_constant(op, **named)
        check_shape(op, "sample_weight", weights[1], rows, "one weight for each row of the input")
