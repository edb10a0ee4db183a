"""Times `sample` beside transformers' and llama.cpp's samplers, and `top_logprobs` beside PyTorch.

LLAMA_LIBRARY names llama.cpp's library. Its sampler takes one row on one thread, and its time
includes filling the array of candidates, which it sorts and so needs anew for every token.
"""

import argparse
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import softlane as sl
import softlane.torch as st
from benchmarks.timing import median_seconds

SETTINGS: dict[str, dict[str, Any]] = {
    "no filter": {},
    "top-k 50": {"top_k": 50},
    "top-p 0.9": {"top_p": 0.9},
    "min-p 0.05": {"min_p": 0.05},
}
TEMPERATURE = 0.8
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def llama_sampler(path: str, logits: Any, options: dict[str, Any]) -> Callable[[], Any]:
    """Returns a call that draws a token for each row with a chain of llama.cpp's samplers."""
    library = ctypes.CDLL(path)

    def new(name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(library, f"llama_sampler_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    chain = new("chain_init", ctypes.c_bool(True))
    links = [new("init_temp", ctypes.c_float(TEMPERATURE))]
    for name, value in options.items():
        given = (value,) if name == "top_k" else (ctypes.c_float(value), ctypes.c_size_t(1))
        links.append(new(f"init_{name}", *given))
    for link in (*links, new("init_dist", 0)):
        library.llama_sampler_chain_add(chain, link)
    classes = logits.shape[1]
    fresh = np.zeros((*logits.shape, 3), np.float32)
    fresh.view(np.int32)[..., 0], fresh[..., 1] = np.arange(classes), logits.numpy()
    room = fresh[0].copy()

    def draw() -> Any:
        tokens = []
        for row in fresh:
            room[:] = row
            candidates = _Candidates(room.ctypes.data, classes, -1, False)
            library.llama_sampler_apply(chain, ctypes.byref(candidates))
            tokens.append(
                ctypes.c_int32.from_address(candidates.data + 12 * candidates.selected).value
            )
        return torch.tensor(tokens)

    return draw


def samplers(logits: Any, options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """Returns each contender's call, after checking that its tokens are among those kept."""
    own = {"temperature": TEMPERATURE, **options}
    processors = transformers.LogitsProcessorList(WARPERS[k](v) for k, v in own.items())
    calls: dict[str, Callable[[], Any]] = {
        "softlane": lambda: st.sample(logits, **own).token,
        "transformers": lambda: processors(None, logits).softmax(-1).multinomial(1)[:, 0],
    }
    if path := os.environ.get("LLAMA_LIBRARY"):
        calls["llama.cpp"] = llama_sampler(path, logits, options)
    kept = processors(None, logits).isfinite()
    for name, call in calls.items():
        if not kept.gather(1, call()[:, None]).all():
            raise SystemExit(f"{name} draws a token that the filters drop")
    return calls


def ordinary_logits(rows: int, classes: int) -> Any:
    """Normal, with a deviation of 3, as in the other benchmarks."""
    return 3 * torch.randn(rows, classes)


def awkward_rows(classes: int) -> dict[str, Any]:
    """Rows on which a selection might be slow."""
    row = ordinary_logits(1, classes)
    return {
        "ordinary": row,
        "flat": row / 3000,
        "constant": row * 0,
        "tied": row.bfloat16().float(),
        "ascending": row.sort().values,
        "descending": row.sort(descending=True).values,
    }


def show(title: str, calls: dict[str, Callable[[], Any]], rounds: int, threads: int) -> None:
    """Prints softlane's time, and its speed over each other's."""
    seconds = median_seconds(calls, rounds, threads)
    own = seconds.pop("softlane")
    ratios = "  ".join(f"{other / own:6.1f}x {name}" for name, other in seconds.items())
    print(f"{title:34} {own * 1e6:8.1f} us  {ratios}", flush=True)


def main() -> None:
    """Prints a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[32000, 151936, 262144])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=sl.get_num_threads())
    flags = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(flags.threads)
    sl.set_num_threads(flags.threads)
    for classes in flags.classes:
        for rows in flags.rows:
            logits = ordinary_logits(rows, classes)
            cases = {name: samplers(logits, options) for name, options in SETTINGS.items()}
            cases["top_logprobs 20"] = {
                "softlane": functools.partial(st.top_logprobs, logits, 20),
                "pytorch": functools.partial(lambda x: x.log_softmax(-1).topk(20), logits),
            }
            for name, calls in cases.items():
                show(f"{rows} x {classes}, {name}", calls, flags.rounds, flags.threads)
        for name, options in SETTINGS.items():
            calls = {
                kind: functools.partial(st.sample, row, temperature=TEMPERATURE, **options)
                for kind, row in awkward_rows(classes).items()
            }
            seconds = median_seconds(calls, flags.rounds, 1)
            worst = max(seconds, key=seconds.__getitem__)
            ratio = seconds[worst] / seconds["ordinary"]
            print(
                f"1 x {classes}, {name}: the slowest row is {worst}, at {ratio:.1f} times the time"
            )


if __name__ == "__main__":
    main()
