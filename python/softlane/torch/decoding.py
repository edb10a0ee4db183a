"""From hidden states to tokens."""

from typing import Any

import torch
from torch import Tensor

from softlane import _native
from softlane._decoding import DecodingStatistics, TopLogits, all_filters
from softlane._sampling import Sample
from softlane.torch import _compat
from softlane.torch._arguments import check_tensors, compute_type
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

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        _check_in_memory("DecodingHead", weight=weight, bias=bias)
        self._head = _native.torch_decoding_head(weight, bias, scale, softcap, None)
        self._classes = len(weight)

    @_compat.never_compiled  # type: ignore[untyped-decorator]
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns all of them, in float32, or in float64 for such a weight."""
        _check_in_memory("logits", hidden=hidden)
        out = hidden.new_empty(
            (*hidden.shape[:-1], self._classes), dtype=compute_type(hidden.dtype)
        )
        _native.torch_head_logits(self._head, hidden, out)
        return out

    @_compat.never_compiled  # type: ignore[untyped-decorator]
    def top_logits(self, hidden: Tensor, k: int) -> TopLogits:
        """Returns the `k` largest logits and their classes, in the order of `top_logprobs`."""
        _check_in_memory("top_logits", hidden=hidden)
        indices, values = empty_picks(hidden, _native.torch_head_checked_k(self._head, hidden, k))
        _native.torch_head_top_logits(self._head, hidden, values, indices)
        return TopLogits(values, indices)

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
        *filters, seeds, offsets = (as_option(*item, hidden.device) for item in given.items())
        results = empty_picks(hidden)
        _native.torch_head_sample(self._head, hidden, *results, filters, seeds, offsets)
        return Sample(*results)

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
