"""Sampling in `generate`, inside transformers' own decoding loop.

The loop is told to decode greedily, and its last logits processor draws. That processor's scores
answer the loop's argmax with the tokens that it has drawn.
"""

import copy
import functools
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from softlane.torch import filter_logits, sample
from softlane.torch._arguments import is_supported
from softlane.torch.deferred import count_unfused, counts, habits_of

# In the order in which softlane applies them. Each has an attribute of the same name.
_FILTERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_ORDER = list(_FILTERS.values())
# softlane takes temperatures from this to its inverse.
_LEAST_TEMPERATURE = 1e-17


class _Drawn(Tensor):  # type: ignore[misc]
    """Scores that give their `tokens` to the first argmax, and are a plain tensor to all else."""

    tokens: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.argmax and args[0].tokens is not None:
            tokens, args[0].tokens = args[0].tokens, None
            return tokens
        return Tensor.__torch_function__(function, (Tensor,), args, kwargs)


class _Filter:
    """Takes the place of some of transformers' filters that follow each other."""

    def __init__(self) -> None:
        self.processors: dict[str, Any] = {}

    def options(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Returns the scores, and what is left to do to them. A filter may change between steps."""
        options = {name: getattr(own, name) for name, own in self.processors.items()}
        if not _LEAST_TEMPERATURE <= options.get("temperature", 1) <= 1 / _LEAST_TEMPERATURE:
            del options["temperature"]
            scores = self.processors["temperature"](input_ids, scores)
        return scores, options

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, options = self.options(input_ids, scores)
        return filter_logits(scores, **options)


class _Draw:
    """The last processor. It filters the scores themselves only if they are to be returned."""

    def __init__(self, filters: _Filter, shows_scores: bool) -> None:
        self.filters, self.shows_scores = filters, shows_scores
        self.last: _Drawn | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.check_last()
        scores, options = self.filters.options(input_ids, scores)
        shown = filter_logits(scores, **options) if self.shows_scores else scores
        self.last = drawn = shown.as_subclass(_Drawn)
        drawn.tokens = sample(scores, **options).token
        counts["softlane"] += 1
        return drawn

    def check_last(self) -> None:
        """Raises if the loop has not taken the last draw, and so has decoded greedily."""
        if self.last is not None and self.last.tokens is not None:
            raise RuntimeError(
                f"generate: transformers {transformers.__version__} does not take softlane's "
                "tokens; patch the model without sampling=True"
            )


def _with_fused_filters(processors: Any, shows_scores: bool) -> list[Any]:
    result: list[Any] = []
    for processor in processors:
        name = _FILTERS.get(type(processor))
        is_usual = getattr(processor, "filter_value", -math.inf) == -math.inf and (
            name == "top_k" or getattr(processor, "min_tokens_to_keep", 1) == 1
        )
        if name is None or not is_usual:
            result.append(processor)
            continue
        last = result[-1] if result else None
        if not (
            isinstance(last, _Filter) and last.processors.keys() <= {*_ORDER[: _ORDER.index(name)]}
        ):
            result.append(_Filter())
        result[-1].processors[name] = processor
    filters = result.pop() if result and isinstance(result[-1], _Filter) else _Filter()
    return [*result, _Draw(filters, shows_scores)]


def members_for(base: Any) -> dict[str, Any]:
    """Returns what a subclass of `base` needs to sample with softlane."""

    @functools.wraps(base._sample)
    def fused(self: Any, input_ids: Tensor, *arguments: Any, **options: Any) -> Any:
        config: Any = options.get("generation_config")
        if (config is not None and not config.do_sample) or not self._softlane_choices[2]:
            return base._sample(self, input_ids, *arguments, **options)
        reason = None
        if base._sample is not transformers.GenerationMixin._sample or config is None:
            reason = "it has a decoding loop of its own"
        elif not is_supported(input_ids.new_empty(0, dtype=torch.float32)):
            reason = f"softlane cannot use {input_ids.device}"
        if reason is not None:
            count_unfused(habits_of(self), reason, "sampling")
            return base._sample(self, input_ids, *arguments, **options)
        shows_scores = bool(config.return_dict_in_generate and config.output_scores)
        processors = _with_fused_filters(options["logits_processor"], shows_scores)
        options["logits_processor"] = transformers.LogitsProcessorList(processors)
        options["generation_config"] = greedy = copy.copy(config)
        greedy.do_sample = False
        output = base._sample(self, input_ids, *arguments, **options)
        processors[-1].check_last()
        if shows_scores:
            output.scores = tuple(scores.as_subclass(Tensor) for scores in output.scores)
        return output

    def counted(stock: Any, reason: str) -> Any:
        @functools.wraps(stock)
        def decode(self: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(options.get("generation_config"), "do_sample", False):
                count_unfused(habits_of(self), reason, "sampling")
            return stock(self, *arguments, **options)

        return decode

    return {
        "_sample": fused,
        "_beam_search": counted(base._beam_search, "beam search draws over all its beams"),
        "_assisted_decoding": counted(base._assisted_decoding, "it decodes with an assistant"),
    }
