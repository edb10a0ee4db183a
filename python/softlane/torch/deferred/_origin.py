"""One call of a layer whose logits are deferred: its weight as it was, and what became of them."""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from softlane.torch import _compat

# The layers' calls whose logits have gone into a fused loss, and those whose loss has run unfused.
counts = {"softlane": 0, "pytorch": 0}
_live: "weakref.WeakSet[Origin]" = weakref.WeakSet()
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def count_unfused(habits: dict[Any, Any], reason: str | None, what: str = "loss") -> None:
    """Counts a step that runs as before. The first for each reason warns, unless that is None."""
    counts["pytorch"] += 1
    if reason is not None and reason not in habits.setdefault("warnings", set()):
        habits["warnings"].add(reason)
        warnings.warn(f"softlane cannot fuse this model's {what}: {reason}", stacklevel=1)


class WithValues(torch.autograd.Function):  # type: ignore[misc]
    """Has the second argument's values, and gives its gradient to the first."""

    @staticmethod
    def forward(_ctx: Any, _history: Tensor, values: Tensor) -> Tensor:
        """Returns the values."""
        return values.detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Any:
        """Returns the gradient."""
        return grad, None


class Origin:
    """`habits` is the layer's memory of its earlier calls.

    It says by grad mode whether their logits were read after their loss, and whether to keep a copy
    of the weight for logits that outlive a change to it.
    """

    def __init__(self, weight: Tensor, habits: dict[Any, Any], is_decoding: bool) -> None:
        self.is_decoding = is_decoding
        self.weight, self.habits, self.mode = weight, habits, torch.is_grad_enabled()
        # This keeps the values if the parameter is given other memory, as by `to`.
        self.values = weight.detach()
        self.state, self.sample = self._state(), self._sample()
        self.is_copy = self.is_scored = self.is_fused = self.is_read = False
        # What makes the logits. It is None once they are made.
        self.make: Any = None
        _watch_optimizers()
        _live.add(self)

    def _state(self) -> tuple[int, int]:
        return _compat.version_of(self.values), self.values.untyped_storage().nbytes()

    def _sample(self) -> Tensor:
        """The version counter misses `.data`. These bits show a change to a whole row or column."""
        weight = self.values
        # A step of decoding has no time to visit every row.
        column = weight[:: len(weight) // 64 + 1 if self.is_decoding else 1, 0]
        return torch.cat([column, weight[0]]).view(_BITS[weight.itemsize])

    def _is_intact(self, may_wait: bool) -> bool:
        if self._state() != self.state:
            return False
        may_look = self.values.is_cpu or (may_wait and not torch.cuda.is_current_stream_capturing())
        return not may_look or self._sample().equal(self.sample)

    def _has_moved(self) -> bool:
        return self.is_copy or not self.values.is_set_to(self.weight.detach())

    def is_current(self) -> bool:
        """Returns whether the weight is still what it was in the call. It never waits for a GPU."""
        return not self._has_moved() and self._is_intact(False)

    def old_weight(self) -> Tensor:
        """Returns the weight as it was in the call."""
        if not self._is_intact(True):
            self.habits["copies"] = True
            raise RuntimeError(
                "softlane: these logits were deferred, and their layer's weight has been changed "
                "or freed since. Call .detach() on them before that, as before optimizer.step(), "
                "and keep its result; or do not defer them: patch(model, loss=False)"
            )
        if self.is_copy:
            self.habits["copies"] = True
        return WithValues.apply(self.weight, self.values) if self._has_moved() else self.weight

    def score(self) -> bool:
        """Notes a loss on the logits. Returns False if they are likely to be read after it."""
        if not self.is_scored:
            # A checkpoint has to do the same again in its backward pass.
            is_free = _compat.saved_tensor_hook() is None
            self.is_scored = True
            self.is_fused = not (is_free and self.habits.pop(("reads", self.mode), False))
            if self.is_fused:
                counts["softlane"] += 1
            else:
                count_unfused(self.habits, "its logits are read after their loss")
        return self.is_fused

    def note_read(self, reason: str | None) -> None:
        """Notes a use that needs the real logits. Those of an adapter come without a reason."""
        if not self.is_read:
            self.is_read, self.habits["reason"] = True, reason
            if self.is_scored:
                self.habits["reads", self.mode] = True
            elif reason and self.mode and self.habits.get("is_training"):
                count_unfused(self.habits, reason)

    def before_change(self) -> None:
        """Keeps logits that are still in use right, as their weight is about to change."""
        make = self.make and self.make()
        if make is None or self.is_copy or not self._is_intact(False):
            return
        if not self.is_scored:
            make()
        elif self.habits.get("copies", True):
            # Most programs hold on to a loss's logits and never read them. A layer's first change
            # finds out.
            self.habits.setdefault("copies", False)
            self.values, self.is_copy = self.values.clone(), True
            self.state = self._state()


def before_change(weight: Tensor | None = None) -> None:
    """Call it before a change to this weight, or with None to any that is trained."""
    for origin in list(_live):
        if origin.weight.requires_grad if weight is None else origin.weight is weight:
            origin.before_change()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(
        lambda *_: None if torch.compiler.is_compiling() else before_change()
    )
