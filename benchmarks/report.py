"""The table and its summary. A ratio above 1 means that softlane is faster."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace

from benchmarks.cases import Case
from benchmarks.contenders import PEERS
from benchmarks.measure import Result

Ratio = Callable[[Result], float]

BEYOND_CACHE = 64e6

HEADER = (
    f"{'':50}|{'call':^44}|{'kernel':^44}| largest error\n"
    f"{'op':21}{'shape':13}{'dtype':9}{'input':7}|"
    f"{'time':>10}{'PyTorch':>9}{'best peer':>11}{'':14}|"
    f"{'GB/s':>7}{'PyTorch':>9}{'best peer':>11}{'copy':>8}{'commit':>8} | in ULP"
)


def _speedup(seconds: dict[str, float], others: Iterable[str]) -> float:
    best = min((seconds[name] for name in others if name in seconds), default=math.nan)
    return best / seconds["softlane"]


def over_pytorch(result: Result) -> float:
    """PyTorch eager's call time over softlane's."""
    return _speedup(result.call, ["pytorch"])


def over_best_peer(result: Result) -> float:
    """The best peer's call time over softlane's."""
    return _speedup(result.call, PEERS)


def kernel_over_pytorch(result: Result) -> float:
    """The same into an existing buffer."""
    return _speedup(result.kernel, ["pytorch"])


def kernel_over_best_peer(result: Result) -> float:
    """The same into an existing buffer, which XNNPACK has too."""
    return _speedup(result.kernel, PEERS)


def over_commit(result: Result) -> float:
    """The other commit's kernel time over this checkout's."""
    return _speedup(result.kernel, ["commit"])


def geometric_mean(results: Iterable[Result], ratio: Ratio) -> float:
    """Over the ordinary input alone, so that slow peers on the others do not flatter it."""
    values = [ratio(r) for r in results if r.case.inputs == "normal" and not math.isnan(ratio(r))]
    return statistics.geometric_mean(values) if values else math.nan


def _times(ratio: float) -> str:
    return "-" if math.isnan(ratio) else f"{ratio:.2f}x"


def _name(result: Result) -> str:
    case = result.case
    return f"{case.op:21}{case.shape_name:13}{case.dtype:9}{case.inputs:7}"


def row(result: Result) -> str:
    """Returns one line of the table."""
    call, kernel = result.call, result.kernel
    seconds = call["softlane"]
    time = f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
    best = min((name for name in PEERS if name in call), key=call.__getitem__, default="")
    errors = [f"{name} {ulp:.3g}" for name, ulp in result.ulp.items()]
    return (
        f"{_name(result)}|{time:>10}{_times(over_pytorch(result)):>9}"
        f"{_times(over_best_peer(result)):>11} {best:13}|"
        f"{result.case.bytes_moved / kernel['softlane'] / 1e9:7.1f}"
        f"{_times(kernel_over_pytorch(result)):>9}{_times(kernel_over_best_peer(result)):>11}"
        f"{_times(_speedup(kernel, ['copy'])):>8}{_times(over_commit(result)):>8} | "
        + ", ".join(errors + [f"{name} WRONG" for name in result.wrong])
    )


def summary(results: list[Result]) -> str:
    """Returns the geometric means of the call figure, and the worst cases."""
    columns = list(dict.fromkeys((r.case.dtype, r.case.threads) for r in results))
    lines = [
        "Geometric mean of the call figure: over PyTorch eager / over the best peer",
        f"{'':22}" + "".join(f"{f'{dtype}, {n} thr':>20}" for dtype, n in columns) + f"{'all':>20}",
    ]
    for op in [*dict.fromkeys(r.case.op for r in results), "all"]:
        of_op = [r for r in results if op in (r.case.op, "all")]
        groups = [[r for r in of_op if (r.case.dtype, r.case.threads) == c] for c in columns]
        cells = [
            " / ".join(
                _times(geometric_mean(group, ratio)) for ratio in (over_pytorch, over_best_peer)
            )
            for group in [*groups, of_op]
        ]
        lines.append(f"{op:22}" + "".join(f"{cell:>20}" for cell in cells))
    others = {
        "PyTorch eager": over_pytorch,
        "the best peer": over_best_peer,
        "PyTorch's kernels": kernel_over_pytorch,
        "the best peer's kernels": kernel_over_best_peer,
        "the other commit's kernels": over_commit,
    }
    for title, ratio in others.items():
        if measured := [r for r in results if not math.isnan(ratio(r))]:
            worst = min(measured, key=ratio)
            lines.append(
                f"Against {title}: {_times(geometric_mean(measured, ratio))}; "
                f"{sum(ratio(r) < 1 for r in measured)} of {len(measured)} cases "
                f"lost; the worst is {_times(ratio(worst))}, "
                f"{' '.join(_name(worst).split())}, {worst.case.threads} thr"
            )
    return "\n".join(lines + _against_itself(results))


def _tenths(case: Case) -> list[Case]:
    """Returns the same case with a tenth of the rows, and with a tenth of the width."""
    shape = case.shape
    return [
        replace(case, shape=(*shape[:d], shape[d] // 10, *shape[d + 1 :]))
        for d in (0, 1)
        if shape[d] % 10 == 0
    ]


def _against_itself(results: list[Result]) -> list[str]:
    """Returns the worst of the ratios that need no peer, by the kernel figure."""
    seconds = {r.case: r.kernel["softlane"] for r in results}
    times: dict[str, list[tuple[float, Result]]] = {}
    for r in results:
        own, usual = r.kernel["softlane"], seconds.get(replace(r.case, inputs="normal"))
        if "copy" in r.kernel and r.case.bytes_moved >= BEYOND_CACHE:
            times.setdefault("Large inputs, a copy's", []).append((own / r.kernel["copy"], r))
        if r.case.inputs != "normal" and usual is not None:
            times.setdefault("Masked, spread or offset logits, ordinary ones'", []).append(
                (own / usual, r)
            )
        for smaller in _tenths(r.case):
            if smaller in seconds and smaller.bytes_moved >= BEYOND_CACHE:
                times.setdefault("Ten times the size, the smaller one's", []).append(
                    (own / seconds[smaller], r)
                )
    lines = []
    for title, found in times.items():
        ratio, worst = max(found, key=lambda pair: pair[0])
        lines.append(
            f"{title} time: {_times(statistics.geometric_mean(x for x, _ in found))}; the worst is "
            f"{_times(ratio)}, {' '.join(_name(worst).split())}, {worst.case.threads} thr"
        )
    return lines
