"""How often patched models have run fused, and why they have not."""

import warnings
from typing import Any

import torch

from softlane.torch import CallCounts

counts = {"softlane": 0, "pytorch": 0}


def call_counts() -> CallCounts:
    """Returns the losses and the sampling steps that patched models have run fused, and unfused.

    A call of `generate` that softlane leaves alone counts once. Compiled steps are not counted.
    """
    return CallCounts(**counts)


def count_fused() -> None:
    """Counts a step that softlane takes."""
    if not torch.compiler.is_compiling():
        counts["softlane"] += 1


def count_unfused(model: Any, what: str, reason: str) -> None:
    """Counts a step that runs as before. The first of a model's for each reason warns."""
    if torch.compiler.is_compiling():
        return
    counts["pytorch"] += 1
    if reason not in (given := vars(model).setdefault("_softlane_warnings", set())):
        given.add(reason)
        warnings.warn(f"softlane cannot fuse this model's {what}: {reason}", stacklevel=1)
