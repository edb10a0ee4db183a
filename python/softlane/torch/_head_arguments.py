"""The arguments of a language model's loss head, and their checks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _kernels
from softlane.torch._options import (
    check_integer,
    check_number,
    check_shape,
    check_tensor,
    extras_for,
)
from softlane.torch._scoring import Scoring
from softlane.torch._takes import FLOATS

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def autocast_type(x: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer would take `x` in."""
    kind = x.device.type
    if x.dtype != torch.float64 and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


@dataclass
class HeadArguments:
    """As the caller gave them."""

    op: str
    input: Any
    target: Any
    # softcap, z_loss and temperature
    options: tuple[Any, Any, Any]
    ignore_index: Any
    group: Any
    num_classes: Any
    linear_weight: Any = None
    linear_bias: Any = None
    memory_budget: Any = None
    weight: Any = None
    reduction: Any = "none"
    smoothing: Any = 0.0
    with_entropy: bool = False
    # Of logits. A hidden state's features are always last.
    class_dim: int = -1

    def check(self) -> Scoring:
        """Raises for a bad one, makes the labels int64, and returns the loss that they ask for."""
        op, x = self.op, self.input
        if x.dtype not in FLOATS:
            raise TypeError(
                f"{op}: input has dtype {x.dtype}, but must be float16, bfloat16, float32 or "
                "float64"
            )
        if x.ndim == 0:
            raise IndexError(f"{op}: input is 0-D, but needs a dim for its classes or features")
        check_tensor(op, "target", self.target, x.device)
        if self.target.dtype not in _INTEGERS:
            raise TypeError(
                f"{op}: target has dtype {self.target.dtype}, but must hold integer labels"
            )
        batch = _kernels.reduced_shape(x, [self.class_dim], False)
        check_shape(op, "target", self.target, batch, "one label for each row of the input")
        self.target = self.target.long()
        if self.reduction not in ("none", "sum", "mean"):
            raise ValueError(
                f"{op}: reduction is {self.reduction!r}, but must be 'none', 'sum' or 'mean'"
            )
        if self.weight is not None:
            self._check_floating("weight", self.weight)
            if self.weight.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{op}: weight requires a gradient, but must be a constant")
        if self.linear_weight is not None:
            self._check_layer()
        elif self.linear_bias is not None:
            raise ValueError(f"{op}: linear_bias is given, but linear_weight is not")
        ignored = -100 if self.ignore_index is None else self.ignore_index
        return Scoring(
            self.weight,
            check_integer(op, "ignore_index", ignored),
            check_number(op, "label_smoothing", self.smoothing, 0, 1),
            extras_for(op, *self.options)._replace(entropy=self.with_entropy),
        )

    def _check_floating(self, name: str, x: Any) -> None:
        check_tensor(self.op, name, x, self.input.device)
        if x.dtype not in FLOATS:
            raise TypeError(f"{self.op}: {name} has dtype {x.dtype}, but must be floating")

    def _check_layer(self) -> None:
        weight, bias = self.linear_weight, self.linear_bias
        for name, x in (("linear_weight", weight), ("linear_bias", bias)):
            if x is not None:
                self._check_floating(name, x)
            if x is not None and autocast_type(x) != autocast_type(self.input):
                raise TypeError(
                    f"{self.op}: {name} has dtype {x.dtype}, but must have the input's, "
                    f"{self.input.dtype}"
                )
        classes = len(weight) if weight.ndim else 1
        shape = classes, self.input.shape[-1]
        check_shape(self.op, "linear_weight", weight, shape, "the classes by the input's features")
        if bias is not None:
            check_shape(self.op, "linear_bias", bias, [classes], "one value for each class")
