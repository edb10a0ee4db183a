"""Measures cases, in a process that is held to one number of threads."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks import contenders, reference, timing
from benchmarks.cases import DTYPES, Case

# Errors are taken over the first rows of a result, up to about this many elements.
CHECKED_ELEMENTS = 1 << 20


@dataclass
class Result:
    """The seconds and the largest error of each contender on one case."""

    case: Case
    call: dict[str, float] = field(default_factory=dict)
    kernel: dict[str, float] = field(default_factory=dict)
    ulp: dict[str, float] = field(default_factory=dict)
    # Contenders that were not timed, because their output was wrong.
    wrong: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Returns plain data."""
        return asdict(self)


_loaded: dict[str, contenders.Contender] = {}


def start(names: list[str], threads: int) -> dict[str, str]:
    """Holds this process to `threads` CPUs, loads the contenders, and returns their versions."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    os.environ["OMP_NUM_THREADS"] = str(threads)
    versions = {}
    for name in names:
        try:
            _loaded[name] = contenders.load(name)
            versions[name] = _loaded[name].version()
        except ImportError as error:
            versions[name] = f"NOT MEASURED: {error}"
    return versions


def measure(case: Case, rounds: int) -> Result:
    """Checks each contender's output, then times those that are right."""
    arguments = case.arguments()
    head = max(1, CHECKED_ELEMENTS * case.shape[0] // arguments[0].size)
    exact, size = reference.expected(case.op, tuple(a[:head] for a in arguments), case.rows)
    padded = tuple(map(case.padded, arguments))
    result = Result(case)
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    for name, contender in _loaded.items():
        entry = contender.prepare(case, padded if name in contenders.TAKE_STRIDES else arguments)
        if entry is None:
            continue
        ways = {k: f for k, f in (("call", entry.call), ("kernel", entry.kernel)) if f is not None}
        if name != "copy":
            checks = [
                reference.errors(entry.to_numpy(way()[:head]), exact, size, DTYPES[case.dtype])
                for way in ways.values()
            ]
            if not all(is_right for _, is_right in checks):
                result.wrong.append(name)
                continue
            result.ulp[name] = max(ulp for ulp, _ in checks)
        calls.update({(name, figure): way for figure, way in ways.items()})
    if "softlane" in result.wrong:
        raise RuntimeError(f"softlane's output is wrong for {case}")
    medians = timing.median_seconds(calls, rounds, case.threads, owner=lambda key: key[0])
    for (name, figure), seconds in medians.items():
        getattr(result, figure)[name] = seconds
    return result
