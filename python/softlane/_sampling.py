"""From logits to tokens, on arrays. The classes are the last dim.

The penalties and masks come first, then the temperature, top-k, top-p and min-p, each on what the
one before has left. Each number may also be an array or a list with a value for each row. None
turns an option off.
"""

from typing import Any, NamedTuple

from softlane import _native
from softlane._tensor.creation import randint
from softlane._types import Array, ArrayLike


class Sample(NamedTuple):
    """What `sample` returns. Both have the shape of the logits without their last dim."""

    token: Any
    logprob: Any


class TopLogprobs(NamedTuple):
    """What `top_logprobs` returns. Both have a last dim of `k`."""

    values: Any
    indices: Any


def seed_or_draw(seed: Any) -> Any:
    """Returns the seed, or for None one from the generator that `manual_seed` sets."""
    return int(randint(0, 2**63 - 1, ()).item()) if seed is None else seed


def sample(
    logits: ArrayLike,
    *,
    temperature: float | ArrayLike | None = 1.0,
    top_k: int | ArrayLike | None = 0,
    top_p: float | ArrayLike | None = 1.0,
    min_p: float | ArrayLike | None = 0.0,
    seed: int | ArrayLike | None = None,
    offset: int | ArrayLike = 0,
    history: ArrayLike | None = None,
    repetition_penalty: float | ArrayLike | None = 1.0,
    frequency_penalty: float | ArrayLike | None = 0.0,
    presence_penalty: float | ArrayLike | None = 0.0,
    logit_bias: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
) -> Sample:
    """Draws a token for each row, and returns it with its log-probability among those kept.

    Args:
        logits: Each row needs a finite largest logit, and no NaN.
        temperature: What the logits are divided by. 0 takes the first largest one.
        top_k: Keeps the k largest logits, and all that equal the last of them. 0 keeps all.
        top_p: Keeps the fewest largest values whose probabilities reach it.
        min_p: Keeps what has at least this share of the largest probability.
        seed: With one for each row, a row gives the same token in any batch. Without any, the
            generator that `manual_seed` sets gives one.
        offset: Each value gives another draw from the same seed. Step it for each new token.
        history: Each row's earlier tokens, for the three penalties. Negative entries pad it.
        repetition_penalty: Divides a positive logit and multiplies a negative one, once for each
            distinct token.
        frequency_penalty: Is subtracted once for each occurrence of a token.
        presence_penalty: Is subtracted once for each distinct token.
        logit_bias: Is added before the penalties, and -inf in it suppresses a class.
        bitmask: int32, as xgrammar and llguidance write it. Class c is allowed where bit c % 32 of
            word c // 32 is set.
    """
    penalties = (
        logit_bias,
        history,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        bitmask,
    )
    filters = temperature, top_k, top_p, min_p, *penalties
    return Sample(*_native.sample(logits, filters, seed_or_draw(seed), offset))


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: float | ArrayLike | None = 1.0,
    top_k: int | ArrayLike | None = 0,
    top_p: float | ArrayLike | None = 1.0,
    min_p: float | ArrayLike | None = 0.0,
    min_keep: int = 1,
    out: ArrayLike | None = None,
    history: ArrayLike | None = None,
    repetition_penalty: float | ArrayLike | None = 1.0,
    frequency_penalty: float | ArrayLike | None = 0.0,
    presence_penalty: float | ArrayLike | None = 0.0,
    logit_bias: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
) -> Array:
    """Returns `logits / temperature` where the filters of `sample` keep a class, and else -inf.

    Args:
        min_keep: At least so many finite logits stay in each row.
        out: Where to put the result. It may be `logits` itself.
    """
    penalties = (
        logit_bias,
        history,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        bitmask,
    )
    filters = temperature, top_k, top_p, min_p, *penalties
    return _native.filter_logits(logits, filters, min_keep, out)


def top_logprobs(
    logits: ArrayLike, k: int, *, temperature: float | ArrayLike | None = 1.0
) -> TopLogprobs:
    """Returns the `k` largest log-probabilities of each row and their classes, best first.

    Among equals the lower class comes first. The values are float32, or float64 for such logits.
    """
    return TopLogprobs(*_native.top_logprobs(logits, k, temperature))
