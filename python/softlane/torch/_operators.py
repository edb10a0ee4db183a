"""The kernels on PyTorch's tensors, and as the operators `torch.ops.softlane`.

Each function here allocates its results and calls the library, which checks the arguments. Compile,
export and dispatch modes see it as an operator. Exported programs name the operators, so a schema
never changes; it may only gain arguments that have defaults.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane.torch._arguments import FLOATS, batch_shape, class_dim, compute_type, reduced_shape
from softlane.torch._compat import cached

library = torch.library.Library("softlane", "DEF")
ops = torch.ops.softlane

# The fields of a LossConfig. They end the arguments of every operator of a loss.
LOSS_CONFIG = (
    "int ignore_index, str reduction, float label_smoothing, int? dim, float? softcap, "
    "float temperature, float z_loss"
)
_LOSS = "Tensor x, Tensor target, Tensor? weight, Tensor? sample_weight"
# Copying the form of one of these takes half as long as asking for a shape and a dtype.
_SCALARS = {dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in FLOATS}


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Any], Any]:
    """Makes a function the operator of its name. `fake` returns results that have no values."""

    def define(kernel: Any) -> Any:
        library.define(kernel.__name__ + schema, tags=[torch.Tag.pt2_compliant_tag])
        for key in ("CPU", "CUDA"):
            library.impl(kernel.__name__, kernel, key)
        torch.library.register_fake(f"softlane::{kernel.__name__}", fake, lib=library)
        return kernel

    return define


def result_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what `empty_like` does, and so keeps the order of dims in memory."""
    return cached(torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype), x)


@operator(
    "(Tensor x, Tensor? mask, int[] dim, ScalarType dtype, bool is_log, float? scale, bool causal)"
    " -> Tensor",
    lambda x, _mask, _dim, dtype, *_options: torch.empty_like(x, dtype=dtype),
)
def scaled_softmax(
    x: Tensor, mask: Any, dim: Sequence[int], dtype: Any, is_log: bool, scale: Any, causal: bool
) -> Tensor:
    """Returns the softmax, or its logarithm, which takes no scale, mask or `causal`."""
    result = result_like(x, dtype)
    _native.torch_softmax(x, result, dim, is_log, scale, mask, causal)
    return result


@operator(
    "(Tensor grad, Tensor output, int[] dim, ScalarType dtype, bool is_log, float? scale)"
    " -> Tensor",
    lambda _grad, output, _dim, dtype, *_options: torch.empty_like(output, dtype=dtype),
)
def scaled_softmax_backward(
    grad: Tensor, output: Tensor, dim: Sequence[int], dtype: Any, is_log: bool, scale: Any
) -> Tensor:
    """Returns the gradient of the input of either."""
    result = result_like(output, dtype)
    _native.torch_softmax_backward(grad, output, result, dim, is_log, scale)
    return result


def _empty_logsumexp(x: Tensor, _bias: Any, dim: Any, keepdim: bool, dtype: Any, _: Any) -> Tensor:
    return x.new_empty(reduced_shape(x, dim, keepdim), dtype=dtype)


@operator(
    "(Tensor x, Tensor? bias, int[] dim, bool keepdim, ScalarType dtype, float? scale) -> Tensor",
    _empty_logsumexp,
)
def scaled_logsumexp(
    x: Tensor, bias: Any, dim: Sequence[int], keepdim: bool, dtype: Any, scale: Any
) -> Tensor:
    """Returns the logsumexp of `x * scale + bias`."""
    result = _empty_logsumexp(x, bias, dim, keepdim, dtype, scale)
    _native.torch_logsumexp(x, result, dim, scale, bias)
    return result


def empty_results(batch: Sequence[int], like: Tensor, dtype: Any, names: Any) -> dict[str, Tensor]:
    """Returns room for the results of a loss that have these names, for a `batch` of rows."""
    last = {"statistics": [2], "summary": [_native.torch_summary_values]}
    return {
        name: like.new_empty(
            (*batch, *last.get(name, ())), dtype=torch.bool if name == "correct" else dtype
        )
        for name in names
    }


def _new_loss(x: Tensor, dtype: torch.dtype, config: Any) -> Tensor:
    if config[1] == "none":
        return x.new_empty(batch_shape(x, class_dim(x, config[3])), dtype=dtype)
    return torch.empty_like(_SCALARS[dtype]) if x.is_cpu else x.new_empty((), dtype=dtype)


def _empty_loss(
    x: Tensor, target: Tensor, _weight: Any, _sample_weight: Any, dtype: Any, *config: Any
) -> tuple[Tensor, Tensor]:
    batch = batch_shape(x, class_dim(x, config[3]))
    loss = x.new_empty(batch if config[1] == "none" else (), dtype=dtype)
    return loss, x.new_empty((*batch, 2), dtype=compute_type(x.dtype, target.dtype, dtype))


@operator(f"({_LOSS}, ScalarType dtype, {LOSS_CONFIG}) -> (Tensor, Tensor)", _empty_loss)
def loss(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the statistics of each row that its gradient needs."""
    result, statistics = _empty_loss(*arguments)
    wanted = {"loss": result, "statistics": statistics}
    _native.torch_loss_forward("cross_entropy", *arguments[:4], arguments[5:], wanted, None, None)
    return result, statistics


def loss_alone(*arguments: Any) -> Tensor:
    """Returns the loss, where no gradient will be asked for."""
    wanted = {"loss": _new_loss(arguments[0], arguments[4], arguments[5:])}
    _native.torch_loss_forward("cross_entropy", *arguments[:4], arguments[5:], wanted, None, None)
    return wanted["loss"]


TOKEN_RESULTS = ("logprob", "statistics", "entropy", "correct")


def _empty_scores(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    batch = batch_shape(x, class_dim(x, arguments[7]))
    return tuple(empty_results(batch, x, arguments[3], TOKEN_RESULTS).values())


@operator(
    f"({_LOSS}, ScalarType dtype, {LOSS_CONFIG}) -> (Tensor, Tensor, Tensor, Tensor)", _empty_scores
)
def token_logprobs(*arguments: Any) -> tuple[Tensor, ...]:
    """Takes what `loss` does, and returns the TOKEN_RESULTS."""
    wanted = dict(zip(TOKEN_RESULTS, _empty_scores(*arguments), strict=True))
    _native.torch_loss_forward("token_logprobs", *arguments[:4], arguments[5:], wanted, None, None)
    return tuple(wanted.values())


@operator(
    f"({_LOSS}, Tensor statistics, Tensor? entropy, Tensor grad, Tensor? entropy_grad, "
    f"{LOSS_CONFIG}) -> Tensor",
    lambda x, *_others: torch.empty_like(x),
)
def loss_backward(x: Tensor, *arguments: Any) -> Tensor:
    """Returns the gradient of the logits. With an entropy, `grad` is that of the logprob."""
    result = result_like(x, x.dtype)
    _native.torch_loss_backward(x, *arguments[:3], arguments[7:], *arguments[3:7], result, None)
    return result


# The fields of a DistillationConfig.
DISTILLATION_CONFIG = (
    "float beta, float temperature, float? softcap, float? teacher_softcap, str reduction, "
    "float scale, float teacher_scale"
)
_SIDES = "Tensor student, Tensor teacher, Tensor? sample_weight"


class Stage(enum.IntEnum):
    """The kinds of ops::DistillationStage."""

    WHOLE, NORMALIZERS, DIVERGENCES, FINISH = range(4)


def _empty_distillation(x: Tensor, teacher: Tensor, _: Any, *config: Any) -> tuple[Tensor, Tensor]:
    batch, wide = x.shape[:-1], compute_type(x.dtype, teacher.dtype)
    return (
        x.new_empty(batch if config[4] == "none" else (), dtype=wide),
        x.new_empty((*batch, _native.torch_distillation_summary_values), dtype=torch.float64),
    )


@operator(f"({_SIDES}, {DISTILLATION_CONFIG}) -> (Tensor, Tensor)", _empty_distillation)
def distillation(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the summary of each row that its gradient needs."""
    result, summary = _empty_distillation(*arguments)
    wanted = result, None, None, summary
    _native.torch_distill(*arguments[:3], arguments[3:], wanted, None, Stage.WHOLE, None)
    return result, summary


@operator(
    f"({_SIDES}, Tensor summary, Tensor grad, {DISTILLATION_CONFIG}) -> Tensor",
    lambda x, *_others: torch.empty_like(x),
)
def distillation_backward(*arguments: Any) -> Tensor:
    """Returns the gradient of the student's logits."""
    result, (summary, grad) = result_like(arguments[0], arguments[0].dtype), arguments[3:5]
    wanted, summaries = (None, result, None, None), summary.contiguous()[None]
    _native.torch_distill(*arguments[:3], arguments[5:], wanted, grad, Stage.FINISH, summaries)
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
