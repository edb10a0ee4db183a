"""The uses of deferred logits that a head can compute.

Each takes what a step of `_form` does, but for the function, and `found`, in which it may keep a
result for later uses of the same tensor. It returns a call that gives the result, or None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat, head
from softlane.torch._arguments import FLOATS, compute_type
from softlane.torch.deferred._form import Form, autocast_result, functions, is_class_dim

Fused = Callable[[], Tensor] | None

# Without gradients, a larger chunk saves a CPU little time.
_SCORING_BUDGET = 32 << 20
# No index is padding.
_NO_INDEX = -(2**63)


def _run(op: str, form: Form, task: Any) -> Tensor:
    layer = form.layer
    learns = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in layer)
    budget = _SCORING_BUDGET if layer.input.is_cpu and not learns else None
    return head.run(op, layer, task, None, budget, form.classes)[0]


def _is_plain(form: Form, x: Any, shape: Any, dtypes: Any) -> bool:
    is_tensor = isinstance(x, Tensor) and _compat.is_direct(x)
    return (
        is_tensor and (x.device, x.shape) == (form.layer.input.device, shape) and x.dtype in dtypes
    )


def _loss(
    form: Form, meta: Tensor, target: Any, weight: Any, is_legacy: bool, **options: Any
) -> Fused:
    x = form.layer.input
    dtype = torch.float32 if meta.itemsize == 2 and head.autocast_type(x) else meta.dtype
    smoothing = options.get("label_smoothing", 0)
    takes_weight = weight is None or (
        _is_plain(form, weight, (form.classes,), (dtype, meta.dtype)) and not weight.requires_grad
    )
    if not (
        form.dim == 1
        and _is_plain(form, target, x.shape[:-1], (torch.int64,))
        and takes_weight
        and not is_legacy
        and options["reduction"] in ("none", "sum", "mean")
        and type(options["ignore_index"]) is int
        and type(smoothing) in (int, float)
        and 0 <= smoothing <= 1
    ):
        return None
    task = head.Loss(target, weight, None, form.config(**options))
    return lambda: _run("cross_entropy", form, task).to(dtype)


def _cross_entropy(
    form: Form,
    meta: Tensor,
    _found: Any,
    target: Any,
    *,
    weight: Any,
    size_average: Any,
    reduce: Any,
    **options: Any,
) -> Fused:
    is_legacy = size_average is not None or reduce is not None
    return (
        None if form.factor is not None else _loss(form, meta, target, weight, is_legacy, **options)
    )


def _nll_loss(form: Form, meta: Tensor, found: Any, target: Any, **options: Any) -> Fused:
    return (
        _cross_entropy(form._replace(factor=None), meta, found, target, **options)
        if form.factor == 1
        else None
    )


def _gather(form: Form, meta: Tensor, found: dict[bool, Any], dim: Any, index: Any) -> Fused:
    if (
        form.factor is None
        or not is_class_dim(form, meta, dim)
        or getattr(index, "ndim", None) != meta.ndim
    ):
        return None
    shape = list(meta.shape)
    shape[form.dim] = index.shape[form.dim]
    if not _is_plain(form, index, tuple(shape), (torch.int64,)) or index.numel() == 0:
        return None

    def gather() -> Tensor:
        classes = index.movedim(form.dim, -1).clone()
        try:
            logprobs = _run(
                "gather", form, head.Picks(classes, form.config(ignore_index=_NO_INDEX))
            )
        except IndexError as error:
            raise RuntimeError(*error.args) from None  # PyTorch's kind of error.
        found[torch.is_grad_enabled()] = classes[..., 0], logprobs[..., 0]
        return (logprobs * form.factor).movedim(-1, form.dim).to(meta.dtype).contiguous()

    return gather


def _sum_of_log_probs(form: Form, classes: Tensor, logprobs: Tensor) -> Tensor:
    """Each differs from a known one by the difference of their logits, which needs no product."""
    layer = form.layer
    assert layer.dtype is not None
    wide, below = compute_type(layer.dtype), torch.zeros_like(logprobs)

    def below_mean(weight: Tensor) -> Tensor:
        real = (weight if len(weight) == form.classes else weight[: form.classes]).to(layer.dtype)
        return real.mean(0, dtype=wide) - real[classes].to(wide)

    for x, weight in (layer[:2], layer[3:5]):
        if x is not None and weight is not None:
            below = below + (x.to(layer.dtype).to(wide) * below_mean(weight)).sum(-1)
    if layer.linear_bias is not None:
        below = below + below_mean(layer.linear_bias)
    return form.classes * (logprobs + form.scale * below)


def _sum(
    form: Form,
    meta: Tensor,
    found: dict[bool, Any],
    dim: Any = None,
    keepdim: Any = False,
    *,
    dtype: Any = None,
) -> Fused:
    """Label smoothing asks for this after a gather."""
    known = found.get(torch.is_grad_enabled())
    is_usual = is_class_dim(form, meta, dim) and type(keepdim) is bool and dtype in (None, *FLOATS)
    if known is None or form.cap is not None or not is_usual:
        return None

    def total() -> Tensor:
        result = _sum_of_log_probs(form, *known) * form.factor
        result = result.to(dtype or autocast_result(form, meta))
        return result.unsqueeze(form.dim).clone() if keepdim else result

    return total


_USES: dict[str, Callable[..., Fused]] = {
    "cross_entropy": _cross_entropy, "nll_loss": _nll_loss, "gather": _gather, "sum": _sum,
}  # fmt: skip
USES = {function: use for name, use in _USES.items() for function in functions(name)}
