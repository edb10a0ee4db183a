"""Generates text with transformers, first as it is and then with softlane's decoding."""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

from softlane.transformers import patch


class Progress:
    """A streamer for `generate` that keeps a line of progress, and the speed."""

    def __init__(self, title: str, steps: int) -> None:
        self.title, self.steps = title, steps
        self.step, self.start, self.tokens_per_second = -1, time.perf_counter(), 0.0

    def put(self, tokens: Any) -> None:
        """Takes the prompts, and after them each step's tokens."""
        self.step += 1
        self.tokens_per_second = self.step * len(tokens) / (time.perf_counter() - self.start)
        line = (
            f"{self.title}: step {self.step} of {self.steps}, {self.tokens_per_second:.0f} tokens/s"
        )
        print(line, end="   \r", file=sys.stderr)

    def end(self) -> None:
        """Keeps the last line."""
        print(file=sys.stderr)


def main() -> None:
    """Prints a text and the speed of each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--greedy", action="store_true", help="both runs then give the same text")
    flags = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    prompts = tokenizer([flags.prompt] * flags.batch, return_tensors="pt")
    options: dict[str, Any] = {"do_sample": not flags.greedy, "repetition_penalty": 1.1}
    if not flags.greedy:
        options |= {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
    model.generate(**prompts, **options, max_new_tokens=1)  # This reads the weights in.

    for title in ("transformers", "with softlane"):
        if title == "with softlane":
            patch(model, sampling=True)
        torch.manual_seed(0)
        progress = Progress(title, flags.steps)
        tokens = model.generate(**prompts, **options, max_new_tokens=flags.steps, streamer=progress)
        print(
            f"{title}, {progress.tokens_per_second:.0f} tokens/s: {tokenizer.decode(tokens[0])!r}"
        )


if __name__ == "__main__":
    main()
