"""Times a layer that defers its logits, and weighs the scoring of text on a patched model."""

import argparse
import copy
from typing import Any

import torch
from torch.nn import functional

import softlane.torch as st
from benchmarks.heads import in_new_process, peak_bytes
from benchmarks.timing import median_seconds


def time_steps(tokens: int, features: int, classes: int, rounds: int) -> None:
    """Prints the time of a step on the layer alone, over that of the best other way."""
    stock = torch.nn.Linear(features, classes, bias=False)
    layer, reading = (st.defer_logits(copy.deepcopy(stock)) for _ in range(2))
    hidden, labels = (
        torch.randn(tokens, features, requires_grad=True),
        torch.randint(classes, (tokens,)),
    )

    def step(own: Any, reads: bool) -> None:
        logits = own(hidden)
        torch.autograd.grad(functional.cross_entropy(logits, labels), (hidden, own.weight))
        if reads:
            logits.argmax(-1)

    def by_hand() -> None:
        loss = st.linear_cross_entropy(hidden, stock.weight, labels)
        torch.autograd.grad(loss, (hidden, stock.weight))

    for title, calls in {
        "A fused step, over linear_cross_entropy": (lambda: step(layer, False), by_hand),
        "A step that reads its logits, over stock": (
            lambda: step(reading, True),
            lambda: step(stock, True),
        ),
    }.items():
        own, other = median_seconds(dict(enumerate(calls)), rounds, 1).values()
        print(f"{title:42} {own / other:.3f}x the time")


def scoring_bytes(name: str, is_patched: bool) -> int:
    """Returns how far scoring 2,048 tokens raises the peak memory over the model's body alone."""
    import transformers  # noqa: PLC0415 - only this needs it

    from softlane.transformers import patch  # noqa: PLC0415

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.randint(model.config.vocab_size, (4, 513))
    with torch.no_grad():
        model.model(tokens[:, :-1], use_cache=False)
        before = peak_bytes()
        logits = (patch(model) if is_patched else model)(tokens[:, :-1], use_cache=False).logits
        logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
    return peak_bytes() - before


def main() -> None:
    """Prints a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", type=int, nargs=3, default=[512, 576, 49152], metavar="N")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or empty for none"
    )
    flags = parser.parse_args()
    tokens, features, classes = flags.head
    time_steps(tokens, features, classes, flags.rounds)
    for is_patched in (False, True) if flags.model else ():
        megabytes = in_new_process(scoring_bytes, flags.model, is_patched) / 1e6
        print(f"Memory for scoring, patched={is_patched}: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
