"""The distillation loss, on arrays. The classes are the last dim."""

from typing import NamedTuple

from softlane import _native
from softlane._native import Tensor
from softlane._types import Array, ArrayLike, Reduction


class DistillationConfig(NamedTuple):
    """The options that are no arrays, in the order that the library reads them."""

    beta: float = 0.0
    temperature: float = 1.0
    softcap: float | None = None
    teacher_softcap: float | None = None
    reduction: str = "mean"
    scale: float = 1.0
    teacher_scale: float = 1.0


def distillation_loss(
    student: ArrayLike,
    teacher: ArrayLike,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
) -> Array:
    """Returns the divergence between the softmax of two sets of logits, in float32 or float64.

    Args:
        student: The logits whose distribution is s.
        teacher: Logits of the same shape, whose distribution is t.
        beta: 0 gives KL(t || s) and 1 gives KL(s || t). Between them it is the Jensen-Shannon
            divergence, beta KL(t || m) + (1 - beta) KL(s || m), for m = beta t + (1 - beta) s.
        temperature: Both sides are divided by it, after their caps. The loss gets no factor of its
            square.
        softcap: The student's logits become `softcap * tanh(student / softcap)`.
        teacher_softcap: The same for the teacher.
        sample_weight: A weight for each row. A row of weight 0 is not read.
        reduction: "mean" over the rows, by their weights, "sum" or "none".
    """
    config = DistillationConfig(beta, temperature, softcap, teacher_softcap, reduction)
    if isinstance(student, Tensor):
        return _native.tensor_distillation_loss(student, teacher, sample_weight, config)
    return _native.distillation_loss(False, student, teacher, sample_weight, config, None, None)


def distillation_loss_with_grad(
    student: ArrayLike,
    teacher: ArrayLike,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    grad_output: ArrayLike | None = None,
    out: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Returns `distillation_loss` and the gradient of the student's logits.

    Args:
        grad_output: The gradient of the loss: a number, or an array of its shape. The default is 1.
        out: Where to put the gradient. It may be `student` itself.
    """
    config = DistillationConfig(beta, temperature, softcap, teacher_softcap, reduction)
    loss, grad = _native.distillation_loss(
        True, student, teacher, sample_weight, config, grad_output, out
    )
    return loss, grad
