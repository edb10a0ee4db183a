"""What each of the four heads computes from its layer's logits.

A task has these methods:

- `tensors()` returns its tensors or Nones, which are its first fields, and `with_tensors` replaces
  them.
- `is_reduced()` says whether its first result is one number.
- `check(op, layer)` raises for a bad argument, where the library will not.
- `empty(layer)` returns room for its results. Only the first has a gradient, and the entropy of
  Scores.
- `run(layer, step, results)` has the library fill them.
- `reference(layer, num_classes)` returns them from all logits at once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softlane import _native
from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch import _reference
from softlane.torch._arguments import check_floating, check_shape, check_tensors, compute_type
from softlane.torch.head import _checks
from softlane.torch.head._layer import Layer, Pass, Teacher


def _by_token(layer: Layer, is_reduced: bool = False, dtype: Any = None) -> Tensor:
    x = layer.input
    return x.new_empty(() if is_reduced else x.shape[:-1], dtype=dtype or compute_type(x.dtype))


def _check_target(op: str, layer: Layer, target: Tensor, config: LossConfig) -> None:
    if not torch.compiler.is_compiling():
        _native.check_loss_options(op, config)
    _checks.check_integers(op, "target", layer.input, target)
    check_shape(op, "target", target, layer.input.shape[:-1], "one label for each row of the input")


def _check_weights(op: str, layer: Layer, sample_weight: Any, weight: Any = None) -> None:
    check_tensors(op, input=layer.input, weight=weight, sample_weight=sample_weight)
    check_floating(op, weight=weight, sample_weight=sample_weight)
    batch = layer.input.shape[:-1]
    check_shape(op, "sample_weight", sample_weight, batch, "one weight for each row of the input")


class Loss(NamedTuple):
    """The cross-entropy."""

    target: Tensor
    weight: Tensor | None
    sample_weight: Tensor | None
    config: LossConfig

    def tensors(self) -> tuple[Any, ...]:
        return self.target, self.weight, self.sample_weight

    def with_tensors(self, target: Any, weight: Any, sample_weight: Any) -> "Loss":
        return Loss(target, weight, sample_weight, self.config)

    def is_reduced(self) -> bool:
        return self.config.reduction != "none"

    def check(self, op: str, layer: Layer) -> None:
        _check_target(op, layer, self.target, self.config)
        _check_weights(op, layer, self.sample_weight, self.weight)

    def empty(self, layer: Layer) -> list[Tensor]:
        return [_by_token(layer, self.is_reduced())]

    def run(self, layer: Layer, step: Pass, results: list[Tensor]) -> None:
        _native.torch_head_loss(layer, step, *self, *results)

    def reference(self, layer: Layer, num_classes: int | None) -> list[Tensor]:
        logits = _reference.linear(layer, self.target != self.config.ignore_index, num_classes)
        dtype = compute_type(logits.dtype)
        return list(
            _reference.loss(
                logits, self.target, self.weight, self.sample_weight, dtype, self.config
            )
        )


class Scores(NamedTuple):
    """Each label's logprob, its row's entropy, whether it is the argmax, and the mean logit."""

    target: Tensor
    config: LossConfig
    with_mean: bool = False

    def tensors(self) -> tuple[Any, ...]:
        return (self.target,)

    def with_tensors(self, target: Any) -> "Scores":
        return Scores(target, self.config, self.with_mean)

    def is_reduced(self) -> bool:
        return False

    def check(self, op: str, layer: Layer) -> None:
        _check_target(op, layer, self.target, self.config)

    def empty(self, layer: Layer) -> list[Tensor]:
        dtypes = [None, None, torch.bool, *([None] if self.with_mean else [])]
        return [_by_token(layer, dtype=dtype) for dtype in dtypes]

    def run(self, layer: Layer, step: Pass, results: list[Tensor]) -> None:
        _native.torch_head_scores(layer, step, self.target, self.config, results)

    def reference(self, layer: Layer, num_classes: int | None) -> list[Tensor]:
        logits = _reference.linear(layer, self.target != self.config.ignore_index, num_classes)
        scores = _reference.token_logprobs(logits, self.target, None, None, None, self.config)
        means = [_reference.mean_logits(logits, self.target, self.config)] if self.with_mean else []
        return [*scores, *means]


class Picks(NamedTuple):
    """The log-probabilities of some classes of each row. -1 pads."""

    classes: Tensor
    config: LossConfig

    def tensors(self) -> tuple[Any, ...]:
        return (self.classes,)

    def with_tensors(self, classes: Any) -> "Picks":
        return Picks(classes, self.config)

    def is_reduced(self) -> bool:
        return False

    def check(self, op: str, layer: Layer) -> None:
        if not torch.compiler.is_compiling():
            _native.check_loss_options(op, self.config)
        _checks.check_integers(op, "index", layer.input, self.classes)
        shape = *layer.input.shape[:-1], self.classes.shape[-1] if self.classes.ndim else 1
        check_shape(op, "index", self.classes, shape, "some classes for each row of the input")

    def empty(self, layer: Layer) -> list[Tensor]:
        return [layer.input.new_empty(self.classes.shape, dtype=compute_type(layer.input.dtype))]

    def run(self, layer: Layer, step: Pass, results: list[Tensor]) -> None:
        _native.torch_head_picks(layer, step, *self, *results)

    def reference(self, layer: Layer, num_classes: int | None) -> list[Tensor]:
        index = self.classes.long()
        logits = _reference.linear(layer, (index != -1).any(-1), num_classes)
        return [_reference.gather_logprobs(logits, index, self.config)]


class Divergence(NamedTuple):
    """The distillation loss, and the student's entropy at each token."""

    teacher: Teacher
    sample_weight: Tensor | None
    config: DistillationConfig

    def tensors(self) -> tuple[Any, ...]:
        return *self.teacher[:3], self.sample_weight

    def with_tensors(self, x: Any, weight: Any, bias: Any, sample_weight: Any) -> "Divergence":
        return Divergence(
            Teacher(x, weight, bias, self.teacher.teacher_dtype), sample_weight, self.config
        )

    def is_reduced(self) -> bool:
        return self.config.reduction != "none"

    def check(self, op: str, layer: Layer) -> None:
        if not torch.compiler.is_compiling():
            _native.check_distillation_options(op, self.config)
        states, weight = self.teacher.teacher_input, self.teacher.teacher_weight
        check_tensors(op, input=layer.input, teacher_input=states)
        _check_weights(op, layer, self.sample_weight)
        _checks.check_layer(op, self.teacher.as_layer(), _checks.TEACHER)
        shape, features = layer.input.shape[:-1], states.shape[-1]
        check_shape(op, "teacher_input", states, (*shape, features), "one state for each token")
        assert layer.linear_weight is not None
        why = "as the student has that many classes"
        check_shape(op, "teacher_weight", weight, (len(layer.linear_weight), features), why)

    def empty(self, layer: Layer) -> list[Tensor]:
        dtype = compute_type(layer.input.dtype, self.teacher.teacher_input.dtype)
        return [_by_token(layer, self.is_reduced(), dtype), _by_token(layer, False, dtype)]

    def run(self, layer: Layer, step: Pass, results: list[Tensor]) -> None:
        _native.torch_head_divergence(layer, step, *self, *results)

    def reference(self, layer: Layer, num_classes: int | None) -> list[Tensor]:
        counts = None if self.sample_weight is None else self.sample_weight != 0
        student = _reference.linear(layer, counts, num_classes)
        teacher = _reference.linear(self.teacher.as_layer(), counts, num_classes)
        return list(_reference.distillation(student, teacher, self.sample_weight, self.config))


Task = Loss | Scores | Picks | Divergence
