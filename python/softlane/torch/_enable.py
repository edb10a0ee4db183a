"""Puts softlane's kernels in the place of PyTorch's own, in its dispatcher.

That is below every Python name, so it does not matter what was imported earlier. It is also below
what torch.compile and torch.export trace, so they see PyTorch's operators and fuse them as before.
"""

import atexit
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softlane import _native, cuda
from softlane.torch._functions import run_loss
from softlane.torch._operators import is_direct
from softlane.torch._takes import loss_type, takes_loss

_REDUCTIONS = ("none", "mean", "sum")
# Where PyTorch has kernels of its own, whose calls are counted on their way there.
_OTHER_KEYS = ("CUDA", "MPS", "XPU", "NestedTensorCPU", "NestedTensorCUDA")
_PLAIN_CPU = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    .add(torch._C.DispatchKey.AutogradCPU)
    .raw_repr()
)

_lock = threading.Lock()
_counts = {"softlane": 0, "pytorch": 0}
_decomposed_loss = torch.ops.aten.cross_entropy_loss.default.decompose


class CallCounts(NamedTuple):
    """How many forward calls each side has taken."""

    softlane: int
    pytorch: int


def call_counts() -> CallCounts:
    """Returns the calls of softmax, log-softmax and the loss under `enable()`, in this process."""
    return CallCounts(_counts["softlane"] + _native.torch_forward_calls(), _counts["pytorch"])


def _cross_entropy_loss(
    keys: Any,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    # The dispatcher's keys answer most of what the general checks ask, in a tenth of the time.
    is_usual = (
        keys.raw_repr() == _PLAIN_CPU
        and weight is None
        and label_smoothing == 0
        and torch.autograd.forward_ad._current_level < 0
        and _native.torch_are_rows_and_labels(x, target)
    )
    if not 0 <= reduction < len(_REDUCTIONS) or not (
        is_usual
        or (
            is_direct(x, target, weight)
            and takes_loss(x, target, weight, ignore_index, label_smoothing)
        )
    ):
        # It is then counted as the log-softmax that it begins with.
        return _decomposed_loss(x, target, weight, reduction, ignore_index, label_smoothing)
    _counts["softlane"] += 1
    dtype = x.dtype if is_usual else loss_type(x.dtype, target)
    return run_loss(x, target, weight, ignore_index, _REDUCTIONS[reduction], label_smoothing, dtype)


def _counted(kernel: Any) -> Callable[..., Tensor]:
    def call(keys: Any, *arguments: Any) -> Tensor:
        _counts["pytorch"] += 1
        return kernel.call_boxed(keys, *arguments)

    return call


class _Registration:
    """The kernels for some devices, until `remove`."""

    current: "_Registration | None" = None

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self._library = torch.library.Library("aten", "IMPL")
        # PyTorch warns once in a process of a kernel that replaces another.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in ("_softmax", "_log_softmax"):
                for key in set(_OTHER_KEYS) - set(keys):
                    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                        kernel = torch.library.get_kernel(f"aten::{name}", key)
                        self._library.impl(name, _counted(kernel), key, with_keyset=True)
            for key in keys:
                self._library.impl(
                    "cross_entropy_loss", _cross_entropy_loss, f"Autograd{key}", with_keyset=True
                )
        self._kernels = [_native.torch_override(key) for key in keys]

    def remove(self) -> None:
        """Brings PyTorch's kernels back."""
        self._kernels.clear()
        self._library._destroy()


def _switch(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Takes over the devices `keys` and no others, and returns those that it had."""
    with _lock:
        previous = _Registration.current
        had = () if previous is None else previous.keys
        if keys != had:
            if previous is not None:
                previous.remove()
            _Registration.current = None
            if keys:
                _Registration.current = _Registration(keys)
        return had


class _Enabled:
    def __init__(self, previous: tuple[str, ...]) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _switch(self._previous)


def enable(*, cuda: bool = False) -> _Enabled:
    """Makes PyTorch's softmax, log-softmax and cross-entropy run softlane's kernels.

    It holds for all threads until `disable()`, or in a `with` until the block ends. Call either
    while no other thread is inside those ops.

    Args:
        cuda: Whether to take CUDA tensors too. Those kernels have not yet run on a GPU.
    """
    return _Enabled(_switch(("CPU", "CUDA") if cuda and _can_take_cuda() else ("CPU",)))


def _can_take_cuda() -> bool:
    if not torch.cuda.is_available():
        return False
    if torch.version.hip is not None or not cuda.is_available():
        raise RuntimeError(
            f"enable: cuda is True, but softlane cannot use this GPU ({_native.cuda_status()})"
        )
    return True


def disable() -> None:
    """Gives PyTorch its own kernels back."""
    _switch(())


atexit.register(disable)
