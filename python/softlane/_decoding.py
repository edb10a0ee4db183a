"""From hidden states to tokens, on arrays."""

from typing import Any, NamedTuple

from softlane import _native
from softlane._sampling import Sample, seed_or_draw
from softlane._types import Array, ArrayLike

# The options of `sample` in the library's order, with what each is when it is off.
FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
PENALTIES = {
    "logit_bias": None,
    "history": None,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "bitmask": None,
}


class TopLogits(NamedTuple):
    """What `DecodingHead.top_logits` returns. Both have a last dim of `k`."""

    values: Any
    indices: Any


class DecodingStatistics(NamedTuple):
    """The calls that were screened, those that read the whole weight, and the int8 copy's size."""

    screened_calls: int
    full_calls: int
    copy_bytes: int


def all_filters(given: dict[str, Any]) -> dict[str, Any]:
    """Returns every option of `sample` but its randomness, in the library's order."""
    known = FILTERS | PENALTIES
    if unknown := given.keys() - known.keys():
        raise TypeError(
            f"sample: {min(unknown)} is no option; it takes {', '.join(known)}, seed and offset"
        )
    return known | given


class DecodingHead:
    """An output layer that finds its largest logits without reading its whole weight.

    Its results are those of `logits` followed by the plain functions. It has its own copy of the
    weight and the bias, so later changes to them do not reach it.

    Args:
        weight: Classes by features. Hidden states must have its dtype.
        scale: With x = hidden @ weight.T + bias, the logits are scale * x.
        softcap: With it, they are softcap * tanh(scale * x / softcap).
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._head = _native.decoding_head(weight, bias, scale, softcap)

    def logits(self, hidden: ArrayLike) -> Array:
        """Returns all of them, in float32, or in float64 for such a weight."""
        return _native.head_logits(self._head, hidden)

    def top_logits(self, hidden: ArrayLike, k: int) -> TopLogits:
        """Returns the `k` largest logits and their classes, in the order of `top_logprobs`."""
        return TopLogits(*_native.head_top_logits(self._head, hidden, k))

    def sample(
        self,
        hidden: ArrayLike,
        *,
        seed: int | ArrayLike | None = None,
        offset: int | ArrayLike = 0,
        **options: Any,
    ) -> Sample:
        """Returns what `softlane.sample` gives for the logits, with any of its options."""
        filters = [*all_filters(options).values()]
        return Sample(*_native.head_sample(self._head, hidden, filters, seed_or_draw(seed), offset))

    def statistics(self) -> DecodingStatistics:
        """Returns how its calls have run so far."""
        return DecodingStatistics(*self._head.statistics())
