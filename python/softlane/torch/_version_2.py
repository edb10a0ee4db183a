"""The heads' operators that programs of format version 2 name. Each forwards to a newer one.

Their statistics and their vocabulary served only their backward operators, which now do without.
"""

from typing import Any

import torch
from torch import Tensor

from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch._library import flat, forward_to
from softlane.torch.head import Divergence, Layer, Loss, Options, Picks, Scores, Teacher
from softlane.torch.head._kernels import OPERATORS, Upstream

_HEAD = (
    "Tensor x, Tensor? linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? sample_weight, str op, ScalarType dtype, int budget, str? group, int? num_classes, "
    "bool[] learns, int ignore_index, str reduction, float label_smoothing, int? dim, "
    "float? softcap, float temperature, float z_loss"
)


class _Head:
    """The arguments that all but the distillation end with."""

    def __init__(self, arguments: Any, index: Tensor | None = None) -> None:
        x, weight, bias, target, by_class, by_row, op, dtype, budget, group, *rest = arguments
        num_classes, self.learns, *numbers = rest
        config, batch = LossConfig(*numbers), x.shape[:-1]
        self.layer = Layer(x, weight, bias, dtype=None if weight is None else dtype)
        self.options = Options(budget, num_classes, group)
        self.task: Any
        if index is not None:
            self.task = Picks(index.reshape(*batch, index.shape[-1]), config)
        elif op.startswith("token_logprobs"):
            self.task = Scores(target.reshape(batch), config, op.endswith("means"))
        else:
            self.task = Loss(target.reshape(batch), by_class, by_row, config)

    def forward(self) -> list[Tensor]:
        """Returns the first result, its statistics, the others, a vocabulary and any gradients."""
        is_early = self.task.is_reduced() and self.layer.linear_weight is not None
        needed = [is_early and is_on for is_on in self.learns]
        found = _call(self.layer, self.task, self.options, Upstream(), needed)
        count, first = len(found) - sum(needed), found[0]
        statistics = first.new_zeros((*self.layer.input.shape[:-1], 2))
        vocabulary = torch.zeros(5, dtype=torch.int64, device="cpu")
        factor = [first.new_ones(())] if any(needed) else []
        return [first, statistics, *found[1:count], vocabulary, *found[count:], *factor]

    def backward(self, upstream: Upstream) -> list[Tensor]:
        """Returns the gradients, which are float32 or wider for a linear layer."""
        found = _call(self.layer, self.task, self.options, upstream, self.learns)
        gradients = found[len(found) - sum(self.learns) :]
        return gradients if self.layer.linear_weight is None else _as_wide(gradients)


def _as_wide(gradients: list[Tensor]) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in gradients]


def _call(
    layer: Layer, task: Any, options: Options, upstream: Upstream, needed: Any
) -> list[Tensor]:
    arguments = flat(layer, task, options, upstream, [*needed, False, False])
    return list(OPERATORS[type(task)](*arguments))


def _gather(index: Tensor, *arguments: Any) -> list[Tensor]:
    logprobs, *others = _Head(arguments, index).forward()
    return [logprobs.view(index.shape), *others]


def _gather_backward(
    _vocabulary: Any, _statistics: Any, grad: Tensor, index: Tensor, *arguments: Any
) -> list[Tensor]:
    head = _Head(arguments, index)
    return head.backward(Upstream(grad.reshape(head.task.classes.shape)))


def _distill(*arguments: Any) -> list[Tensor]:
    weights, upstream, dtype, teacher_dtype, budget, group, num_classes, learns = arguments[6:14]
    config = DistillationConfig(*arguments[14:])
    task = Divergence(Teacher._make((*arguments[3:6], teacher_dtype)), weights, config)
    needed = [is_on and (upstream is not None or task.is_reduced()) for is_on in learns]
    layer, options = (
        Layer._make((*arguments[:3], None, None, dtype)),
        Options(budget, num_classes, group),
    )
    return _as_wide(_call(layer, task, options, Upstream(upstream), needed))


forward_to(f"head_loss({_HEAD}) -> Tensor[]", lambda *arguments: _Head(arguments).forward())
forward_to(
    "head_loss_backward(Tensor vocabulary, Tensor statistics, Tensor? entropy, Tensor grad, "
    f"Tensor? entropy_grad, {_HEAD}) -> Tensor[]",
    lambda *arguments: _Head(arguments[5:]).backward(Upstream(*arguments[3:5])),
)
forward_to(f"gather_logprobs(Tensor index, {_HEAD}) -> Tensor[]", _gather)
forward_to(
    "gather_logprobs_backward(Tensor vocabulary, Tensor statistics, Tensor grad, Tensor index, "
    f"{_HEAD}) -> Tensor[]",
    _gather_backward,
)
forward_to(
    "head_distillation(Tensor x, Tensor linear_weight, Tensor? linear_bias, Tensor teacher_input, "
    "Tensor teacher_weight, Tensor? teacher_bias, Tensor sample_weight, Tensor? upstream, "
    "ScalarType dtype, ScalarType teacher_dtype, int budget, str? group, int? num_classes, "
    "bool[] learns, float beta, float temperature, float? softcap, float? teacher_softcap, "
    "str reduction, float scale, float teacher_scale) -> Tensor[]",
    _distill,
)
