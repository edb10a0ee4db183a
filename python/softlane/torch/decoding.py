"""From hidden states to tokens."""

from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane._decoding import DecodingStatistics, TopLogits, all_filters
from softlane._sampling import Sample
from softlane.torch import _compat
from softlane.torch._arguments import check_tensors, compute_type, runs_on
from softlane.torch.sampling import as_option, empty_picks, seed_for


def _check_in_memory(op: str, **tensors: Tensor | None) -> None:
    check_tensors(op, **tensors)
    for name, x in tensors.items():
        if x is not None and not _compat.is_direct(x):
            raise TypeError(
                f"{op}: {name} is traced, transformed or of a subclass, but must be a plain tensor"
            )


class DecodingHead:
    """`softlane.DecodingHead` on PyTorch's threads and streams. Its results have no gradient."""

    # Whether it works on the CPU, as the kernels cannot be used on its weight's device.
    _is_away = False

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        _check_in_memory("DecodingHead", weight=weight, bias=bias)
        self._is_away = not runs_on(weight, "sampling")
        self._head = _native.torch_decoding_head(*self._moved((weight, bias)), scale, softcap, None)
        self._classes = len(weight)

    def _moved(self, values: Any, device: Any = "cpu") -> Any:
        """Moves the tensors among the values, if the head works away from its device."""
        if not self._is_away:
            return values
        return _compat.map_instances(Tensor, lambda x: x.to(device), values)

    @_compat.never_compiled  # type: ignore[untyped-decorator]
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns all of them, in float32, or in float64 for such a weight."""
        _check_in_memory("logits", hidden=hidden)
        x = self._moved(hidden)
        out = x.new_empty((*x.shape[:-1], self._classes), dtype=compute_type(x.dtype))
        _native.torch_head_logits(self._head, x, out)
        return self._moved(out, hidden.device)

    @_compat.never_compiled  # type: ignore[untyped-decorator]
    def top_logits(self, hidden: Tensor, k: int) -> TopLogits:
        """Returns the `k` largest logits and their classes, in the order of `top_logprobs`."""
        _check_in_memory("top_logits", hidden=hidden)
        x = self._moved(hidden)
        indices, values = empty_picks(x, _native.torch_head_checked_k(self._head, x, k))
        _native.torch_head_top_logits(self._head, x, values, indices)
        return TopLogits(*self._moved((values, indices), hidden.device))

    @_compat.never_compiled  # type: ignore[untyped-decorator]
    def sample(
        self,
        hidden: Tensor,
        *,
        seed: Any = None,
        offset: Any = 0,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> Sample:
        """Returns what `softlane.torch.sample` gives for the logits, with any of its options."""
        _check_in_memory("sample", hidden=hidden)
        given = all_filters(options) | {"seed": seed_for(hidden, seed, generator), "offset": offset}
        x, given = self._moved((hidden, given))
        *filters, seeds, offsets = (as_option(key, given[key], x.device) for key in given)
        results = empty_picks(x)
        _native.torch_head_sample(self._head, x, *results, filters, seeds, offsets)
        return Sample(*self._moved(results, hidden.device))

    def statistics(self) -> DecodingStatistics:
        """Returns how its calls have run so far."""
        return DecodingStatistics(*self._head.statistics())


class LayerHead(DecodingHead):
    """Stands for a model's layer, whose products are in `dtype`, and rounds as that does.

    It reads the weight where that lies, so it needs an `update` after any change to it.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        softcap: float | None,
        dtype: torch.dtype,
    ) -> None:
        self._head = _native.torch_decoding_head(weight, bias, scale, softcap, dtype)
        self._classes = len(weight)

    def update(self, weight: Tensor, bias: Tensor | None) -> None:
        """Reads the weight once, and renews those parts of the int8 copy that have changed."""
        _native.torch_head_update(self._head, weight, bias)
