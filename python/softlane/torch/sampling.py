"""From logits to tokens. The arguments are those of the array functions of the same names.

An operator takes the options in two forms: numbers, and a list of tensors or Nones that stand in
for them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softlane import _native
from softlane._sampling import Sample, TopLogprobs
from softlane.torch._arguments import FLOATS, check_floating, check_tensors, compute_type
from softlane.torch._compat import is_direct, is_transformed
from softlane.torch._library import library, operator, ops
from softlane.torch._operators import result_like
from softlane.torch.functional import log_softmax

# What None stands for.
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def _joined(by_row: Any, numbers: Any) -> Any:
    if not by_row:
        return numbers
    return [n if t is None else t for t, n in zip(by_row, numbers, strict=True)]


def _empty_picks(x: Tensor, *last: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], *last
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=compute_type(x.dtype))


@operator(lambda x, *_options: _empty_picks(x))
def sample_tokens(
    x: Tensor,
    by_row: Sequence[Tensor | None],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their log-probabilities."""
    *filters, seeds, offsets = _joined(by_row, (temperature, top_k, top_p, min_p, seed, offset))
    results = _empty_picks(x)
    _native.torch_sample(x, *results, filters, seeds, offsets)
    return results


@operator(lambda x, *_options: torch.empty_like(x))
def filtered_logits(
    x: Tensor,
    min_keep: int,
    by_row: Sequence[Tensor | None],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> Tensor:
    """Returns the logits after the temperature and the filters."""
    result, filters = result_like(x, x.dtype), _joined(by_row, (temperature, top_k, top_p, min_p))
    _native.torch_filter_logits(x, result, filters, min_keep)
    return result


@operator(lambda x, k, *_options: _empty_picks(x, k))
def best_logprobs(
    x: Tensor, k: int, by_row: Sequence[Tensor | None], temperature: float
) -> tuple[Tensor, Tensor]:
    """Returns the best classes and their log-probabilities."""
    _native.torch_check_top_logprobs(x, k)
    indices, values = _empty_picks(x, k)
    _native.torch_top_logprobs(x, values, indices, *_joined(by_row, [temperature]))
    return indices, values


def _vmap(name: str, info: Any, in_dims: Any, x: Tensor, *arguments: Any) -> Any:
    """The batch becomes the first dim of the rows."""
    at = next(i for i, argument in enumerate(arguments) if isinstance(argument, list))
    x = x.expand(info.batch_size, *x.shape) if in_dims[0] is None else x.movedim(in_dims[0], 0)
    given = list(zip(arguments[at], in_dims[at + 1], strict=True))

    def call(logits: Tensor, by_row: Any) -> Any:
        return getattr(ops, name)(logits, *arguments[:at], by_row, *arguments[at + 1 :])

    if name == "sample_tokens" and given[4][1] is not None and given[4][0].ndim == 1 < x.ndim - 1:
        # Each example has one seed, from which its own rows are numbered.
        results = [
            call(x[i], [t if dim is None else t.select(dim, i) for t, dim in given])
            for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)
    aligned = [
        t if dim is None else t.movedim(dim, 0)[(slice(None), *[None] * (x.ndim - 1 - t.ndim))]
        for t, dim in given
    ]
    return call(x, aligned), 0 if name == "filtered_logits" else (0, 0)


for _name in ("sample_tokens", "filtered_logits", "best_logprobs"):
    torch.library.register_vmap(f"softlane::{_name}", functools.partial(_vmap, _name), lib=library)


def _call(op: str, kernel: Any, logits: Any, *first: Any, **options: Any) -> Any:
    """Calls the kernel, or its operator if something traces or watches."""
    # One step of decoding takes ten microseconds, so its usual form skips the general checks.
    is_usual = (
        type(logits) is Tensor and logits.dtype in FLOATS and not torch.compiler.is_compiling()
    )
    if is_usual and {*map(type, options.values())} <= {int, float} and is_direct(logits):
        return kernel(logits, *first, (), *options.values())
    check_tensors(op, logits=logits)
    check_floating(op, logits=logits)
    by_row, numbers = [], []
    for name, value in options.items():
        given = _OFF.get(name) if value is None else value
        if isinstance(value, np.ndarray):
            given = torch.tensor(np.array(value), device=logits.device)
        elif isinstance(value, list | tuple):
            is_integer = name in ("top_k", "seed", "offset")
            given = torch.tensor(
                value, dtype=None if is_integer else torch.float64, device=logits.device
            )
        by_row.append(given.detach() if isinstance(given, Tensor) else None)
        numbers.append(0 if isinstance(given, Tensor) else given)
    if torch.compiler.is_compiling() or not is_direct(logits, *by_row):
        return getattr(ops, kernel.__name__)(logits.detach(), *first, by_row, *numbers)
    return kernel(logits, *first, by_row, *numbers)


def _learns(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _tempered(logits: Tensor, temperature: Any) -> Tensor:
    """Returns what the kernels see, in a form that autograd sees too."""
    wide = logits.to(compute_type(logits.dtype))
    if temperature is None:
        return wide
    divisor = torch.as_tensor(temperature, dtype=wide.dtype, device=wide.device).unsqueeze(-1)
    # A logit of -inf would give the temperature a gradient of NaN.
    is_finite = wide.isfinite()
    return (wide.where(is_finite, 0) / divisor).where(is_finite, wide)


def sample(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    offset: Any = 0,
    generator: torch.Generator | None = None,
) -> Sample:
    """Draws a token for each row, and returns it with its log-probability, which has no gradient.

    Args:
        generator: It gives the seed if there is none. The default is that of the logits' device.
    """
    check_tensors("sample", logits=logits)
    if seed is None:
        device = logits.device if generator is None else generator.device
        source = {} if generator is None else {"generator": generator}
        # With one for each row, vmap's `randomness` says which examples share their draws.
        shape = logits.shape[:-1] if is_transformed() else ()
        seed = torch.randint(2**63 - 1, shape, device=device, **source)
        # A number is the quicker way, unless reading it would wait for a GPU or break a trace.
        is_number = not torch.compiler.is_compiling() and seed.is_cpu and is_direct(seed)
        seed = seed.item() if is_number else seed.to(logits.device)
    elif generator is not None:
        raise TypeError("sample: seed and generator are both given, but only one may be")
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return Sample(*_call("sample", sample_tokens, logits, **filters, seed=seed, offset=offset))


def filter_logits(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    min_keep: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `logits / temperature` where the filters keep a class, and -inf elsewhere."""
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    result = _call("filter_logits", filtered_logits, logits, min_keep, **filters)
    if _learns(logits, temperature):
        result = _tempered(logits, temperature).to(result).where(result != -math.inf, result)
    if out is None:
        return result
    check_tensors("filter_logits", logits=logits, out=out)
    if out.shape != result.shape or out.dtype not in FLOATS:
        raise ValueError(
            f"filter_logits: out has shape {tuple(out.shape)} and dtype {out.dtype}, but must be "
            f"floating and have the shape of logits, {tuple(logits.shape)}"
        )
    return out.copy_(result)


def top_logprobs(logits: Tensor, k: int, *, temperature: Any = 1.0) -> TopLogprobs:
    """Returns the `k` largest log-probabilities of each row and their classes, best first."""
    indices, values = _call("top_logprobs", best_logprobs, logits, k, temperature=temperature)
    if _learns(logits, temperature):
        values = log_softmax(_tempered(logits, temperature), -1).gather(-1, indices)
    return TopLogprobs(values, indices)
