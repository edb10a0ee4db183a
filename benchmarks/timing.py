"""Times contenders in turns, so that a noisy machine affects them alike."""

import statistics
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

# Shorter calls are repeated until a turn lasts this long.
TURN_SECONDS = 2e-3
# A turn is timed in laps of at least this, and their median counts: a host may stop a virtual CPU
# for milliseconds.
LAP_SECONDS = 50e-6
# Shorter calls get an untimed one first, which wakes their threads and refills the caches.
WARM_UP_SECONDS = 20e-3


def _wait_for_idle_threads() -> None:
    """Returns when the last contender's threads have stopped spinning, or after a second."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(5e-3)
        if time.process_time() - before < 1e-3:
            return


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def seconds_of_turns(
    calls: dict[Key, Callable[[], object]],
    rounds: int,
    threads: int,
    prepare: Callable[[Key], object] = lambda _key: None,
    owner: Callable[[Key], Hashable] = lambda key: key,
) -> dict[Key, list[float]]:
    """Returns the time of each call in each of `rounds` turns.

    `prepare` runs before each turn. Calls with the same `owner` share their threads.
    """
    estimates = {}
    for key, call in calls.items():
        prepare(key)
        estimates[key] = _seconds(call, 1)
        if estimates[key] < WARM_UP_SECONDS:
            estimates[key] = min(_seconds(call, 1) for _ in range(5))
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        last_owner = None
        for key, call in calls.items():
            prepare(key)
            if threads > 1 and owner(key) != last_owner:
                _wait_for_idle_threads()
            last_owner = owner(key)
            if estimates[key] < WARM_UP_SECONDS:
                call()
            repeats = max(1, int(LAP_SECONDS / estimates[key]))
            laps = max(1, int(TURN_SECONDS / estimates[key] / repeats))
            times[key].append(statistics.median(_seconds(call, repeats) for _ in range(laps)))
    return times


def median_seconds(
    calls: dict[Key, Callable[[], object]], *arguments: Any, **options: Any
) -> dict[Key, float]:
    """Returns the median of each call's `seconds_of_turns`."""
    times = seconds_of_turns(calls, *arguments, **options)
    return {key: statistics.median(values) for key, values in times.items()}


class Gain(NamedTuple):
    """A job's median seconds without softlane and with it, and the ratio in each round."""

    before: float
    after: float
    ratios: list[float]

    def __str__(self) -> str:
        return (
            f"{self.before * 1e3:8.1f} -> {self.after * 1e3:7.1f} ms "
            f"{statistics.median(self.ratios):5.2f}x "
            f"({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        )


def gain_of(stock: Callable[[], object], own: Callable[[], object], rounds: int) -> Gain:
    """Times the two in turns, after a call of each that is not counted."""
    before, after = seconds_of_turns({"stock": stock, "own": own}, rounds, 1).values()
    ratios = [a / b for a, b in zip(before, after, strict=True)]
    return Gain(statistics.median(before), statistics.median(after), ratios)
