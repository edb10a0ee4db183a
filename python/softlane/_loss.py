"""What the losses of all front ends share: their options, and the results for single tokens."""

from typing import Any, NamedTuple


class LossConfig(NamedTuple):
    """A loss's options that are not arrays. The native module reads and checks them in order."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    dim: int | None = None
    softcap: float | None = None
    temperature: float = 1.0
    z_loss: float = 0.0


class TokenLogprobs(NamedTuple):
    """What `token_logprobs` returns. Each has the shape of the target."""

    logprob: Any
    entropy: Any
    correct: Any
