"""transformers' penalties and masks as options of `sample`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

# Each returns the tokens that a processor suppresses at a length of the sequences, or None.
_SUPPRESSED: dict[Any, Callable[[Any, int], Tensor | None]] = {
    transformers.SuppressTokensLogitsProcessor: lambda p, _length: p.suppress_tokens,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda p, length: (
        p.begin_suppress_tokens if length == p.begin_index else None
    ),
    transformers.MinLengthLogitsProcessor: lambda p, length: (
        p.eos_token_id if length < p.min_length else None
    ),
    transformers.MinNewTokensLengthLogitsProcessor: lambda p, length: (
        p.eos_token_id if length - p.prompt_length_to_skip < p.min_new_tokens else None
    ),
}
# What these three make of zeros is a bias. The first two only put -inf into it.
_MASKS = transformers.NoBadWordsLogitsProcessor, transformers.NoRepeatNGramLogitsProcessor
_BIAS = transformers.SequenceBiasLogitsProcessor
_REPETITION = transformers.RepetitionPenaltyLogitsProcessor


def _can_precede(processor: Any, later: list[Any]) -> bool:
    """`sample` adds one bias, and then applies one penalty. Masks may come anywhere."""
    kind, kinds = type(processor), set(map(type, later))
    if kind is _REPETITION:
        is_plain = not isinstance(getattr(processor, "prompt_ignore_length", None), Tensor)
        return is_plain and 1e-18 <= processor.penalty <= 1e18 and not kinds & {_BIAS, _REPETITION}
    return kind in _SUPPRESSED or kind in _MASKS or (kind is _BIAS and _BIAS not in kinds)


def take_last(processors: list[Any]) -> list[Any]:
    """Removes and returns as many of the last processors as one call of `sample` can stand for."""
    taken: list[Any] = []
    while processors and _can_precede(processors[-1], taken):
        taken.insert(0, processors.pop())
    return taken


def options_for(processors: list[Any], input_ids: Tensor, classes: int) -> dict[str, Any]:
    """Returns the options that do at this step what those processors do."""
    options: dict[str, Any] = {}
    biases, suppressed = [], []
    for processor in processors:
        kind = type(processor)
        if kind is _REPETITION:
            history = input_ids[:, getattr(processor, "prompt_ignore_length", None) :]
            # A prompt may have tokens that are no classes, such as an image's.
            options["history"] = history.where(history < classes, -1)
            options["repetition_penalty"] = processor.penalty
        elif kind not in _SUPPRESSED:
            zeros = input_ids.new_zeros((len(input_ids), classes), dtype=torch.float32)
            biases.append(processor(input_ids, zeros))
        elif (tokens := _SUPPRESSED[kind](processor, input_ids.shape[-1])) is not None:
            suppressed.append(tokens.to(input_ids.device, torch.int64).flatten())
    if suppressed:
        tokens, mask = torch.cat(suppressed), input_ids.new_zeros(classes + 1, dtype=torch.float32)
        biases.append(mask.index_fill_(0, tokens.clamp(-1, classes), -math.inf)[:classes])
    if biases:
        options["logit_bias"] = sum(biases[1:], biases[0])
    return options
