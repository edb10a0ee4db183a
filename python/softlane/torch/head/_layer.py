"""The values that the heads' arguments travel in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """A linear layer on its input. Without a weight, the input is the logits, with classes last."""

    input: Tensor
    linear_weight: Tensor | None = None
    linear_bias: Tensor | None = None
    # Their product is added to the logits, as LoRA's is.
    low_rank_input: Tensor | None = None
    low_rank_weight: Tensor | None = None
    # What the operands are rounded to, if that is not their own dtype.
    dtype: torch.dtype | None = None


# The fields of a Layer that are tensors, and may have gradients.
OPERANDS = 5


class Teacher(NamedTuple):
    """The layer that a student learns from."""

    teacher_input: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None = None
    teacher_dtype: torch.dtype | None = None

    def as_layer(self) -> Layer:
        """Returns the same as a Layer."""
        return Layer(
            self.teacher_input, self.teacher_weight, self.teacher_bias, dtype=self.teacher_dtype
        )


class Options(NamedTuple):
    """What all heads take. `group` is the name of a process group."""

    memory_budget: int | None = None
    num_classes: int | None = None
    group: str | None = None


class Pass(NamedTuple):
    """One call of the library, which reads these in order."""

    memory_budget: int | None
    num_classes: int | None
    shards: Any
    products: Any
    kept_logits: Tensor | None = None
    are_made: bool = False
    grad_output: Tensor | None = None
    entropy_grad: Tensor | None = None
    # A tensor or None for each operand.
    gradients: Any = ()


def autocast_type(x: Any) -> torch.dtype | None:
    """Returns the dtype that autocast would give the operands of a linear layer on `x`, if any."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64:
        return None
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None
