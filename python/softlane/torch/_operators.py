"""The row kernels on PyTorch's tensors, and as operators.

Each function here allocates its results and calls the library, which checks the arguments. Compile,
export and dispatch modes see it as an operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch._arguments import batch_shape, class_dim, compute_type, reduced_shape
from softlane.torch._compat import cached
from softlane.torch._library import library, operator, ops


def result_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what `empty_like` does, and so keeps the order of dims in memory."""
    return cached(torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype), x)


@operator(lambda x, _mask, _dim, dtype, *_options: torch.empty_like(x, dtype=dtype))
def scaled_softmax(
    x: Tensor,
    mask: Tensor | None,
    dim: Sequence[int],
    dtype: torch.dtype,
    is_log: bool,
    scale: float | None,
    causal: bool,
) -> Tensor:
    """Returns the softmax, or its logarithm, which takes no scale, mask or `causal`."""
    result = result_like(x, dtype)
    _native.torch_softmax(x, result, dim, is_log, scale, mask, causal)
    return result


@operator(lambda _grad, output, _dim, dtype, *_options: torch.empty_like(output, dtype=dtype))
def scaled_softmax_backward(
    grad: Tensor,
    output: Tensor,
    dim: Sequence[int],
    dtype: torch.dtype,
    is_log: bool,
    scale: float | None,
) -> Tensor:
    """Returns the gradient of the input of either."""
    result = result_like(output, dtype)
    _native.torch_softmax_backward(grad, output, result, dim, is_log, scale)
    return result


def _empty_logsumexp(x: Tensor, _bias: Any, dim: Any, keepdim: bool, dtype: Any, _: Any) -> Tensor:
    return x.new_empty(reduced_shape(x, dim, keepdim), dtype=dtype)


@operator(_empty_logsumexp)
def scaled_logsumexp(
    x: Tensor,
    bias: Tensor | None,
    dim: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    scale: float | None,
) -> Tensor:
    """Returns the logsumexp of `x * scale + bias`."""
    result = _empty_logsumexp(x, bias, dim, keepdim, dtype, scale)
    _native.torch_logsumexp(x, result, dim, scale, bias)
    return result


def _empty_loss(
    x: Tensor, target: Tensor, _weight: Any, _sample_weight: Any, dtype: Any, config: LossConfig
) -> tuple[Tensor, Tensor]:
    batch = batch_shape(x, class_dim(x, config.dim))
    loss = x.new_empty(batch if config.reduction == "none" else (), dtype=dtype)
    return loss, x.new_empty((*batch, 2), dtype=compute_type(x.dtype, target.dtype, dtype))


@operator(_empty_loss)
def loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    dtype: torch.dtype,
    config: LossConfig,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the statistics of each row that its gradient needs."""
    result, statistics = _empty_loss(x, target, weight, sample_weight, dtype, config)
    wanted = {"loss": result, "statistics": statistics}
    _native.torch_loss_forward("cross_entropy", x, target, weight, sample_weight, config, wanted)
    return result, statistics


def loss_alone(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    dtype: torch.dtype,
    config: LossConfig,
) -> Tensor:
    """Returns the loss, where no gradient will be asked for."""
    shape = batch_shape(x, class_dim(x, config.dim)) if config.reduction == "none" else ()
    result = x.new_empty(shape, dtype=dtype)
    wanted = {"loss": result}
    _native.torch_loss_forward("cross_entropy", x, target, weight, sample_weight, config, wanted)
    return result


def _empty_scores(
    x: Tensor, _target: Any, _weight: Any, _sample_weight: Any, dtype: Any, config: LossConfig
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch = batch_shape(x, class_dim(x, config.dim))
    return (
        x.new_empty(batch, dtype=dtype),
        x.new_empty((*batch, 2), dtype=dtype),
        x.new_empty(batch, dtype=dtype),
        x.new_empty(batch, dtype=torch.bool),
    )


@operator(_empty_scores)
def token_logprobs(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    dtype: torch.dtype,
    config: LossConfig,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each row's logprob, statistics and entropy, and whether its label is its argmax."""
    results = _empty_scores(x, target, weight, sample_weight, dtype, config)
    wanted = dict(zip(("logprob", "statistics", "entropy", "correct"), results, strict=True))
    _native.torch_loss_forward("token_logprobs", x, target, weight, sample_weight, config, wanted)
    return results


@operator(lambda x, *_others: torch.empty_like(x))
def loss_backward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    statistics: Tensor,
    entropy: Tensor | None,
    grad: Tensor,
    entropy_grad: Tensor | None,
    config: LossConfig,
) -> Tensor:
    """Returns the gradient of the logits. With an entropy, `grad` is that of the logprob."""
    result = result_like(x, x.dtype)
    _native.torch_loss_backward(
        x, target, weight, sample_weight, config, statistics, entropy, grad, entropy_grad, result
    )
    return result


def _empty_distillation(
    student: Tensor, teacher: Tensor, _sample_weight: Any, config: DistillationConfig
) -> tuple[Tensor, Tensor]:
    batch, wide = student.shape[:-1], compute_type(student.dtype, teacher.dtype)
    return (
        student.new_empty(batch if config.reduction == "none" else (), dtype=wide),
        student.new_empty((*batch, _native.torch_distillation_summary_values), dtype=torch.float64),
    )


@operator(_empty_distillation)
def distillation(
    student: Tensor, teacher: Tensor, sample_weight: Tensor | None, config: DistillationConfig
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the summary of each row that its gradient needs."""
    result, summary = _empty_distillation(student, teacher, sample_weight, config)
    _native.torch_distill(student, teacher, sample_weight, config, result, summary)
    return result, summary


@operator(lambda student, *_others: torch.empty_like(student))
def distillation_backward(
    student: Tensor,
    teacher: Tensor,
    sample_weight: Tensor | None,
    summary: Tensor,
    grad: Tensor,
    config: DistillationConfig,
) -> Tensor:
    """Returns the gradient of the student's logits."""
    result, summaries = result_like(student, student.dtype), summary.contiguous()[None]
    _native.torch_distill_backward(student, teacher, sample_weight, config, summaries, grad, result)
    return result


def _batch_first(x: Tensor, batch_dim: int, dim: Sequence[int]) -> tuple[Tensor, None, list[int]]:
    """Returns the first three arguments, with a batch dim first and at least one more dim."""
    x = x.movedim(batch_dim, 0)
    return x if x.ndim > 1 else x.unsqueeze(1), None, [d + 1 if d >= 0 else d for d in dim]


def _vmap_softmax(_info: Any, in_dims: Any, x: Tensor, mask: Any, dim: Any, *options: Any) -> Any:
    assert mask is None, "under vmap, the reference applies the mask"
    result = ops.scaled_softmax(*_batch_first(x, in_dims[0], dim), *options)
    return result if x.ndim > 1 else result.squeeze(1), 0


def _vmap_logsumexp(_info: Any, in_dims: Any, x: Tensor, bias: Any, dim: Any, *options: Any) -> Any:
    assert bias is None, "under vmap, the reference adds the bias"
    keepdim = options[0] and x.ndim > 1
    return ops.scaled_logsumexp(*_batch_first(x, in_dims[0], dim), keepdim, *options[1:]), 0


torch.library.register_vmap("softlane::scaled_softmax", _vmap_softmax, lib=library)
torch.library.register_vmap("softlane::scaled_logsumexp", _vmap_logsumexp, lib=library)
