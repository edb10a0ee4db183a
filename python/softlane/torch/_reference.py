"""Each op once in PyTorch's operations, for higher derivatives, transforms and unusual tensors.

The functions take the arguments of the operators of the same names. They rest on a plain softmax
and logsumexp, which keep the kernels' accuracy wherever the kernels can run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch._arguments import class_dim, compute_type, is_supported, reduced_shape
from softlane.torch._library import ops


def _widened(x: Tensor, *others: torch.dtype) -> Tensor:
    return x.to(compute_type(x.dtype, *others))


def softmax_backward(grad: Tensor, output: Tensor, dim: Any, is_log: bool) -> Tensor:
    """Returns the gradient of the input of softmax or log-softmax, in float32 or wider."""
    grad, output = _widened(grad), _widened(output)
    if not is_log:
        return output * (grad - (grad * output).sum(dim, keepdim=True))
    # This is grad - p sum(grad), arranged so that a confident row does not cancel.
    return output.exp() * (grad - grad.sum(dim, keepdim=True)) - grad * output.expm1()


def logsumexp_backward(grad: Tensor, z: Tensor, output: Tensor, dim: Sequence[int]) -> Tensor:
    """Returns the gradient of `z`. A row of -inf whose result nothing uses gets 0, and not NaN."""
    shape = reduced_shape(z, dim, True)
    is_unused = ((output == -math.inf) & (grad == 0)).reshape(shape)
    return _softmax(_widened(z).masked_fill(is_unused, 0), dim, False) * grad.reshape(shape)


class _Dims(list[int]):
    """vmap would take a plain list apart, and expect a tangent for each dim."""


class _Softmax(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, dim: _Dims, dtype: torch.dtype, is_log: bool) -> Tensor:
        return ops.scaled_softmax(x, None, dim, dtype, is_log, None, False)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.dim, _, ctx.is_log = inputs
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return softmax_backward(grad, ctx.saved_tensors[0], ctx.dim, ctx.is_log), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_others: Any) -> Tensor:
        (output,) = ctx.saved_tensors
        p = _widened(output).exp() if ctx.is_log else _widened(output)
        centred = tangent - (p * tangent).sum(ctx.dim, keepdim=True)
        return (centred if ctx.is_log else p * centred).to(output.dtype)


class _LogSumExp(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor, dim: _Dims, keepdim: bool) -> Tensor:
        return ops.scaled_logsumexp(z, None, dim, keepdim, z.dtype, None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        z, ctx.dim, ctx.keepdim = inputs
        ctx.save_for_backward(z, output)
        ctx.save_for_forward(z, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        z, output = ctx.saved_tensors
        return logsumexp_backward(grad, z, output, ctx.dim), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_others: Any) -> Tensor:
        z, output = ctx.saved_tensors
        p = logsumexp_backward((output != -math.inf).to(z.dtype), z, output, ctx.dim)
        return (p * tangent).sum(ctx.dim, keepdim=ctx.keepdim)


def _softmax(z: Tensor, dim: Sequence[int], is_log: bool, dtype: Any = None) -> Tensor:
    if is_supported(z) and not torch.compiler.is_compiling():
        return _Softmax.apply(z, _Dims(dim), dtype or z.dtype, is_log)
    if len(dim) == 1:
        return (torch.log_softmax if is_log else torch.softmax)(z, dim[0]).to(dtype or z.dtype)
    # Only the gradient of a logsumexp has several dims.
    return (z - z.logsumexp(dim, keepdim=True)).exp()


def scaled(x: Tensor, scale: float | None, bias: Tensor | None) -> Tensor:
    """Returns `x * scale + bias`, in float32 or wider."""
    z = _widened(x) if scale is None else _widened(x) * scale
    return z if bias is None else z + bias


def scaled_softmax(
    x: Tensor, mask: Any, dim: Sequence[int], dtype: Any, is_log: bool, scale: Any, causal: bool
) -> Tensor:
    """Returns the softmax with attention's options, or the log-softmax."""
    z = x if scale is None and mask is None else scaled(_widened(x, dtype), scale, None)
    if mask is None and not causal:
        return _softmax(z, dim, is_log, dtype)
    if mask is not None and mask.dtype == torch.bool:
        z = z.where(mask, -math.inf)
    elif mask is not None:
        z = (z + mask.to(z.dtype)).where(mask != -math.inf, -math.inf)
    if causal:
        z = z.where(x.new_ones(x.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    has_any = (z != -math.inf).any(dim, keepdim=True)
    return _softmax(z.where(has_any, 0), dim, is_log, dtype).where(has_any, 0)


def scaled_logsumexp(
    x: Tensor, bias: Any, dim: Sequence[int], keepdim: bool, dtype: Any, scale: Any
) -> Tensor:
    """Returns the logsumexp of `x * scale + bias`."""
    z = scaled(x, scale, bias)
    if is_supported(z) and not torch.compiler.is_compiling():
        return _LogSumExp.apply(z, _Dims(dim), keepdim).to(dtype)
    return z.logsumexp(dim, keepdim).to(dtype)


def _row_weights(labels: Tensor, weight: Any, ignore_index: int) -> Tensor:
    """Returns what each row counts for in a mean. The labels are int64."""
    counts = labels != ignore_index
    own = counts if weight is None else _widened(weight)[labels.where(counts, 0)]
    return own.where(counts, 0)


def _divided(total: Tensor, norm: Tensor) -> Tensor:
    """Returns a mean. If the weights sum to 0 it is NaN, with a gradient of 0."""
    return (total / norm.where(norm != 0, 1)).where(norm != 0, math.nan)


def _weighed(mass: Tensor, log_p: Tensor) -> Tensor:
    """Returns `mass * log_p`, in which no mass on an impossible class gives 0."""
    return mass * log_p.where((mass != 0) | (log_p != -math.inf), 0)


def _loaded(x: Tensor, counts: Tensor | None, dim: int, config: LossConfig) -> Tensor:
    """Returns the logits as the loss sees them, with 0 in the rows that do not count."""
    z = x if counts is None else x.where(counts.unsqueeze(dim), 0)
    if config.softcap is not None:
        z = config.softcap * (z / config.softcap).tanh()
    return z if config.temperature == 1 else z / config.temperature


def loss(
    x: Tensor, target: Tensor, weight: Any, sample_weight: Any, dtype: Any, config: LossConfig
) -> tuple[Tensor]:
    """Returns the cross-entropy with all its options."""
    dim, smoothing = class_dim(x, config.dim), config.label_smoothing
    x = _widened(x, target.dtype, dtype)
    weight, rows = (None if w is None else w.to(x.dtype) for w in (weight, sample_weight))
    by_class = x.new_ones(()) if weight is None else weight.view(-1, *[1] * (x.ndim - dim - 1))
    counts = None if rows is None else rows != 0
    if target.is_floating_point():
        z = _loaded(x, counts, dim, config)
        mass = by_class * ((1 - smoothing) * target.to(z.dtype) + smoothing / max(z.shape[dim], 1))
        mass = mass if counts is None else mass.where(counts.unsqueeze(dim), 0)
        losses = -_weighed(mass, _softmax(z, [dim], True)).sum(dim)
        own = torch.ones_like(losses)
    else:
        labels = target.long().reshape(reduced_shape(x, [dim], False))
        counts = (labels != config.ignore_index) & (True if counts is None else counts)
        z = _loaded(x, counts, dim, config)
        log_p, own = (
            _softmax(z, [dim], True),
            _row_weights(labels, weight, config.ignore_index),
        )
        own = own.to(z.dtype).where(counts, 0)
        picked = log_p.gather(dim, labels.where(counts, 0).unsqueeze(dim)).squeeze(dim)
        losses = -_weighed((1 - smoothing) * own, picked)
        if smoothing:
            losses = losses - smoothing / z.shape[dim] * _weighed(by_class, log_p).sum(dim)
    if config.z_loss:
        log_sum = scaled_logsumexp(z, None, [dim], False, z.dtype, None)
        losses = losses + config.z_loss * own * log_sum.square()
    if rows is not None:
        losses, own = losses * rows, own * rows
    losses = losses if counts is None else losses.where(counts, 0)
    if config.reduction == "mean":
        return (_divided(losses.sum(), own.sum()).to(dtype),)
    return ((losses if config.reduction == "none" else losses.sum()).to(dtype),)


def token_logprobs(
    x: Tensor, target: Tensor, _weight: Any, _sample_weight: Any, _dtype: Any, config: LossConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's logprob and entropy, and whether its label is its argmax."""
    labels = target.long()
    dim, counts = class_dim(x, config.dim), labels != config.ignore_index
    z = _loaded(_widened(x), counts, dim, config)
    log_p = _softmax(z, [dim], True)
    logprob = log_p.gather(dim, labels.where(counts, 0).unsqueeze(dim)).squeeze(dim)
    entropy = -_weighed(log_p.exp(), log_p).sum(dim)
    return logprob.where(counts, 0), entropy.where(counts, 0), counts & (z.argmax(dim) == labels)


def mean_logits(x: Tensor, target: Tensor, config: LossConfig) -> Tensor:
    """Returns each row's mean after the cap and the temperature, without a gradient."""
    return _loaded(_widened(x.detach()), target != config.ignore_index, -1, config).mean(-1)


def linear(layer: Any, counts: Tensor | None = None, num_classes: int | None = None) -> Tensor:
    """Returns all logits of a head's Layer. Tokens that do not count are taken as zeros."""
    x, classes = layer.input, slice(num_classes)
    if layer.linear_weight is None:
        return x[..., classes]
    dtype = layer.dtype or x.dtype
    # As in the kernels. On a CPU, PyTorch has no product of halves with a float32 result.
    operand = compute_type(dtype) if x.is_cpu else dtype

    def product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states = states if counts is None else states.where(counts.unsqueeze(-1), 0)
        own = states, weight[classes], None if bias is None else bias[classes]
        return torch.nn.functional.linear(
            *(t if t is None else t.to(dtype).to(operand) for t in own)
        )

    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        logits = product(x, layer.linear_weight, layer.linear_bias)
        if layer.low_rank_input is None:
            return logits
        return logits + product(layer.low_rank_input, layer.low_rank_weight, None)


def scale_gradient(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns their product, in which a zero stays one even for an infinite factor."""
    return (gradient * factor).where(gradient != 0, 0).to(dtype)


def gather_logprobs(x: Tensor, index: Tensor, config: LossConfig) -> Tensor:
    """Returns the log-probabilities of the classes `index`, and 0 where that is -1."""
    is_class = index != -1
    log_p = _softmax(_loaded(_widened(x), is_class.any(-1), -1, config), [-1], True)
    return log_p.gather(-1, index.where(is_class, 0)).where(is_class, 0)


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    has_mass = log_p.exp() != 0
    return (log_p.exp() * (log_p.where(has_mass, 0) - log_q.where(has_mass, 0))).sum(-1)


def distillation(
    student: Tensor, teacher: Tensor, sample_weight: Any, config: DistillationConfig
) -> tuple[Tensor, Tensor]:
    """Returns the distillation loss, and the student's entropies without a gradient."""
    beta, counts = config.beta, None if sample_weight is None else sample_weight != 0

    def log_probs(x: Tensor, scale: float, softcap: float | None) -> Tensor:
        own = LossConfig(softcap=softcap, temperature=config.temperature)
        z = _widened(x, student.dtype, teacher.dtype) * scale
        return _softmax(_loaded(z, counts, -1, own), [-1], True)

    log_s = log_probs(student, config.scale, config.softcap)
    log_t = log_probs(teacher, config.teacher_scale, config.teacher_softcap)
    if beta in (0, 1):
        losses = _divergence(log_t, log_s) if beta == 0 else _divergence(log_s, log_t)
    else:
        either = (log_s != -math.inf) | (log_t != -math.inf)
        log_m = torch.logaddexp(log_t + math.log(beta), log_s.where(either, 0) + math.log1p(-beta))
        losses = beta * _divergence(log_t, log_m) + (1 - beta) * _divergence(log_s, log_m)
    weights = torch.ones_like(losses) if counts is None else sample_weight.to(losses.dtype)
    entropy = -_weighed(log_s.exp(), log_s).sum(-1).detach().where(weights != 0, 0)
    losses = losses * weights
    if config.reduction == "mean":
        return _divided(losses.sum(), weights.sum()), entropy
    return losses if config.reduction == "none" else losses.sum(), entropy


def gradients(
    function: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], grads: Any
) -> list[Tensor | None]:
    """Returns the gradients of `function(*inputs)`, which can be differentiated in turn."""
    with torch.enable_grad():
        # Aliases, so that an input that also lies behind another is not counted twice.
        inputs = [x.view_as(x) if is_on else x for x, is_on in zip(inputs, needed, strict=True)]
        results = function(*inputs)
    used = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None]
    wanted = [x for x, is_on in zip(inputs, needed, strict=True) if is_on]
    outputs, upstream = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, upstream, None, torch.is_grad_enabled()))
    return [next(found) if is_on else None for is_on in needed]
