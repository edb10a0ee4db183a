"""What deferred logits are as a formula, and the steps that keep them one.

A step takes the Form of its tensor, a tensor on the meta device with its shape, strides and dtype,
and the function with its other arguments. It returns the same two for the result, or None if the
result has no Form.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softlane._loss import LossConfig
from softlane.torch import _compat, _reference
from softlane.torch._arguments import FLOATS
from softlane.torch.head import Layer

# The library's range for a cap or a temperature has room for a product of two of these.
_LEAST_SCALE, _MOST_SCALE = 1e-9, 1e9


class Form(NamedTuple):
    """z = scale * x, or cap * tanh(scale * x), for a layer's logits x. Or factor * log_softmax(z).

    The layer's inputs have the tensor's shape without `dim`, and then their features.
    """

    layer: Layer
    dim: int
    classes: int
    scale: float = 1.0
    cap: float | None = None
    factor: float | None = None

    def config(self, **options: Any) -> LossConfig:
        """Returns the options of a head whose logits are z."""
        softcap = None if self.cap is None else 1 / self.scale
        temperature = 1 / (self.scale * (self.cap or 1))
        return LossConfig(dim=-1, softcap=softcap, temperature=temperature, **options)

    def with_inputs(self, change: Callable[[Tensor], Tensor], dim: int) -> "Form":
        """Returns the Form after a change to the tokens."""
        x, low = self.layer.input, self.layer.low_rank_input
        layer = self.layer._replace(
            input=change(x), low_rank_input=low if low is None else change(low)
        )
        return self._replace(layer=layer, dim=dim)

    def detached(self) -> "Form":
        """Returns the same without any gradient."""
        fields = (x.detach() if isinstance(x, Tensor) else x for x in self.layer)
        return self._replace(layer=Layer._make(fields))

    def values(self) -> Tensor:
        """Returns all of them, in float32 or wider."""
        z = _reference.linear(self.layer, None, self.classes) * self.scale
        z = z if self.cap is None else self.cap * z.tanh()
        z = z if self.factor is None else self.factor * z.log_softmax(-1)
        return z.movedim(-1, self.dim)


Result = tuple[Form, Tensor] | None


def _like(meta: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """On the meta device `empty_like` runs in Python, which a step of decoding would notice."""
    if not meta.is_contiguous():
        return torch.empty_like(meta, dtype=dtype)
    return torch.empty_strided(meta.shape, meta.stride(), dtype=dtype or meta.dtype, device="meta")


def _on_meta(function: Any, meta: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
    """Returns None for a bad call, which the real logits then refuse in PyTorch's own words."""
    try:
        return function(meta, *arguments, **options)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def _reshape(form: Form, meta: Tensor, function: Any, *arguments: Any, **options: Any) -> Result:
    result = _on_meta(function, meta, *arguments, **options)
    if result is None or result.dtype != meta.dtype:
        return None
    before, shape = math.prod(meta.shape[: form.dim]), result.shape
    for dim, size in enumerate(shape):
        if size == form.classes and math.prod(shape[:dim]) == before:
            batch = shape[:dim] + shape[dim + 1 :]
            return form.with_inputs(lambda x: x.reshape(*batch, x.shape[-1]), dim), result  # noqa: B023
    return None


def _permute(form: Form, meta: Tensor, function: Any, *arguments: Any, **options: Any) -> Result:
    result = _on_meta(function, meta, *arguments, **options)
    if result is None:
        return None
    # Each dim's size says where it has come from.
    order = list(function(meta.new_empty(tuple(range(meta.ndim))), *arguments, **options).shape)
    batch = [d - (d > form.dim) for d in order if d != form.dim]
    return form.with_inputs(lambda x: x.permute(*batch, -1), order.index(form.dim)), result


def _contiguous(form: Form, meta: Tensor, function: Any, *arguments: Any, **options: Any) -> Result:
    result = _on_meta(function, meta, *arguments, **options)
    return None if result is None else (form, result)


def _dims_taken(item: Any) -> int | None:
    if type(item) is Tensor and item.ndim > 0 and item.dtype in (torch.bool, torch.int64):
        return item.ndim if item.dtype == torch.bool else 1
    if type(item) is slice:
        return (
            1 if {type(item.start), type(item.stop), type(item.step)} <= {int, type(None)} else None
        )
    return 1 if type(item) is int else 0 if item is None or item is Ellipsis else None


def _index(form: Form, meta: Tensor, function: Any, index: Any) -> Result:
    items = list(index) if type(index) is tuple else [index]
    counts = [count for count in map(_dims_taken, items) if count is not None]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    if (
        form.dim != meta.ndim - 1
        or len(counts) < len(items)
        or sum(counts) > meta.ndim
        or len(gaps) > 1
    ):
        return None
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (meta.ndim - sum(counts))
    *tokens, last = items
    if type(last) is not slice or last.step not in (None, 1):
        return None
    first, classes, _ = last.indices(form.classes)
    if first != 0 or classes < 2 or (classes < form.classes and form.factor is not None):
        return None
    if not any(type(item) is Tensor for item in tokens):
        result = _on_meta(function, meta, index)
        selected = (
            None
            if result is None
            else form.with_inputs(lambda x: x[(*tokens, slice(None))], result.ndim - 1)
        )
    elif list(meta.stride()) == sorted(meta.stride(), reverse=True):
        selected = form.with_inputs(lambda x: x[(*tokens, slice(None))], 0)
        result = meta.new_empty((*selected.layer.input.shape[:-1], classes))
    else:
        return None
    if selected is None or result is None or result.numel() == 0:
        return None
    return selected._replace(dim=result.ndim - 1, classes=classes), result


def _cast(form: Form, meta: Tensor, function: Any, *arguments: Any, **options: Any) -> Result:
    if "memory_format" in options:
        return None
    sample = form.layer.input.new_empty(0, dtype=meta.dtype)
    result = function(sample, *arguments, **options)
    if result is sample:
        return form, meta
    if result.device != sample.device or result.dtype not in FLOATS:
        return None
    return form, _like(meta, dtype=result.dtype)


def _scaled(form: Form, meta: Tensor, factor: float) -> Result:
    if form.factor is not None:
        value, name = form.factor * factor, "factor"
    else:
        value, name = (
            (form.scale * factor, "scale") if form.cap is None else (form.cap * factor, "cap")
        )
    if not _LEAST_SCALE <= (abs(value) if name == "factor" else value) <= _MOST_SCALE:
        return None
    changes: dict[str, Any] = {name: value}
    return form._replace(**changes), _like(meta)


def _multiply(form: Form, meta: Tensor, _function: Any, other: Any) -> Result:
    return _scaled(form, meta, other) if type(other) in (int, float) else None


def _divide(form: Form, meta: Tensor, _function: Any, other: Any) -> Result:
    return _scaled(form, meta, 1 / other) if type(other) in (int, float) and other else None


def _negate(form: Form, meta: Tensor, _function: Any) -> Result:
    return _scaled(form, meta, -1)


def _tanh(form: Form, meta: Tensor, _function: Any) -> Result:
    return (form._replace(cap=1.0), _like(meta)) if form.cap is form.factor is None else None


def _with_bias(form: Form, bias: Tensor) -> Form:
    """`bias` is added to x, and has a value for each real class."""
    own, weight = form.layer.linear_bias, form.layer.linear_weight
    assert weight is not None
    bias = torch.nn.functional.pad(bias, (0, len(weight) - form.classes))
    return form._replace(layer=form.layer._replace(linear_bias=bias if own is None else own + bias))


def _with_product(form: Form, other: Form) -> Form | None:
    """As where LoRA adds to its base layer."""
    own, added, ratio = form.layer, other.layer, other.scale / form.scale
    assert own.linear_weight is not None
    assert added.linear_weight is not None
    is_plain = other.cap is other.factor is added.low_rank_input is None
    if not is_plain or other.dim != form.dim or len(added.linear_weight) != len(own.linear_weight):
        return None
    x, weight = added.input * ratio, added.linear_weight
    if own.low_rank_input is not None:
        x, weight = (
            torch.cat([own.low_rank_input, x], -1),
            torch.cat([own.low_rank_weight, weight], -1),
        )
    form = form._replace(layer=own._replace(low_rank_input=x, low_rank_weight=weight))
    return (
        form
        if added.linear_bias is None
        else _with_bias(form, added.linear_bias[: form.classes] * ratio)
    )


def _add(form: Form, meta: Tensor, _function: Any, other: Any) -> Result:
    """`other` is a bias for each class, or the Form and meta tensor of other deferred logits."""
    is_deferred = type(other) is tuple
    added = other[1] if is_deferred else other
    if not (
        form.cap is form.factor is None and isinstance(added, Tensor) and added.dtype in FLOATS
    ):
        return None
    source = other[0].layer.input if is_deferred else added
    if source.device != form.layer.input.device or (source.dtype == torch.float64) != (
        form.layer.dtype == torch.float64
    ):
        return None
    result = _like(meta, dtype=torch.promote_types(meta.dtype, added.dtype))
    if is_deferred:
        summed = _with_product(form, other[0]) if added.shape == meta.shape else None
        return None if summed is None else (summed, result)
    place = form.dim - meta.ndim
    is_bias = (
        -place <= added.ndim <= meta.ndim and added.shape[place] == added.numel() == form.classes
    )
    if not (is_bias and _compat.is_direct(added)):
        return None
    return _with_bias(form, added.reshape(-1) / form.scale), result


def _log_softmax(
    form: Form, meta: Tensor, _function: Any, dim: Any, dtype: Any = None, _stacklevel: int = 3
) -> Result:
    if form.factor is not None or not is_class_dim(form, meta, dim) or dtype not in (None, *FLOATS):
        return None
    return form._replace(factor=1.0), meta.new_empty(
        meta.shape, dtype=dtype or autocast_result(form, meta)
    )


def autocast_result(form: Form, meta: Tensor) -> torch.dtype:
    """Returns the dtype of a log-softmax or a sum, which autocast widens on a GPU."""
    is_widened = form.layer.input.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.float32 if is_widened and meta.itemsize == 2 else meta.dtype


def is_class_dim(form: Form, meta: Tensor, dim: Any) -> bool:
    """Returns whether an argument names the dim of the classes."""
    return type(dim) is int and dim in (form.dim, form.dim - meta.ndim)


def functions(names: str) -> list[Any]:
    """Returns the methods, properties and functions of these names, as a subclass is given them."""
    owners = Tensor, torch, torch.nn.functional
    found: list[Any] = [getattr(owner, name, None) for name in names.split() for owner in owners]
    getters = [x.__get__ for x in found if type(x).__name__ == "getset_descriptor"]
    return [*getters, *(x for x in found if callable(x) and not isinstance(x, type))]


_STEPS: dict[str, Callable[..., Result]] = {
    "view reshape flatten unflatten squeeze unsqueeze": _reshape,
    "transpose permute movedim swapaxes t T mT": _permute,
    "contiguous clone": _contiguous,
    "__getitem__": _index,
    "to type_as float double half bfloat16 cpu cuda": _cast,
    "mul __mul__ __rmul__": _multiply,
    "div true_divide __truediv__": _divide,
    "neg __neg__": _negate,
    "tanh": _tanh,
    "add __add__ __radd__": _add,
    "log_softmax": _log_softmax,
}
STEPS = {function: step for names, step in _STEPS.items() for function in functions(names)}
# Their two arguments may change places.
COMMUTATIVE = frozenset(functions("mul add __add__ __mul__"))
