"""softlane's array functions."""

from typing import Any

import softlane
from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry


def version() -> str:
    """Returns the library's version."""
    return softlane.__version__


def prepare(case: Case, arguments: tuple[Array, ...], sl: Any = softlane) -> Entry:
    """Returns the calls for one case. `sl` is the package."""
    sl.set_num_threads(case.threads)
    x, second = arguments[0], arguments[-1]
    if case.op == "logsumexp":
        return Entry(lambda: sl.logsumexp(x, 1), lambda: sl.logsumexp(x, 1))
    if case.op.startswith("cross_entropy"):
        loss = sl.cross_entropy_with_grad
        # Like the peers, it writes into a buffer that it has allocated itself.
        out = loss(x, second)[1]
        return Entry(lambda: loss(x, second)[1], lambda: loss(x, second, out=out)[1])
    op = getattr(sl, case.op)
    out = op(*arguments, 1)
    if len(arguments) == 2:
        return Entry(lambda: op(x, second, 1), lambda: op(x, second, 1, out=out))
    return Entry(lambda: op(x, 1), lambda: op(x, 1, out=out))
