"""The distillation loss of two linear layers, as an operator with its derivative.

As in the cross-entropy's head, a sum or a mean finds its gradients in the forward pass, and the
backward pass of a loss for each token makes the logits again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softlane import _native
from softlane._distillation import DistillationConfig
from softlane.torch import _autograd, _compat, _reference
from softlane.torch._arguments import (
    as_weights,
    check_constant,
    check_floating,
    check_shape,
    check_tensors,
    compute_type,
    is_supported,
)
from softlane.torch._operators import DISTILLATION_CONFIG, Stage, library, operator, ops
from softlane.torch.head import _checks, _chunks, _operators, _shards

_OP = "linear_distillation_loss"
_TEACHER = "teacher_input", "teacher_weight", "teacher_bias"
# A float16 gradient of 1 is put near this, which leaves room for a reverse KL's log-ratios.
_FLOAT16_PEAK = 2.0**8


class _Call(NamedTuple):
    """The arguments of the operator. With `upstream`, it is the backward pass."""

    student: Any
    teacher: Any
    sample_weight: Tensor
    upstream: Tensor | None
    dtype: torch.dtype
    teacher_dtype: torch.dtype
    budget: int
    group: str | None
    num_classes: int | None
    learns: Any
    config: DistillationConfig

    @staticmethod
    def of(arguments: Any) -> "_Call":
        config = DistillationConfig(*arguments[14:])
        return _Call._make((arguments[:3], arguments[3:6], *arguments[6:14], config))

    @property
    def finds(self) -> list[bool]:
        """Which of the student's gradients this pass finds."""
        has_upstream = self.upstream is not None or self.config.reduction != "none"
        return [has_upstream and is_on for is_on in self.learns]


def _by_reference(*arguments: Any) -> list[Tensor]:
    call = _Call.of(arguments)
    counts = call.sample_weight != 0
    student = _operators.linear(call.student, counts, call.dtype, call.num_classes)
    teacher = _operators.linear(call.teacher, counts, call.teacher_dtype, call.num_classes)
    return list(_reference.distillation(student, teacher, call.sample_weight, *call.config))


def _empty_results(*arguments: Any) -> list[Tensor]:
    call = _Call.of(arguments)
    x, wide = call.student[0], compute_type(call.dtype, call.teacher_dtype)
    found = [t for t, is_on in zip(call.student, call.finds, strict=True) if is_on]
    return [
        x.new_empty(x.shape[:1] if call.config.reduction == "none" else (), dtype=wide),
        x.new_empty(x.shape[:1], dtype=wide),
        *(t.new_empty(t.shape, dtype=compute_type(call.dtype)) for t in found),
    ]


@operator(
    "(Tensor x, Tensor linear_weight, Tensor? linear_bias, Tensor teacher_input, "
    "Tensor teacher_weight, Tensor? teacher_bias, Tensor sample_weight, Tensor? upstream, "
    "ScalarType dtype, ScalarType teacher_dtype, int budget, str? group, int? num_classes, "
    f"bool[] learns, {DISTILLATION_CONFIG}) -> Tensor[]",
    _empty_results,
)
def head_distillation(*arguments: Any) -> list[Tensor]:
    """Returns the loss, the student's entropies, and the gradients that this pass finds."""
    call = _Call.of(arguments)
    x, weights, config = call.student[0], call.sample_weight, call.config
    group = None if call.group is None else _compat.process_group(call.group)
    counts, wide = weights != 0, compute_type(call.dtype, call.teacher_dtype)
    own, other = (_chunks.operand_type(t, x.device) for t in (call.dtype, call.teacher_dtype))
    budget = max(call.budget * own.itemsize // (own.itemsize + other.itemsize), 1)
    sizes = len(call.student[1]), budget, call.num_classes
    numbers = [option if isinstance(option, str | None) else float(option) for option in config]
    alike = numbers, x.dtype, call.learns[0] and x.shape
    vocabulary = _shards.validate_across_ranks(_OP, group, counts.long() - 1, -1, sizes, alike)

    norm = weights.sum(dtype=torch.float64) if config.reduction == "mean" else weights.new_ones(())
    upstream = _operators.inverse(norm).expand(weights.shape)
    if call.upstream is not None:
        upstream = (upstream * call.upstream).where(counts & (upstream != 0), 0)
    gain = None
    if own == torch.float16 and len(x):
        peak = (upstream * weights).abs().max() * config.scale / config.temperature
        gain = _chunks.gain_for(_FLOAT16_PEAK, peak)
        upstream = upstream * gain
    losses, entropies = x.new_zeros(len(x), dtype=wide), x.new_zeros(len(x), dtype=wide)
    teacher = _chunks.Layer(call.teacher, call.teacher_dtype, vocabulary.own)

    def take_chunk(rows: Any, logits: Tensor) -> None:
        inputs = logits, teacher.logits(rows), weights[rows], config._replace(reduction="none")
        stage, summaries = Stage.WHOLE, None
        if group is not None:
            shape = len(logits), _native.torch_distillation_summary_values
            summary = logits.new_empty(shape, dtype=torch.float64)
            for stage in (Stage.NORMALIZERS, Stage.DIVERGENCES):
                _native.torch_distill(*inputs, (None, None, None, summary), None, stage, summaries)
                summaries = _shards.all_gather(group, summary)
            stage = Stage.FINISH
        loss, entropy = losses.new_empty(2, len(logits))
        wanted = loss, logits if any(call.finds) else None, entropy, None
        _native.torch_distill(*inputs, wanted, upstream[rows], stage, summaries)
        losses[rows], entropies[rows] = loss, entropy

    found = _chunks.for_each_chunk(
        call.student, call.dtype, counts, vocabulary, call.finds, take_chunk
    )
    gradients = [g if gain is None else g.div_(gain) for g in found if g is not None]
    if config.reduction == "none":
        return [losses, entropies, *gradients]
    loss = _reference.divided(losses.sum(dtype=torch.float64), norm).to(wide)
    return [loss, entropies, *gradients]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:7])
    ctx.options, ctx.found = inputs[8:], list(output[2:])


def _backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
    tensors, options, needed = ctx.saved_tensors, ctx.options, list(ctx.needs_input_grad[:3])
    call, unused = _Call.of((*tensors, None, *options)), [None] * (len(options) + 5)
    if not _autograd.is_one_kernel() or _compat.is_batched(grads[0]):
        _operators.refuse_higher_derivative(_OP, call.group)
        found = _reference.gradients(
            lambda *layer: _by_reference(*layer, *tensors[3:], None, *options),
            tensors[:3], needed, grads[:1],
        )  # fmt: skip
        return *found, *unused
    # They are handed over without a copy, so a graph that was retained has to find them again.
    found, ctx.found = ctx.found, []
    if found and needed == call.finds:
        found = _operators.scaled(found, needed, grads[0], call.sample_weight != 0)
    else:
        found = ops.head_distillation(*tensors, grads[0], *options[:5], needed, *options[6:])[2:]
    return *_operators.in_their_places(found, needed, call.group), *unused


torch.library.register_autograd(
    "softlane::head_distillation", _backward, setup_context=_save, lib=library
)


def distill_head(
    layers: Any, weights: Any, config: DistillationConfig, budget: Any, group: Any, classes: Any
) -> tuple[Tensor, Tensor]:
    """Returns the loss and the student's entropy at each token, which has no gradient.

    `layers` has the hidden states, the weight and the bias of the student, and then the teacher's.
    """
    student, group = _checks.local_layer(_OP, layers[:3], group)
    teacher, _ = _checks.local_layer(_OP, layers[3:], None, _TEACHER)
    x, weights = student[0], as_weights(_shards.whole(weights))
    check_tensors(_OP, input=x)
    with _checks.on_every_rank(_OP, group, x.device):
        if not torch.compiler.is_compiling():
            _native.check_distillation_options(_OP, config)
        _checks.check_sizes(_OP, memory_budget=budget, num_classes=classes)
        check_tensors(_OP, linear_weight=student[1])
        check_tensors(_OP, teacher_input=teacher[0])
        check_tensors(_OP, teacher_weight=teacher[1])
        check_tensors(_OP, input=x, teacher_input=teacher[0], sample_weight=weights)
        check_floating(_OP, sample_weight=weights)
        check_constant(_OP, sample_weight=weights)
        _checks.check_layer(_OP, student)
        _checks.check_layer(_OP, teacher, _TEACHER)
        shape, features = x.shape[:-1], teacher[0].shape[-1]
        check_shape(_OP, _TEACHER[0], teacher[0], (*shape, features), "one state for each token")
        why = "as the student has that many classes"
        check_shape(_OP, _TEACHER[1], teacher[1], (len(student[1]), features), why)
        check_shape(_OP, "sample_weight", weights, shape, "one weight for each token")
        tensors = [t for t in (*student, *teacher, weights) if t is not None]
        is_fused = all(map(is_supported, tensors)) and not _compat.is_transformed()
        _checks.check_fused(_OP, group, is_fused)

    count = shape.numel()
    weights = x.new_ones(count) if weights is None else weights.detach().reshape(count)
    teacher = [t if t is None else t.detach() for t in teacher]
    arguments = (
        x.reshape(count, x.shape[-1]), *student[1:], teacher[0].reshape(count, features),
        *teacher[1:], weights.to(compute_type(weights.dtype)), None,
        _checks.autocast_type(x), _checks.autocast_type(teacher[0]),
        budget or _chunks.default_budget(x.device), None if group is None else group.group_name,
        classes, _checks.learners(student), *config,
    )  # fmt: skip
    loss, entropy = (ops.head_distillation if is_fused else _by_reference)(*arguments)[:2]
    return loss.view(shape) if config.reduction == "none" else loss, entropy.view(shape)
