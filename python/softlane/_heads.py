"""The heads, on arrays: a linear layer and its loss, without all of the logits at once."""

from softlane import _native
from softlane._distillation import DistillationConfig
from softlane._functions import beside
from softlane._loss import LossConfig
from softlane._native import Tensor
from softlane._types import Array, ArrayLike, DTypeLike, Reduction


def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    dtype: DTypeLike = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    num_classes: int | None = None,
) -> Array:
    """Returns the `cross_entropy` of the logits `input @ linear_weight.T + linear_bias`.

    The other options are those of `cross_entropy`.

    Args:
        input: Hidden states, with their features last.
        linear_weight: Classes by features, in the dtype of `input`.
        target: An integer label for each hidden state.
        linear_bias: One value for each class, in that dtype too.
        dtype: The loss's. The default is float32, or float64 for that input.
        memory_budget: The most bytes of logits at a time, though one token's are always made. The
            default is 128 MiB on a CPU and 1 GiB on a GPU.
        num_classes: How many of the classes are real, if the last ones are padding.
    """
    config = LossConfig(ignore_index, reduction, label_smoothing, -1, softcap, temperature, z_loss)
    head = (input, linear_weight, linear_bias), (memory_budget, num_classes)
    if isinstance(input, Tensor):
        labels = beside(input, target)
        return _native.tensor_linear_cross_entropy(
            *head, labels, weight, sample_weight, config, dtype
        )
    return _native.linear_cross_entropy(
        False, *head, target, weight, sample_weight, config, dtype, None
    )[0]


def linear_cross_entropy_with_grad(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    dtype: DTypeLike = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    memory_budget: int | None = None,
    num_classes: int | None = None,
    grad_output: ArrayLike | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """Returns `linear_cross_entropy`, and the gradients of the input, the weight and the bias.

    Without a bias, the last is None.

    Args:
        grad_output: The gradient of the loss: a number, or an array of its shape. The default is 1.
    """
    config = LossConfig(ignore_index, reduction, label_smoothing, -1, softcap, temperature, z_loss)
    head = (input, linear_weight, linear_bias), (memory_budget, num_classes)
    return tuple(
        _native.linear_cross_entropy(
            True, *head, target, weight, sample_weight, config, dtype, grad_output
        )
    )


def linear_distillation_loss(
    input: ArrayLike,
    linear_weight: ArrayLike,
    teacher_input: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    scale: float = 1.0,
    teacher_scale: float = 1.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    memory_budget: int | None = None,
    num_classes: int | None = None,
) -> Array:
    """Returns the `distillation_loss` of two linear layers' logits.

    The layers need the same classes, but may differ in their features. `memory_budget` holds the
    logits of both. The other options are those of `distillation_loss` and `linear_cross_entropy`.

    Args:
        scale: What the student's logits are multiplied by, before their cap.
        teacher_scale: The same for the teacher.
    """
    config = DistillationConfig(
        beta, temperature, softcap, teacher_softcap, reduction, scale, teacher_scale
    )
    head = (input, linear_weight, linear_bias), (memory_budget, num_classes)
    others = (teacher_input, teacher_weight, teacher_bias), sample_weight, config
    if isinstance(input, Tensor):
        return _native.tensor_linear_distillation_loss(*head, *others)
    return _native.linear_distillation_loss(False, *head, *others, None)[0]


def linear_distillation_loss_with_grad(
    input: ArrayLike,
    linear_weight: ArrayLike,
    teacher_input: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    scale: float = 1.0,
    teacher_scale: float = 1.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    memory_budget: int | None = None,
    num_classes: int | None = None,
    grad_output: ArrayLike | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """Returns `linear_distillation_loss`, and the gradients of the student's three arrays.

    They and `grad_output` are as in `linear_cross_entropy_with_grad`.
    """
    config = DistillationConfig(
        beta, temperature, softcap, teacher_softcap, reduction, scale, teacher_scale
    )
    head = (input, linear_weight, linear_bias), (memory_budget, num_classes)
    others = (teacher_input, teacher_weight, teacher_bias), sample_weight, config
    return tuple(_native.linear_distillation_loss(True, *head, *others, grad_output))
