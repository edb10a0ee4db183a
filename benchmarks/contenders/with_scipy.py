"""SciPy, which has the forward ops only, in NumPy's own dtypes, on one thread."""

import scipy
import scipy.special

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry


def version() -> str:
    """Returns the library's version."""
    return str(scipy.__version__)


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry | None:
    """Returns the calls for one case."""
    function = getattr(scipy.special, case.op, None)
    if function is None or case.dtype != "float32" or case.threads > 1:
        return None
    return Entry(lambda: function(arguments[0], 1))
