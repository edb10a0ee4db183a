"""The loss heads of language models: logits that come in chunks, or are split over processes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softlane import _native
from softlane._loss import LossConfig
from softlane.torch import _compat
from softlane.torch._arguments import (
    FLOATS,
    FLOATS_TEXT,
    check_tensors,
    class_dim,
    is_strided,
    is_supported,
    reduced_shape,
)
from softlane.torch._operators import loss_alone, ops
from softlane.torch.head import _operators, _shards
from softlane.torch.head._shards import is_dtensor, whole

__all__ = ["Call", "check_labels", "is_dtensor", "is_split", "whole"]

# Each chunk reads and writes all of the weight's gradient, which its products have to outweigh.
_BUDGETS = {"cpu": 128 << 20, "cuda": 1 << 30}
_SMALL_BYTES = 16 << 20


def is_split(logits: Any, target: Any, dim: int | None) -> bool:
    """Returns whether these are labels, and a DTensor that is split by its classes."""
    is_shard = is_dtensor(logits) and any(
        placement.is_shard(class_dim(logits, dim)) for placement in logits.placements
    )
    return is_shard and not target.is_floating_point()


def _check_shape(op: str, name: str, x: Tensor | None, shape: Any, why: str) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise ValueError(
            f"{op}: {name} has shape {tuple(x.shape)}, but must be {tuple(shape)}, {why}"
        )


def check_labels(op: str, x: Any, target: Any, dim: int) -> None:
    """Raises unless `target` has an integer label for each row of the floating tensor `x`."""
    check_tensors(op, target=target)
    check_tensors(op, input=x, target=target)
    if x.dtype not in FLOATS:
        raise TypeError(f"{op}: input has dtype {x.dtype}, but must be {FLOATS_TEXT}")
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"{op}: input has shape {tuple(x.shape)}, but needs a dim {dim}")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"{op}: target has dtype {target.dtype}, but must hold integer labels")
    batch = reduced_shape(x, [dim], False)
    _check_shape(op, "target", target, batch, "one label for each row of the input")


def _autocast_type(x: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer would take `x` in."""
    kind = x.device.type
    if x.dtype != torch.float64 and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


@dataclass
class Call:
    """The options of one call of a head."""

    op: str
    config: LossConfig
    group: Any
    num_classes: Any
    memory_budget: Any = None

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
            weight, group = _shards.shard_of(op, "linear_weight", weight, 0, self.group)
            x, bias = whole(x), _shards.shard_of(op, "linear_bias", bias, 0, None)[0]
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{op}: group is a {type(group).__name__}, but must be a ProcessGroup that this "
                "process belongs to, such as torch.distributed.group.WORLD"
            )
        given = [t for t in (weight, bias, target, *weights) if t is not None]
        is_fused = is_supported(x) and all(map(is_strided, given)) and not _compat.is_transformed()
        try:
            check_labels(op, x, target, dim)
            self._check(x, weight, bias, weights, target.shape)
            if group is not None and not is_fused:
                raise TypeError(f"{op}: with a group, all tensors must be plain ones in memory")
        except Exception:
            if group is not None:
                _shards.refuse(group, x.device)
            raise

        shape, x, labels = target.shape, x.movedim(dim, -1), target.long()
        if weight is not None:
            x = x.reshape(labels.numel(), x.shape[-1])
        layer = x, weight, bias
        learns = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in layer]
        if is_fused and group is None and not any(learns) and self._is_small(layer, given):
            logits = torch.nn.functional.linear(*layer).view(*shape, len(weight))
            config = self.config._replace(dim=-1)
            return (loss_alone(logits, labels, *weights, x.dtype, *config),)
        arguments = (
            *layer, labels, *weights, op, x.dtype if weight is None else _autocast_type(x),
            self.memory_budget or _BUDGETS.get(x.device.type, 1),
            None if group is None else group.group_name, self.num_classes,
            learns, *self.config[:3], -1, *self.config[4:],
        )  # fmt: skip
        if not is_fused:
            results = _operators.reference(*arguments)
        else:
            is_eager = not torch.compiler.is_compiling() and _compat.is_eager(x, *given)
            results = (_operators.SoftlaneHead.apply if is_eager else ops.head_loss)(*arguments)
            results = (results[0], *results[2:4]) if op == "token_logprobs" else results[:1]
        return tuple(y.view(shape) if self.config.reduction == "none" else y for y in results)

    def _is_small(self, layer: Any, given: Any) -> bool:
        """Returns whether this is a loss on too few logits to repay the loop over chunks."""
        x, weight, _ = layer
        if self.op != "linear_cross_entropy" or torch.compiler.is_compiling():
            return False
        size = len(x) * len(weight) * x.itemsize
        is_plain = (
            x.is_cpu and x.itemsize == _autocast_type(x).itemsize > 2 and self.num_classes is None
        )
        is_small = 0 < size <= min(self.memory_budget or _SMALL_BYTES, _SMALL_BYTES)
        return is_plain and is_small and _compat.is_direct(x, *given)

    def _check(self, x: Tensor, layer: Any, bias: Any, weights: Any, rows: Any) -> None:
        op, (weight, by_row) = self.op, weights
        if not torch.compiler.is_compiling():
            _native.check_loss_options(op, self.config)
        for name, size in (
            ("memory_budget", self.memory_budget),
            ("num_classes", self.num_classes),
        ):
            if size is not None and (not isinstance(size, Integral) or isinstance(size, bool)):
                raise TypeError(f"{op}: {name} is a {type(size).__name__}, but must be an integer")
            if size is not None and not 1 <= int(size) < 2**63:
                raise ValueError(f"{op}: {name} is {size}, but must be from 1 to 2**63 - 1")
        named = {"linear_weight": layer, "linear_bias": bias, "weight": weight}
        check_tensors(op, input=x, **named, sample_weight=by_row)
        for name, tensor in (*named.items(), ("sample_weight", by_row)):
            if tensor is None:
                continue
            if tensor.dtype not in FLOATS:
                raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, but must be floating")
            if name.startswith("linear") and _autocast_type(tensor) != _autocast_type(x):
                raise TypeError(
                    f"{op}: {name} has dtype {tensor.dtype}, but must have the input's, {x.dtype}"
                )
            if not name.startswith("linear") and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{op}: {name} requires a gradient, but must be a constant")
        _check_shape(op, "sample_weight", by_row, rows, "one weight for each row of the input")
        if layer is None and bias is not None:
            raise ValueError(f"{op}: linear_bias is given, but linear_weight is not")
        if layer is not None:
            shape = len(layer) if layer.ndim else 1, x.shape[-1]
            _check_shape(op, "linear_weight", layer, shape, "the classes by the input's features")
            _check_shape(op, "linear_bias", bias, shape[:1], "one value for each class")
