"""Times contenders in turns, so that a noisy machine affects them alike."""

import statistics
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# Shorter calls are repeated until a turn lasts this long.
TURN_SECONDS = 2e-3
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


def median_seconds(
    calls: dict[Key, Callable[[], object]],
    rounds: int,
    threads: int,
    prepare: Callable[[Key], object] = lambda _key: None,
) -> dict[Key, float]:
    """Returns the median time of each call over `rounds` turns. `prepare` runs before each turn."""
    estimates = {}
    for key, call in calls.items():
        prepare(key)
        estimates[key] = _seconds(call, 1)
        if estimates[key] < WARM_UP_SECONDS:
            estimates[key] = min(_seconds(call, 1) for _ in range(5))
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            prepare(key)
            if threads > 1:
                _wait_for_idle_threads()
            if estimates[key] < WARM_UP_SECONDS:
                call()
            times[key].append(_seconds(call, max(1, int(TURN_SECONDS / estimates[key]))))
    return {key: statistics.median(values) for key, values in times.items()}
