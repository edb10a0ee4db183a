"""Mixed precision."""

import warnings

from softlane import _native
from softlane._native import Tensor
from softlane._tensor import kinds
from softlane._tensor.modes import Mode
from softlane.optim import Optimizer

__all__ = ["GradScaler", "autocast"]


class autocast(Mode):
    """In its `with` block or function, matrix products on one kind of device run in a half type.

    The softmax family and the losses then give float32. `dtype` is float16 for "cuda" and bfloat16
    for "cpu", unless it is given.
    """

    def __init__(
        self, device_type: str, dtype: kinds.dtype | None = None, enabled: bool = True
    ) -> None:
        if device_type not in ("cpu", "cuda"):
            raise RuntimeError(
                f"autocast: device_type is {device_type!r}, but must be 'cpu' or 'cuda'"
            )
        self._is_cuda = device_type == "cuda"
        half = dtype or kinds.DTYPES["float16" if self._is_cuda else "bfloat16"]
        super().__init__(half if enabled and half is not kinds.DTYPES["float32"] else None)

    def _swap(self, value: kinds.dtype | None) -> object:
        return _native.swap_autocast(self._is_cuda, value)


class GradScaler:
    """Scales a loss up so that float16 gradients do not underflow, and down when they overflow.

    For each batch: `scaler.scale(loss).backward()`, `scaler.step(optimizer)`, `scaler.update()`.
    """

    def __init__(
        self,
        device: kinds.DeviceLike = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and kinds.device(device).type == "cuda" and _native.cuda_device_count() == 0:
            warnings.warn(
                "GradScaler is for CUDA, which is not available. Disabling.", stacklevel=2
            )
            enabled = False
        self._is_enabled = enabled
        self._scaler = _native.GradScaler(
            init_scale, growth_factor, backoff_factor, growth_interval
        )
        # Since the last update: whether each optimizer's gradients were finite, and which stepped.
        self._are_finite: dict[Optimizer, bool] = {}
        self._stepped: set[Optimizer] = set()

    def is_enabled(self) -> bool:
        """Returns whether it scales at all."""
        return self._is_enabled

    def get_scale(self) -> float:
        """Returns what losses are now multiplied by."""
        return self._scaler.get_scale() if self._is_enabled else 1.0

    def scale(self, outputs: Tensor) -> Tensor:
        """Returns the loss times the scale."""
        return outputs * self.get_scale() if self._is_enabled else outputs

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale, for a program that looks at them before `step`."""
        if optimizer in self._are_finite:
            raise RuntimeError(
                "unscale_: these gradients have been unscaled since the last update()"
            )
        if self._is_enabled:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            self._are_finite[optimizer] = self._scaler.unscale(parameters)

    def step(self, optimizer: Optimizer) -> None:
        """Unscales the gradients, and takes the optimizer's step unless one has overflowed."""
        if optimizer in self._stepped:
            raise RuntimeError("step: this optimizer has taken a step since the last update()")
        if self._is_enabled:
            if optimizer not in self._are_finite:
                self.unscale_(optimizer)
            self._stepped.add(optimizer)
        if self._are_finite.get(optimizer, True):
            optimizer.step()

    def update(self) -> None:
        """Lowers the scale after an overflow, and raises it after `growth_interval` good steps."""
        self._scaler.update()
        self._are_finite.clear()
        self._stepped.clear()
