"""Times the fused head, token_logprobs and causal softmax beside PyTorch, and weighs the head.

With --model, it also fine-tunes a pretrained language model with and without `patch`.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import softlane.torch as st
from benchmarks.timing import median_seconds

Calls = dict[str, Callable[[], Any]]
# Tokens, features and classes.
HEADS = [[2048, 576, 49152], [512, 2048, 128256]]


def head_calls(
    tokens: int,
    features: int,
    classes: int,
    dtype: torch.dtype = torch.float32,
    learns: bool = True,
) -> Calls:
    """Each gives the gradients of the hidden states and of the weight, or else the loss."""
    hidden = torch.randn(tokens, features, dtype=dtype).requires_grad_(learns)
    weight = torch.randn(classes, features, dtype=dtype).mul_(3 / math.sqrt(features))
    operands, labels = (hidden, weight.requires_grad_(learns)), torch.randint(classes, (tokens,))

    def call_of(loss: Callable[..., Any], **options: Any) -> Callable[[], Any]:
        if not learns:
            return lambda: [loss(*operands, labels, **options)]
        return lambda: torch.autograd.grad(loss(*operands, labels, **options), operands)

    calls = {
        "softlane": call_of(st.linear_cross_entropy),
        "pytorch": call_of(lambda x, w, y: functional.cross_entropy(functional.linear(x, w), y)),
        "softlane's loss": call_of(lambda x, w, y: st.cross_entropy(functional.linear(x, w), y)),
    }
    if hasattr(functional, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        calls["chunked"] = call_of(functional.linear_cross_entropy, options=options)
    return calls


def bare_products(tokens: int, features: int, classes: int, models: int = 1) -> Callable[[], Any]:
    """Each model's logits and one's two gradients, in one piece and into memory that is there."""
    hidden, weight = torch.randn(tokens, features), torch.randn(classes, features)
    logits, of_hidden, of_weight = torch.zeros(tokens, classes), hidden.clone(), weight.clone()
    return lambda: (
        [torch.mm(hidden, weight.T, out=logits) for _ in range(models)],
        torch.mm(logits, weight, out=of_hidden),
        torch.mm(logits.T, hidden, out=of_weight),
    )


def token_calls(tokens: int, classes: int) -> Calls:
    """Each gives the labels' log-probabilities, the entropies and the hits."""
    logits, labels = 3 * torch.randn(tokens, classes), torch.randint(classes, (tokens,))

    def usual() -> Any:
        log_p = logits.log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        return log_p.gather(-1, labels[:, None])[:, 0], entropy, logits.argmax(-1) == labels

    return {"softlane": lambda: st.token_logprobs(logits, labels), "pytorch": usual}


def causal_calls(heads: int, length: int) -> Calls:
    """Each gives attention's probabilities."""
    scores = 3 * torch.randn(heads, length, length)
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
    return {
        "softlane": lambda: [st.softmax(scores, -1, causal=True)],
        "pytorch": lambda: [scores.masked_fill(hidden, -math.inf).softmax(-1)],
    }


def compare(title: str, calls: Calls, rounds: int, **unchecked: Callable[[], Any]) -> None:
    """Checks the results against PyTorch's, and prints softlane's speed over each other's."""
    expected = calls["pytorch"]()
    for name, call in calls.items():
        for got, wanted in zip(call(), expected, strict=True):
            # PyTorch rounds logits and log-probabilities of half precision.
            margin = (0.1 if wanted.itemsize == 2 else 1e-3) * wanted.float().abs().max()
            if not (got.float() - wanted.float()).abs().max() <= margin:
                raise SystemExit(f"{title}: the result of {name} is wrong")
    del expected
    seconds = median_seconds(calls | unchecked, rounds, torch.get_num_threads())
    own = seconds.pop("softlane")
    ratios = "  ".join(f"{other / own:5.2f}x {name}" for name, other in seconds.items())
    print(f"{title:36} {own * 1e3:9.2f} ms  {ratios}", flush=True)


def peak_bytes() -> int:
    """Returns the most memory that this process has held."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def added_bytes(calls_for: Callable[..., Calls], name: str, *sizes: int) -> int:
    """Returns how far a call raises the peak memory, less the gradients that it returns."""
    calls_for(*[64] * len(sizes))[name]()
    call = calls_for(*sizes)[name]
    before = peak_bytes()
    gradients = call()
    return peak_bytes() - before - sum(gradient.nbytes for gradient in gradients)


def weigh_head(name: str, *sizes: int) -> int:
    """Returns `added_bytes` for one of the `head_calls`."""
    return added_bytes(head_calls, name, *sizes)


def fine_tune(name: str, is_patched: bool) -> dict[str, Any]:
    """Takes ten steps of AdamW on 2 x 512 tokens of softlane's docs, in the model's own dtype."""
    import transformers  # noqa: PLC0415 - only this needs it

    from softlane.transformers import patch  # noqa: PLC0415

    text = "".join(page.read_text() for page in sorted(Path("docs").glob("*.md")))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    optimizer = torch.optim.AdamW((patch(model) if is_patched else model).parameters(), 1e-5)
    losses, seconds = [], []
    for batch in tokens[0, : 10 * 1024].view(10, 2, 512):
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": sorted(seconds)[5], "bytes": peak_bytes()}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Peak memory cannot be reset, so each measurement has a process."""
    file = Path(function.__code__.co_filename).relative_to(Path(__file__).parents[1])
    module = ".".join(file.with_suffix("").parts)
    code = f"import json, {module} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])


def main() -> None:
    """Prints a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", type=int, nargs=3, action="append", metavar="N")
    parser.add_argument("--logits", type=int, nargs=2, default=[512, 50257], metavar="N")
    parser.add_argument("--attention", type=int, nargs=2, default=[12, 1024], metavar="N")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    torch.manual_seed(0)
    compare(f"token_logprobs {options.logits}", token_calls(*options.logits), options.rounds)
    compare(f"causal softmax {options.attention}", causal_calls(*options.attention), options.rounds)
    shapes = options.head or HEADS
    for shape, dtype in itertools.product(shapes, ("bfloat16", "float32")):
        compare(
            f"head {shape} {dtype}",
            head_calls(shape[0], shape[1], shape[2], getattr(torch, dtype)),
            options.rounds,
        )

    tokens, *rest = shapes[0]
    cases = [(name, tokens) for name in head_calls(1, 1, 1)] + [("softlane", 10 * tokens)]
    for name, count in [] if options.no_memory else cases:
        megabytes = in_new_process(weigh_head, name, count, *rest) / 1e6
        print(f"Memory beyond inputs and gradients, {name}, {count} tokens: {megabytes:.0f} MB")
    if options.model:
        runs = {own: in_new_process(fine_tune, options.model, own) for own in (False, True)}
        for is_patched, run in runs.items():
            print(
                f"patched={is_patched}: {run['seconds']:.2f} s a step, {run['bytes'] / 1e9:.2f} GB"
            )
        pairs = zip(runs[False]["losses"], runs[True]["losses"], strict=True)
        print(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
