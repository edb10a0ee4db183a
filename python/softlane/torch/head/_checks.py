"""What the heads ask of their linear layers, their sizes and their process groups."""

from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softlane.torch._arguments import check_floating, check_shape, check_tensors
from softlane.torch.head import _shards

_NAMES = "input", "linear_weight", "linear_bias"


def autocast_type(x: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer would take `x` in."""
    kind = x.device.type
    if x.dtype != torch.float64 and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def learners(layer: Any) -> list[bool]:
    """Returns which of these tensors will be asked for a gradient."""
    return [t is not None and t.requires_grad and torch.is_grad_enabled() for t in layer]


def local_layer(op: str, layer: Any, group: Any, names: Any = _NAMES) -> tuple[Any, Any]:
    """Returns the hidden states with this process's weight and bias, and the group of the rest."""
    weight, group = _shards.shard_of(op, names[1], layer[1], 0, group)
    bias, _ = _shards.shard_of(op, names[2], layer[2], 0, None)
    return (_shards.whole(layer[0]), weight, bias), group


def check_layer(op: str, layer: Any, names: Any = _NAMES) -> None:
    """Raises unless these are hidden states, a weight or None, and a bias or None that fit."""
    (x, weight, bias), named = layer, dict(zip(names, layer, strict=True))
    check_tensors(op, **named)
    check_floating(op, **named)
    for name, tensor in named.items():
        if tensor is not None and autocast_type(tensor) != autocast_type(x):
            raise TypeError(
                f"{op}: {name} has dtype {tensor.dtype}, but must have the input's, {x.dtype}"
            )
    if weight is None and bias is not None:
        raise ValueError(f"{op}: {names[2]} is given, but {names[1]} is not")
    if weight is not None:
        if x.ndim == 0:
            raise ValueError(f"{op}: {names[0]} has shape (), but needs a last dim of features")
        shape = len(weight) if weight.ndim else 1, x.shape[-1]
        check_shape(op, names[1], weight, shape, "the classes by the input's features")
        check_shape(op, names[2], bias, shape[:1], "one value for each class")


def check_sizes(op: str, **sizes: Any) -> None:
    """Raises unless each is None or a positive integer."""
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, Integral) or isinstance(size, bool)):
            raise TypeError(f"{op}: {name} is a {type(size).__name__}, but must be an integer")
        if size is not None and not 1 <= int(size) < 2**63:
            raise ValueError(f"{op}: {name} is {size}, but must be from 1 to 2**63 - 1")


def check_fused(op: str, group: Any, is_fused: bool) -> None:
    """Raises if a split vocabulary would need the reference, which knows of no other process."""
    if group is not None and not is_fused:
        raise TypeError(f"{op}: with a group, all tensors must be plain ones in memory")


class on_every_rank:
    """An error in its `with` block fails the group's other processes too, which would else wait."""

    def __init__(self, op: str, group: Any, device: torch.device) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{op}: group is a {type(group).__name__}, but must be a ProcessGroup that this "
                "process belongs to, such as torch.distributed.group.WORLD"
            )
        self.group, self.device = group, device

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, _error: Any, _traceback: Any) -> None:
        if kind is not None and self.group is not None:
            _shards.refuse(self.group, self.device)
