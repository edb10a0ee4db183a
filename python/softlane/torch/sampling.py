"""From logits to tokens. The arguments are those of the array functions of the same names.

An operator takes the options in two forms: numbers, and a list of tensors or Nones that stand in
for them. If there are penalties or masks, that list goes on with a tensor or None for each.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softlane import _native
from softlane._decoding import FILTERS, PENALTIES
from softlane._sampling import Sample, TopLogprobs
from softlane.torch._arguments import FLOATS, check_floating, check_tensors, compute_type, runs_on
from softlane.torch._compat import is_direct, is_transformed, map_instances
from softlane.torch._library import library, operator, ops
from softlane.torch._operators import result_like
from softlane.torch.functional import log_softmax

_INTEGERS = ("top_k", "seed", "offset", "history")
# These have a last dim of their own.
_WITH_LAST_DIM = [off is None for off in PENALTIES.values()]


def _joined(by_row: Any, numbers: Any) -> Any:
    if not by_row:
        return numbers
    own = [n if t is None else t for t, n in zip(by_row, numbers, strict=False)]
    return [*own, *by_row[len(numbers) :]]


def empty_picks(x: Tensor, *last: int) -> tuple[Tensor, Tensor]:
    """Returns room for the tokens of each row, and for their values."""
    shape = *x.shape[:-1], *last
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=compute_type(x.dtype))


@operator(lambda x, *_options: empty_picks(x))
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
    options = _joined(by_row, (temperature, top_k, top_p, min_p, seed, offset))
    results = empty_picks(x)
    _native.torch_sample(x, *results, [*options[:4], *options[6:]], *options[4:6])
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


@operator(lambda x, k, *_options: empty_picks(x, k))
def best_logprobs(
    x: Tensor, k: int, by_row: Sequence[Tensor | None], temperature: float
) -> tuple[Tensor, Tensor]:
    """Returns the best classes and their log-probabilities."""
    _native.torch_check_top_logprobs(x, k)
    indices, values = empty_picks(x, k)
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
    has_last_dim = [False] * len(arguments[at + 1 :]) + _WITH_LAST_DIM
    ranks = [x.ndim - 1 + has_last for has_last in has_last_dim]
    aligned = [
        t if dim is None else t.movedim(dim, 0)[(slice(None), *[None] * (rank - t.ndim))]
        for (t, dim), rank in zip(given, ranks, strict=False)
    ]
    return call(x, aligned), 0 if name == "filtered_logits" else (0, 0)


for _name in ("sample_tokens", "filtered_logits", "best_logprobs"):
    torch.library.register_vmap(f"softlane::{_name}", functools.partial(_vmap, _name), lib=library)


def as_option(name: str, value: Any, device: torch.device) -> Any:
    """Returns a list or an array as a tensor, and any tensor without its gradient."""
    if isinstance(value, np.ndarray):
        return torch.tensor(np.array(value), device=device)
    if isinstance(value, list | tuple):
        dtype = torch.int32 if name == "bitmask" else None if name in _INTEGERS else torch.float64
        return torch.tensor(value, dtype=dtype, device=device)
    return value.detach() if isinstance(value, Tensor) else value


def _penalty_tensors(op: str, logits: Tensor, *values: Any) -> list[Tensor | None]:
    """For values in the order of PENALTIES. The list is empty if all are off."""
    tensors: list[Tensor | None] = []
    for (name, off), value in zip(PENALTIES.items(), values, strict=True):
        if value is None or (type(value) in (int, float) and value == off):
            tensors.append(None)
            continue
        check_tensors(op, logits=logits)
        given = as_option(name, value, logits.device)
        if isinstance(given, int | float | np.floating) and not isinstance(given, bool):
            given = torch.full((), given, dtype=torch.float64, device=logits.device)
        check_tensors(op, logits=logits, **{name: given})
        tensors.append(given)
    return tensors if any(x is not None for x in tensors) else []


def _call(
    op: str, kernel: Any, logits: Any, *first: Any, penalties: Any = (), **options: Any
) -> Any:
    """Calls the kernel, or its operator if something traces or watches."""
    # One step of decoding takes ten microseconds, so its usual form skips the general checks.
    is_usual = (
        type(logits) is Tensor and logits.dtype in FLOATS and not torch.compiler.is_compiling()
    )
    if (
        is_usual
        and not penalties
        and {*map(type, options.values())} <= {int, float}
        and is_direct(logits)
        and runs_on(logits, "sampling")
    ):
        return kernel(logits, *first, (), *options.values())
    check_tensors(op, logits=logits)
    check_floating(op, logits=logits)
    by_row, numbers = [], []
    for name, value in options.items():
        given = FILTERS.get(name) if value is None else as_option(name, value, logits.device)
        by_row.append(given if isinstance(given, Tensor) else None)
        numbers.append(0 if isinstance(given, Tensor) else given)
    by_row += penalties
    if not runs_on(logits, "sampling"):
        # PyTorch has no function with these rules and seeds, so the CPU's kernel stands in.
        by_row = [x if x is None else x.cpu() for x in by_row]
        found = getattr(ops, kernel.__name__)(logits.detach().cpu(), *first, by_row, *numbers)
        return map_instances(Tensor, lambda x: x.to(logits.device), found)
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


def _penalized(logits: Tensor, penalties: list[Tensor | None], bias: Any) -> Tensor:
    """Returns the logits after these, with a gradient for the logits and for the bias."""
    x = logits.to(compute_type(logits.dtype))
    values = _call("filter_logits", filtered_logits, x, 1, penalties=penalties, **FILTERS)
    added, history, repetition = penalties[:3]
    if added is not None:
        x = x + (bias if isinstance(bias, Tensor) else added).to(x.dtype)
    if history is not None and repetition is not None:
        # Padding goes to a class before the first.
        index = (history.long() + 1).clamp(min=0).expand(*x.shape[:-1], -1)
        seen = x.new_zeros((*x.shape[:-1], x.shape[-1] + 1), dtype=torch.bool).scatter(
            -1, index, True
        )
        factor = repetition.to(x.dtype).unsqueeze(-1)
        x = x * torch.where(x < 0, factor, 1 / factor).where(seen[..., 1:], 1)
    return values + (x - x.detach()).where(values.isfinite(), 0)


def seed_for(rows: Tensor, seed: Any, generator: torch.Generator | None) -> Any:
    """Returns the seed, or for None one from the generator."""
    if seed is not None:
        if generator is not None:
            raise TypeError("sample: seed and generator are both given, but only one may be")
        return seed
    device = rows.device if generator is None else generator.device
    source = {} if generator is None else {"generator": generator}
    # With one for each row, vmap's `randomness` says which examples share their draws.
    shape = rows.shape[:-1] if is_transformed() else ()
    seed = torch.randint(2**63 - 1, shape, device=device, **source)
    # A number is the quicker way, unless reading it would wait for a GPU or break a trace.
    is_number = not torch.compiler.is_compiling() and seed.is_cpu and is_direct(seed)
    return seed.item() if is_number else seed.to(rows.device)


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
    history: Any = None,
    repetition_penalty: Any = 1.0,
    frequency_penalty: Any = 0.0,
    presence_penalty: Any = 0.0,
    logit_bias: Any = None,
    bitmask: Any = None,
) -> Sample:
    """Draws a token for each row, and returns it with its log-probability, which has no gradient.

    Args:
        generator: It gives the seed if there is none. The default is that of the logits' device.
    """
    check_tensors("sample", logits=logits)
    seed = seed_for(logits, seed, generator)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    penalties = _penalty_tensors(
        "sample",
        logits,
        logit_bias,
        history,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        bitmask,
    )
    return Sample(
        *_call(
            "sample",
            sample_tokens,
            logits,
            penalties=penalties,
            **filters,
            seed=seed,
            offset=offset,
        )
    )


def filter_logits(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    min_keep: int = 1,
    out: Tensor | None = None,
    history: Any = None,
    repetition_penalty: Any = 1.0,
    frequency_penalty: Any = 0.0,
    presence_penalty: Any = 0.0,
    logit_bias: Any = None,
    bitmask: Any = None,
) -> Tensor:
    """Returns `logits / temperature` where the filters keep a class, and -inf elsewhere."""
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    penalties = _penalty_tensors(
        "filter_logits",
        logits,
        logit_bias,
        history,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        bitmask,
    )
    result = _call(
        "filter_logits", filtered_logits, logits, min_keep, penalties=penalties, **filters
    )
    if _learns(logits, temperature, logit_bias):
        x = _penalized(logits, penalties, logit_bias) if penalties else logits
        result = _tempered(x, temperature).to(result).where(result != -math.inf, result)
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
