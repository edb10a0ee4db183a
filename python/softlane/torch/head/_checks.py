"""The checks for calls that the library does not see at once: traced ones, and the reference's."""

from numbers import Integral
from typing import Any

import torch

from softlane.torch._arguments import check_floating, check_shape, check_tensors
from softlane.torch.head._layer import Layer

STUDENT = "input", "linear_weight", "linear_bias"
TEACHER = "teacher_input", "teacher_weight", "teacher_bias"


def check_integers(op: str, name: str, x: Any, labels: Any) -> None:
    """Raises unless `labels` is a tensor of integers on the device of `x`."""
    check_tensors(op, **{name: labels})
    check_tensors(op, input=x, **{name: labels})
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"{op}: {name} has dtype {labels.dtype}, but must hold integer labels")


def check_layer(op: str, layer: Layer, names: Any = STUDENT) -> None:
    """Raises unless these are hidden states, a weight or None, and a bias or None that fit."""
    x, weight, bias = operands = layer.input, layer.linear_weight, layer.linear_bias
    named = dict(zip(names, operands, strict=True))
    check_tensors(op, **named)
    check_floating(op, **named)
    for name, tensor in named.items():
        if tensor is None or tensor.dtype == x.dtype:
            continue
        if layer.dtype is None or torch.float64 in (tensor.dtype, x.dtype):
            raise TypeError(
                f"{op}: {name} has dtype {tensor.dtype}, but must have the input's, {x.dtype}"
            )
    if weight is None and bias is not None:
        raise ValueError(f"{op}: {names[2]} is given, but {names[1]} is not")
    if x.ndim == 0:
        raise ValueError(f"{op}: {names[0]} has shape (), but needs a last dim")
    if weight is not None:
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
