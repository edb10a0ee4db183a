"""Whole jobs, each as it runs without softlane and with it.

A job is a function of `is_small` that returns the two as calls. Small jobs are for the tests.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Pair: TypeAlias = tuple[Callable[[], Any], Callable[[], Any]]


def under(enable: Callable[[], Any], step: Callable[[], Any]) -> Pair:
    """Returns a step as it is, and inside `with enable():`."""

    def enabled() -> Any:
        with enable():
            return step()

    return step, enabled


def training_step(model: Any, loss: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a forward pass, a backward pass and a step of AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(*arguments: Any) -> Any:
        value = loss(*arguments)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step
