"""The chart: each case's speed-up as a dot, and each op's geometric mean as a bar."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result
from benchmarks.report import geometric_mean, over_best_peer, over_pytorch


def draw(results: list[Result], title: str, path: Path) -> None:
    """Writes the chart of the ordinary input to `path`."""
    results = [r for r in results if r.case.inputs == "normal"]
    ops = list(dict.fromkeys(r.case.op for r in results))
    dtypes = list(dict.fromkeys(r.case.dtype for r in results))
    figure = Figure(figsize=(10, 1.6 + 0.45 * len(ops)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    ratios = {"PyTorch eager": over_pytorch, "the best peer": over_best_peer}
    for axes, (name, ratio) in zip(panels, ratios.items(), strict=True):
        for k, dtype in enumerate(dtypes):
            for i, op in enumerate(ops):
                group = [r for r in results if (r.case.op, r.case.dtype) == (op, dtype)]
                y, mean = i + 0.36 * (k - (len(dtypes) - 1) / 2), geometric_mean(group, ratio)
                label = dtype if i == 0 else None
                axes.barh(y, mean - 1, 0.32, left=1, color=f"C{k}", alpha=0.45, label=label)
                axes.plot([ratio(r) for r in group], [y] * len(group), ".", color=f"C{k}", ms=4)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_xlabel(f"softlane's speed over {name}")
        axes.set_yticks(range(len(ops)), ops)
    panels[0].invert_yaxis()
    panels[1].legend(title="dots: cases\nbars: geometric means")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
