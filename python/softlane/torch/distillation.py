"""Distillation: a student's divergence from a teacher, and its log-probabilities of K tokens."""

from typing import Any

from torch import Tensor

from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch import _autograd, head
from softlane.torch._arguments import (
    as_weights,
    check_constant,
    check_floating,
    check_shape,
    check_tensors,
)


def distillation_loss(
    student: Tensor,
    teacher: Tensor,
    *,
    # Not 0.0 and 1.0, for which torch.compile(dynamic=True) would trace twice.
    beta: float = 0,
    temperature: float = 1,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`softlane.distillation_loss`, with a gradient for the student alone.

    It saves both sets of logits and eight numbers for each row, and makes no tensor of their size
    but the gradient.
    """
    op, sample_weight = "distillation_loss", as_weights(sample_weight)
    check_tensors(op, teacher=teacher)
    check_tensors(op, student=student, teacher=teacher, sample_weight=sample_weight)
    check_floating(op, student=student, teacher=teacher, sample_weight=sample_weight)
    check_constant(op, sample_weight=sample_weight)
    check_shape(op, "teacher", teacher, student.shape, "the shape of student")
    check_shape(op, "sample_weight", sample_weight, student.shape[:-1], "one weight for each row")
    config = DistillationConfig(beta, temperature, softcap, teacher_softcap, reduction)
    weights = None if sample_weight is None else sample_weight.detach()
    return _autograd.distillation.checked(student, teacher.detach(), weights, config)[0]


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    scale: float = 1.0,
    teacher_scale: float = 1.0,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    memory_budget: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
) -> Tensor:
    """`distillation_loss` of two linear layers' logits, without all of the logits of either.

    The layers need the same classes, but may differ in their features. `memory_budget` holds the
    logits of both. It, `group` and `num_classes` are as in `linear_cross_entropy`.

    Args:
        scale: What the student's logits are multiplied by, before their cap.
        teacher_scale: The same for the teacher.
        sample_weight: A weight for each token. A token of weight 0 costs no matrix product.
    """
    config = DistillationConfig(
        beta, temperature, softcap, teacher_softcap, reduction, scale, teacher_scale
    )
    op, weights = "linear_distillation_loss", as_weights(head.whole(sample_weight))
    check_tensors(op, linear_weight=linear_weight)
    check_constant(op, sample_weight=weights)
    layer, group = head.local_layer(op, input, linear_weight, linear_bias, group)
    teacher = head.local_teacher(op, teacher_input, teacher_weight, teacher_bias)
    task = head.Divergence(teacher, weights, config)
    return head.run(op, layer, task, group, memory_budget, num_classes)[0]


def gather_logprobs(
    logits: Tensor,
    index: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    linear_weight: Tensor | None = None,
    linear_bias: Tensor | None = None,
    memory_budget: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
) -> Tensor:
    """`log_softmax(logits).gather(-1, index)`, without the log-probabilities of the other classes.

    The result is float32, or float64 for that input. The options are those of `token_logprobs`.

    Args:
        logits: With their classes last. With `linear_weight`, these are the hidden states instead.
        index: K classes for each row, such as a teacher's stored top-k. -1 pads, and gives 0.
    """
    op, index = "gather_logprobs", head.whole(index)
    check_tensors(op, index=index)
    layer, group = head.local_layer(op, logits, linear_weight, linear_bias, group)
    task = head.Picks(index, LossConfig(-1, "none", 0.0, -1, softcap, temperature, 0.0))
    return head.run(op, layer, task, group, memory_budget, num_classes)[0]
