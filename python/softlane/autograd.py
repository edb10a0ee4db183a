"""Gradients."""

from collections.abc import Sequence
from typing import Any

from softlane import _native
from softlane._native import Tensor
from softlane._tensor.modes import Mode

__all__ = ["grad", "is_grad_enabled", "no_grad"]


def is_grad_enabled() -> bool:
    """Returns whether this thread's operations are recorded."""
    return _native.is_grad_enabled()


class no_grad(Mode):
    """In its `with` block or function, results need no gradient and leaves may be changed."""

    def __new__(cls, function: Any = None) -> Any:
        """Lets it decorate without parentheses too."""
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self) -> None:
        """Takes effect on entry."""
        super().__init__(False)

    def _swap(self, value: bool) -> bool:
        previous = _native.is_grad_enabled()
        _native.set_grad_enabled(value)
        return previous


class inference_mode(no_grad):
    """The same as `no_grad`, as tensors have no further bookkeeping to save. False turns it off."""

    def __new__(cls, mode: Any = True) -> Any:
        """Lets it decorate without parentheses too."""
        return cls()(mode) if callable(mode) else object.__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        """Takes effect on entry."""
        Mode.__init__(self, not mode)


def grad(
    outputs: Tensor,
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | None = None,
    retain_graph: bool | None = None,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """Returns the gradient of one tensor with respect to each input, and changes no `.grad`.

    An input that the tensor does not depend on is an error, or with `allow_unused` gives None.
    """
    wanted = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    results = tuple(_native.grad(outputs, wanted, grad_outputs, bool(retain_graph)))
    for i, result in enumerate(results):
        if result is None and not allow_unused:
            raise RuntimeError(
                f"grad: inputs[{i}] was not used; pass allow_unused=True to get None"
            )
    return results
