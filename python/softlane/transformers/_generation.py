"""Greedy decoding and sampling in `generate`, inside transformers' own decoding loop.

The loop is told to decode greedily, and its last logits processor chooses. That processor's scores
answer the loop's argmax with the tokens that it has chosen.
"""

import contextlib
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
from softlane.transformers import _decoding, _penalties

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

    def options(self) -> dict[str, Any] | None:
        """Returns None if softlane cannot take them. A filter may change between steps."""
        options = {name: getattr(own, name) for name, own in self.processors.items()}
        is_usual = _LEAST_TEMPERATURE <= options.get("temperature", 1) <= 1 / _LEAST_TEMPERATURE
        return options if is_usual else None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        options = self.options()
        if options is None:
            return _through(self.processors.values(), input_ids, scores)
        return filter_logits(scores, **options)


def _through(processors: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    return transformers.LogitsProcessorList(processors)(input_ids, scores)


class _Draw:
    """The last processor. It filters the scores themselves only if they are to be returned.

    Without `filters` it is greedy.
    """

    def __init__(self, penalties: list[Any], filters: _Filter | None, shows_scores: bool) -> None:
        self.penalties, self.filters, self.shows_scores = penalties, filters, shows_scores
        self.decoder: _decoding.Decoder | None = None
        self.last: _Drawn | None = None

    def needs_few_logits(self) -> bool:
        """Returns whether the choice depends only on the largest ones."""
        names = {"top_k"} if self.filters is None else self.filters.processors.keys()
        return "top_k" in names or ("min_p" in names and "top_p" not in names)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.check_last()
        filters = (
            {"temperature": 0.0, "seed": 0} if self.filters is None else self.filters.options()
        )
        options: dict[str, Any] = {}
        if filters is None:
            scores = _through([*self.penalties, self.filters], input_ids, scores)
        else:
            options = filters | _penalties.options_for(self.penalties, input_ids, scores.shape[-1])
        found = self.decoder.head_for(scores) if self.decoder else None
        try:
            tokens = (
                found[0].sample(found[1], **options) if found else sample(scores, **options)
            ).token
        except ValueError:
            if self.filters is not None:
                raise
            # An argmax takes rows that cannot be sampled, such as those with NaN.
            tokens = _through(self.penalties, input_ids, scores).argmax(-1)
        if self.decoder:
            self.decoder.end_step(input_ids.shape[-1] + 1)
        if self.shows_scores:
            scores = filter_logits(scores, **options)
        # Deferred scores would be made by being handed on.
        shown = torch.empty(0) if self.decoder else scores
        self.last = drawn = shown.as_subclass(_Drawn)
        drawn.tokens = tokens
        counts["softlane"] += 1
        return drawn

    def check_last(self) -> None:
        """Raises if the loop has not taken the last draw, and so has decoded greedily."""
        if self.last is not None and self.last.tokens is not None:
            raise RuntimeError(
                f"generate: transformers {transformers.__version__} does not take softlane's "
                "tokens; patch the model without sampling=True"
            )


def _with_fused_filters(processors: Any) -> list[Any]:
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
    return result


def _fused_processors(
    model: Any, input_ids: Tensor, processors: Any, config: Any
) -> list[Any] | None:
    """Returns a list that ends in a _Draw, or None for greedy decoding that has nothing to gain."""
    shows_scores = bool(config.return_dict_in_generate and config.output_scores)
    others, filters = list(processors), None
    if config.do_sample:
        others = _with_fused_filters(others)
        filters = others.pop() if others and isinstance(others[-1], _Filter) else _Filter()
    draw = _Draw(_penalties.take_last(others), filters, shows_scores)
    shows_logits = config.return_dict_in_generate and config.output_logits
    if (
        input_ids.is_cpu
        and draw.needs_few_logits()
        and not (others or shows_scores or shows_logits)
    ):
        layer = _decoding.layer_to_screen(model, len(input_ids))
        if layer is not None:
            draw.decoder = _decoding.Decoder(model, layer, config.max_length)
    return [*others, draw] if config.do_sample or draw.decoder else None


def members_for(base: Any) -> dict[str, Any]:
    """Returns what a subclass of `base` needs to sample with softlane."""

    @functools.wraps(base._sample)
    def fused(self: Any, input_ids: Tensor, *arguments: Any, **options: Any) -> Any:
        config: Any = options.get("generation_config")
        stock = functools.partial(base._sample, self, input_ids, *arguments, **options)
        if not self._softlane_choices[2]:
            return stock()
        reason = None
        if base._sample is not transformers.GenerationMixin._sample or config is None:
            reason = "it has a decoding loop of its own"
        elif not is_supported(input_ids.new_empty(0, dtype=torch.float32), "sampling"):
            reason = f"softlane cannot use {input_ids.device}"
        if reason is not None:
            if config is None or config.do_sample:
                count_unfused(habits_of(self), reason, "sampling")
            return stock()
        processors = _fused_processors(self, input_ids, options["logits_processor"], config)
        if processors is None:
            return stock()
        draw, greedy = processors[-1], copy.copy(config)
        greedy.do_sample = False
        with draw.decoder or contextlib.nullcontext():
            output = stock(
                logits_processor=transformers.LogitsProcessorList(processors),
                generation_config=greedy,
            )
        draw.check_last()
        if draw.shows_scores:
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
