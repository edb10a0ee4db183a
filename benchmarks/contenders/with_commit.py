"""softlane at another commit, which scripts/other_commit.py has built."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.cases import Array, Case
from benchmarks.contenders import Entry, with_softlane

_FOLDER = os.environ.get("SOFTLANE_OTHER_COMMIT")


def _take_modules() -> dict[str, Any]:
    names = [name for name in sys.modules if name.partition(".")[0] == "softlane"]
    return {name: sys.modules.pop(name) for name in names}


def _import_from(folder: str) -> Any:
    """Returns the package in that folder. This checkout's remains the one that is imported."""
    own = _take_modules()
    sys.path.insert(0, folder)
    try:
        return importlib.import_module("softlane")
    finally:
        sys.path.remove(folder)
        _take_modules()
        sys.modules.update(own)


if not _FOLDER:
    raise ImportError("no other commit has been built; make bench does that")
_package = _import_from(_FOLDER)


def version() -> str:
    """Returns the commit."""
    return Path(str(_FOLDER)).parent.name


def prepare(case: Case, arguments: tuple[Array, ...]) -> Entry:
    """Returns the calls for one case."""
    return with_softlane.prepare(case, arguments, _package)
