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
from softlane._loss import LossConfig
from softlane.torch import _autograd, _compat, _operators, _small
from softlane.torch._arguments import FLOATS, is_pytorchs_loss, result_type, runs_on

# Where PyTorch has kernels of its own, whose calls are counted on their way there.
_OTHER_KEYS = ("CUDA", "MPS", "XPU", "NestedTensorCPU", "NestedTensorCUDA")

_counts = {"softlane": 0, "pytorch": 0}
_decomposed_loss = torch.ops.aten.cross_entropy_loss.default.decompose


class CallCounts(NamedTuple):
    """How many forward calls each side has taken."""

    softlane: int
    pytorch: int


def call_counts() -> CallCounts:
    """Returns the calls of softmax, log-softmax, logsumexp and the loss under `enable()` so far."""
    return CallCounts(_counts["softlane"] + _native.torch_forward_calls(), _counts["pytorch"])


def _cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    options = reduction, ignore_index, smoothing
    small = _native.torch_small_loss(x, target, weight, options, False)
    if small is not None and small is not True:
        _counts["softlane"] += 1
        return small
    is_fused = small or (
        _compat.is_direct(x, target, weight)
        and is_pytorchs_loss(x, target, weight, ignore_index, smoothing)
        # PyTorch's steps are faster for a target that needs a gradient or has a wider dtype.
        and not (target.requires_grad and torch.is_grad_enabled())
        and torch.promote_types(x.dtype, target.dtype) == x.dtype
    )
    learns = x.requires_grad and torch.is_grad_enabled()
    # A checkpoint must save the same tensors when it is run again, perhaps under a dispatch mode or
    # after `disable`. PyTorch's steps always do.
    if not is_fused or not 0 <= reduction < 3 or (learns and _compat.saved_tensor_hook()):
        # It is then counted as the log-softmax that it begins with.
        return _decomposed_loss(x, target, weight, reduction, ignore_index, smoothing)
    _counts["softlane"] += 1
    # PyTorch's loss saves tensors of its own in the place of the target and the logits, so a
    # program may change them.
    if learns and (not target.is_contiguous() or (smoothing != 0 and target.is_floating_point())):
        target = target.clone()
    if small:
        return _small.loss(x, (target, weight, options, True))[0]
    # A GPU's autocast does not cast for this op, but for the steps that PyTorch makes of it.
    dtype = result_type(x, on_cpu_too=True)
    config = LossConfig(ignore_index, _small.REDUCTIONS[reduction], smoothing)
    if not learns:
        return _operators.loss_alone(x, target, weight, None, dtype, config)
    if x.is_cpu and x.nbytes >= _native.torch_cached_result_bytes:
        x = _compat.cached(x.new_empty(x.shape), x).copy_(x)
    else:
        x = x.clone(memory_format=torch.contiguous_format)
    return _autograd.loss.apply_directly(x, target, weight, None, dtype, config)[0]


def _counted(name: str, key: str) -> Callable[..., Tensor]:
    kernel = torch.library.get_kernel(f"aten::{name}", key)

    def call(keys: Any, *arguments: Any) -> Tensor:
        _counts["pytorch"] += 1
        return kernel.call_boxed(keys, *arguments)

    return call


def _logsumexp(pytorchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(keys: Any, x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
        places = {d % x.ndim for d in dim if -x.ndim <= d < x.ndim}
        is_taken = x.dtype in FLOATS and runs_on(x, "softmax")
        if not is_taken or not 0 < len(places) == len(dim) or x.numel() == 0:
            return pytorchs(keys, x, dim, keepdim)
        _counts["softlane"] += 1
        return _operators.scaled_logsumexp(x, None, dim, keepdim, x.dtype, None)

    return call


class _Registration:
    """The kernels for some devices, until `remove`."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self._library = torch.library.Library("aten", "IMPL")
        kernels = [
            (name, _counted(name, key), key)
            for name in ("_softmax", "_log_softmax")
            for key in _OTHER_KEYS
            if keys and key not in keys and _compat.has_kernel(f"aten::{name}", key)
        ]
        for key in keys:
            kernels.append(("logsumexp", _logsumexp(_counted("logsumexp", key)), key))
        # PyTorch warns once in a process of a kernel that replaces another.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for kernel in kernels:
                self._library.impl(*kernel, with_keyset=True)
            for key in keys:
                self._library.impl("cross_entropy_loss", _cross_entropy_loss, f"Autograd{key}")
        self._names = {name for name, _, _ in kernels} | ({"cross_entropy_loss"} if keys else set())
        self._native_kernels = [_native.torch_override(key) for key in keys]

    def remove(self) -> None:
        """Brings PyTorch's kernels back."""
        self._native_kernels.clear()
        _compat.destroy(self._library)
        for name in self._names:
            _compat.forget_kernels(name)


class _Request:
    """One call of `enable`. The latest of those that are open says which devices are taken."""

    lock = threading.Lock()
    open: "list[_Request]" = []  # noqa: RUF012
    registration = _Registration(())

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.change(lambda others: [*others, self])

    @classmethod
    def change(cls, edit: "Callable[[list[_Request]], list[_Request]]") -> None:
        """Replaces the list of open requests, and the kernels if that calls for others."""
        with cls.lock:
            cls.open = edit(cls.open)
            keys = cls.open[-1].keys if cls.open else ()
            if keys != cls.registration.keys:
                cls.registration.remove()
                cls.registration = _Registration(keys)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.change(lambda requests: [other for other in requests if other is not self])


def enable(*, cuda: bool = False) -> _Request:
    """Makes PyTorch's softmax, log-softmax, logsumexp and cross-entropy run softlane's kernels.

    It holds for all threads until `disable()`. In a `with`, it holds while any such block is open.
    Switch it on and off while no other thread is inside those ops.

    Args:
        cuda: Whether to take CUDA tensors too. Those kernels have not yet run on a GPU.
    """
    return _Request(("CPU", "CUDA") if cuda and _can_take_cuda() else ("CPU",))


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
    _Request.change(lambda _requests: [])


atexit.register(disable)
