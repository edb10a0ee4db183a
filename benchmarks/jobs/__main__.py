"""Times whole jobs without softlane and with it, in turns, and draws the chart."""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.heads import in_new_process, peak_bytes
from benchmarks.jobs import Pair, general, language
from benchmarks.timing import Gain, gain_of

_LANGUAGE: dict[str, Callable[..., Pair]] = {
    "Generation, small Qwen3": partial(language.generation, "qwen3"),
    "Generation, SmolLM2-135M": partial(language.generation, "pretrained"),
    "Fine-tuning, small Llama": partial(language.fine_tuning, "llama"),
    "Fine-tuning, SmolLM2-135M": partial(language.fine_tuning, "pretrained"),
    "Fine-tuning, GPT-2": partial(language.fine_tuning, "gpt2"),
    "Fine-tuning, Gemma-3-270M's shape": partial(language.fine_tuning, "gemma"),
    "TRL SFT, small Llama": partial(language.trl_training, "SFT", "llama"),
    "TRL SFT, SmolLM2-135M": partial(language.trl_training, "SFT", "pretrained"),
    "TRL DPO, small Llama": partial(language.trl_training, "DPO", "llama"),
    "TRL distillation, small Llama": partial(language.distillation, "llama"),
    "TRL distillation, loss alone": partial(language.distillation, "llama", with_models=False),
}
JOBS: dict[str, Callable[[bool], Pair]] = {
    **{
        f"{name}, {dtype}": partial(job, getattr(torch, dtype))
        for name, job in _LANGUAGE.items()
        for dtype in ("bfloat16", "float32")
    },
    "Sinkhorn, 2000 points": general.transport,
    "Two-tower recommender": general.recommender,
    "Segmentation, 150 classes": general.segmentation,
    "ResNet-18": general.resnet,
}


def measure(name: str, is_small: bool, rounds: int) -> tuple[Gain, int, int]:
    """Returns a job's gain, and its peak bytes without softlane and with it."""
    torch.manual_seed(0)
    stock, own = JOBS[name](is_small)
    # A process's peak only rises, so the side that needs less goes first.
    own_peak = (own(), own(), peak_bytes())[-1]
    return gain_of(stock, own, rounds), peak_bytes(), own_peak


def draw(ratios: dict[str, float], path: Path) -> None:
    """Writes a chart with a bar for each job."""
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure(figsize=(8, 1 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [ratios[name] - 1 for name in names], left=1)
    for row, name in enumerate(names):
        axes.text(1.02 * max(ratios[name], 1), row, f"{ratios[name]:.2f}x", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.9, 1.4 * max(ratios.values()))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(
        f"Speed of the whole job with softlane, on {torch.get_num_threads()} CPU threads"
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    """Prints a row for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the jobs' names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--small", action="store_true", help="only to see that each job runs")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    flags = parser.parse_args()
    ratios = {}
    for name in (name for name in JOBS if any(part in name for part in flags.only)):
        arguments = name, flags.small, flags.rounds
        # Each has a process, as the heap that one job leaves behind makes the next one faster.
        fields, *peaks = measure(*arguments) if flags.small else in_new_process(measure, *arguments)
        gain = Gain(*fields)
        ratios[name] = statistics.median(gain.ratios)
        print(
            f"{name:44} {gain}   peak {peaks[0] / 1e9:.2f} -> {peaks[1] / 1e9:.2f} GB", flush=True
        )
    flags.output.mkdir(parents=True, exist_ok=True)
    (flags.output / "jobs.json").write_text(json.dumps(ratios, indent=1))
    draw(ratios, flags.output / "jobs.png")


if __name__ == "__main__":
    main()
