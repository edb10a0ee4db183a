"""Operations on tensors that are made of others, and so have their gradients and devices."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from softlane import _native
from softlane._native import Tensor
from softlane._tensor import kinds
from softlane._tensor.creation import arange, empty
from softlane._tensor.kinds import DTYPES, DTypeError, ShapeError, checked


def wrap_dim(op: str, dim: int, ndim: int) -> int:
    """Returns a dim that is not negative. A 0-D tensor accepts 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= operator.index(dim) < rank:
        raise IndexError(f"{op}: dim is {dim}, but must be from {-rank} to {rank - 1}")
    return dim % rank


def check_indices(op: str, name: str, index: Tensor, size: int) -> None:
    """Raises unless `index` holds int64 from 0 to `size` - 1. On a GPU it waits for them."""
    if checked(op, name, index).dtype is not DTYPES["int64"]:
        raise DTypeError(f"{op}: {name} has dtype {index.dtype}, but must have int64")
    for found in (int(index.min()), int(index.max())) if index.numel() else ():
        if not 0 <= found < size:
            raise IndexError(f"{op}: {name} holds {found}, but must be from 0 to {size - 1}")


def _listed(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{op}: tensors is a {type(tensors).__name__}, but must be a list of them")
    if not tensors:
        raise ShapeError(f"{op}: tensors is empty, but must hold at least one")
    for i, x in enumerate(tensors):
        if checked(op, f"tensors[{i}]", x).device != tensors[0].device:
            raise RuntimeError(
                f"{op}: tensors[{i}] is on {x.device}, but the first is on {tensors[0].device}; "
                f"move it with .to('{tensors[0].device}')"
            )
    return list(tensors)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along a dim. An empty 1-D tensor goes with any shape."""
    given = _listed("cat", tensors)
    parts = [x for x in given if x.shape != (0,)] or given
    first, dim = parts[0].shape, wrap_dim("cat", dim, parts[0].ndim)
    for x in parts:
        if not 0 < x.ndim == len(first) or (
            (*x.shape[:dim], *x.shape[dim + 1 :]) != (*first[:dim], *first[dim + 1 :])
        ):
            raise ShapeError(
                f"cat: tensors have the shapes {tuple(first)} and {tuple(x.shape)}, but must have "
                f"a dim {dim}, and differ in no other"
            )
    if len(parts) > 8 and any(x.requires_grad for x in parts):
        # The backward pass of each assignment copies all of the result's gradient.
        middle = len(parts) // 2
        parts = [cat(parts[:middle], dim), cat(parts[middle:], dim)]
    common = empty(0, dtype=DTYPES["bool"])
    for dtype in {x.dtype for x in given}:
        common = common * empty(0, dtype=dtype)
    ends = list(itertools.accumulate((x.shape[dim] for x in parts), initial=0))
    shape = (*first[:dim], ends[-1], *first[dim + 1 :])
    result = empty(shape, dtype=common.dtype, device=parts[0].device)
    for x, (start, end) in zip(parts, itertools.pairwise(ends), strict=True):
        result[(*[slice(None)] * dim, slice(start, end))] = x.to(result.dtype)
    for x in given:
        if x.shape == (0,) and x.requires_grad:
            result = result + x.sum()
    return result


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dim."""
    parts = _listed("stack", tensors)
    for x in parts:
        if x.shape != parts[0].shape:
            shapes = f"{tuple(parts[0].shape)} and {tuple(x.shape)}"
            raise ShapeError(f"stack: tensors have the shapes {shapes}, but must have one shape")
    dim = wrap_dim("stack", dim, parts[0].ndim + 1)
    return cat([x.unsqueeze(dim) for x in parts], dim)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Makes one dim of those from `start_dim` to `end_dim`. It is a view if it can be."""
    shape = checked("flatten", "input", input).shape
    start, end = (wrap_dim("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise ShapeError(
            f"flatten: start_dim is {start_dim}, but must not follow end_dim, {end_dim}"
        )
    if start == end and shape:
        return input
    return input.reshape((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    """Takes `input` where `condition` is True, and `other` elsewhere. All three broadcast."""
    return _native.where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """Returns `input` with `value` where the boolean `mask` is True."""
    op = "masked_fill"
    if checked(op, "mask", mask).dtype is not DTYPES["bool"]:
        raise DTypeError(f"{op}: mask has dtype {mask.dtype}, but must have bool")
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"{op}: value has shape {tuple(value.shape)}, but must be a number")
    filler = empty((), dtype=checked(op, "input", input).dtype, device=input.device).fill_(value)
    return where(mask, filler, input)


def clamp(
    input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    """Brings each element within the limits. NaN stays, and `max` wins over a larger `min`."""
    result = checked("clamp", "input", input)
    if min is None and max is None:
        raise RuntimeError("clamp: min and max are both None, but at least one must be given")
    for limit, is_beyond in ((min, operator.lt), (max, operator.gt)):
        if limit is not None:
            result = where(is_beyond(result, limit) | (limit != limit), limit, result)  # noqa: PLR0124
    return result


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to so many decimals, with ties to even."""
    if not (decimals and checked("round", "input", input).dtype.is_floating_point):
        return checked("round", "input", input)._round()
    wide, power = _widened(input), 10.0 ** abs(decimals)
    result = (wide * power)._round() / power if decimals > 0 else (wide / power)._round() * power
    return result.to(input.dtype)


def pow(input: Tensor | float, exponent: Tensor | float) -> Tensor:
    """Returns `input ** exponent`, of which one must be a tensor."""
    if isinstance(exponent, Tensor):
        return input**exponent
    return checked("pow", "input", input) ** exponent


def eq(input: Tensor, other: Tensor | float) -> Tensor:
    """Returns `input == other`."""
    if not isinstance(result := checked("eq", "input", input) == other, Tensor):
        raise TypeError(
            f"eq: other is of type {type(other).__name__}, but must be a Tensor or a number"
        )
    return result


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Returns the product of two matrices."""
    for name, x in (("input", input), ("mat2", mat2)):
        if checked("mm", name, x).ndim != 2:
            raise ShapeError(f"mm: {name} has shape {tuple(x.shape)}, but must be a matrix")
    return input @ mat2


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype is DTYPES["float64"] else x.float()


def std(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Returns the standard deviation. The count loses `correction`: 1, or 0 without `unbiased`."""
    if not checked("std", "input", input).dtype.is_floating_point:
        raise DTypeError(f"std: input has dtype {input.dtype}, but must be floating")
    dims: Any = dim
    if isinstance(dim, bool):
        dims, unbiased = None, dim
    deviation = input.double() - input.double().mean(dims, True)
    squares = (deviation * deviation).sum(dims, keepdim)
    count = input.numel() // max(squares.numel(), 1)
    variance = squares / max(count - (unbiased if correction is None else correction), 0)
    # The gradient at a deviation of 0 is 0.
    is_constant = variance == 0
    return where(is_constant, 0, where(is_constant, 1, variance).sqrt()).to(input.dtype)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Picks along `dim`. For dim 1 of a matrix, `result[i, j]` is `input[i, index[i, j]]`."""
    op = "gather"
    source = checked(op, "input", input) if input.ndim else input.reshape(1)
    picks = checked(op, "index", index) if index.ndim else index.reshape(1)
    dim = wrap_dim(op, dim, source.ndim)
    if picks.ndim != source.ndim or any(
        d != dim and n > source.shape[d] for d, n in enumerate(picks.shape)
    ):
        raise ShapeError(
            f"{op}: index has shape {tuple(index.shape)}, but must have the dims of input, "
            f"{tuple(input.shape)}, and be no larger in any but dim {dim}"
        )
    check_indices(op, "index", picks, source.shape[dim])
    places = [
        picks if d == dim else arange(n, device=picks.device).view(n, *[1] * (picks.ndim - d - 1))
        for d, n in enumerate(picks.shape)
    ]
    return source[tuple(places)].reshape(index.shape)


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Returns whether `|input - other| <= atol + rtol |other|` holds for all elements."""
    if checked("allclose", "input", input).dtype is not checked("allclose", "other", other).dtype:
        raise DTypeError(f"allclose: other has dtype {other.dtype}, but must have {input.dtype}")
    a, b = input.detach().double(), other.detach().double()
    distance = (a - b).abs()
    is_close = (a == b) | ((distance <= atol + rtol * b.abs()) & (distance < math.inf))
    if equal_nan:
        is_close = is_close | ((a != a) & (b != b))  # noqa: PLR0124
    return not (~is_close).sum().item()


def _type(self: Tensor, dtype: kinds.dtype | None = None) -> Any:
    """Returns the tensor in a dtype, or without one the name that PyTorch gives its type."""
    if dtype is not None:
        return self.to(dtype=dtype)
    names = {"half": "float16", "bFloat16": "bfloat16", "float": "float32", "double": "float64"}
    names |= {"long": "int64", "bool": "bool"}
    (name,) = (short for short, full in names.items() if DTYPES[full] is self.dtype)
    return f"softlane.{'cuda.' if self.is_cuda else ''}{name[0].upper()}{name[1:]}Tensor"


def _grad_fn(self: Tensor) -> Any:
    """The operation that made the tensor, or None for a leaf."""
    return kinds.operation(name)() if (name := self._history()) else None


for _function in (allclose, clamp, eq, flatten, gather, masked_fill, mm, pow, round, std):
    setattr(Tensor, _function.__name__, _function)
_METHODS: dict[str, Any] = {
    "__abs__": Tensor.abs,
    "__iand__": lambda self, other: self.copy_(self & other),
    "__ior__": lambda self, other: self.copy_(self | other),
    "__ipow__": lambda self, other: self.copy_(self.clone() ** other),
    "grad_fn": property(_grad_fn),
    "type": _type,
    "where": lambda self, condition, other: where(condition, self, other),
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
