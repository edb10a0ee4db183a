"""Times decoding at batch 1: from a hidden state to a token, and whole calls of `generate`."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import softlane.torch
from benchmarks.jobs.language import NAMES, PRETRAINED, model_of
from benchmarks.timing import gain_of
from softlane.transformers import patch

_MODELS = ["smol", "gpt2", "gemma", "whisper"]
_TEXT = "Once upon a time, in a small village by the sea, there lived an old fisherman and his cat."


def _report(title: str, calls: dict[str, Callable[[], Any]], rounds: int) -> None:
    print(f"{title:58} {gain_of(calls['stock'], calls['own'], rounds)}", flush=True)


def time_head(title: str, weight: Tensor, states: Tensor, rounds: int, cache_bytes: int) -> None:
    """A turn takes every state, through so many copies of the weight that none stays in cache."""
    weights = [weight.clone() for _ in range(cache_bytes // weight.numel() + 1)]
    heads = [softlane.torch.DecodingHead(own) for own in weights]

    def stock(i: int, hidden: Tensor, k: int) -> Tensor:
        logits = torch.nn.functional.linear(hidden, weights[i]).float()
        if k == 1:
            return logits.argmax(-1)
        values, indices = logits.topk(k)
        return indices.gather(-1, values.softmax(-1).multinomial(1))

    def own(i: int, hidden: Tensor, k: int) -> Tensor:
        return heads[i].sample(hidden, temperature=float(k > 1), top_k=k).token

    def turn(step: Any, k: int) -> list[Tensor]:
        return [step(i % len(heads), hidden[None], k) for i, hidden in enumerate(states)]

    for k, name in ((1, "greedy"), (50, "top 50")):
        calls: Any = {"stock": partial(turn, stock, k), "own": partial(turn, own, k)}
        _report(f"{len(states)} tokens, {title}, {name}", calls, rounds)


def time_generate(title: str, model: Any, inputs: dict[str, Any], tokens: int, rounds: int) -> None:
    """Both models have the same parameters."""
    shared = {id(tensor): tensor for tensor in model.parameters()}
    models = {"stock": model, "own": patch(copy.deepcopy(model, shared), sampling=True)}
    options = inputs | {"min_new_tokens": tokens, "max_new_tokens": tokens}
    _report(
        f"generate, {tokens} tokens, {title}",
        {name: partial(own.generate, **options) for name, own in models.items()},
        rounds,
    )


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    """Prints PyTorch's time and softlane's for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument(
        "--models",
        nargs="+",
        default=_MODELS,
        choices=_MODELS,
    )
    parser.add_argument("--tokens", type=int, nargs="*", default=[64, 1], help="for `generate`")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--small", action="store_true", help="only to see that each case runs")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for kind in flags.models:
        for name in flags.dtypes:
            dtype, title = getattr(torch, name), f"{kind}, {name}"
            if kind == "whisper":
                model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
                    "openai/whisper-tiny", dtype=dtype
                )
                inputs = {"input_features": torch.randn(1, 80, 3000).to(dtype), "language": "en"}
            else:
                model = model_of(
                    "pretrained" if kind == "smol" else kind, flags.small, dtype
                ).eval()
                tokens = transformers.AutoTokenizer.from_pretrained(
                    PRETRAINED if flags.small else NAMES.get(kind, PRETRAINED)
                )(_TEXT, return_tensors="pt").input_ids
                inputs = {"input_ids": tokens[:, :12] % model.config.vocab_size}
                states = model.base_model(**inputs).last_hidden_state[0]
                time_head(
                    title,
                    model.lm_head.weight,
                    states,
                    flags.rounds,
                    0 if flags.small else 150 << 20,
                )
            for count in flags.tokens:
                time_generate(title, model, inputs, count, flags.rounds)


if __name__ == "__main__":
    main()
