"""NVIDIA GPUs: which there are, their memory, and waiting for them.

A `device` is an index, a name such as "cuda:1", or any object that prints as one. None and "cuda"
are the current device.
"""

import operator
import re

from softlane import _native
from softlane.cuda import amp

__all__ = [
    "amp",
    "check_errors",
    "current_device",
    "device_count",
    "empty_cache",
    "is_available",
    "memory_allocated",
    "memory_reserved",
    "self_check",
    "synchronize",
]


def _index(function: str, device: object) -> int:
    name = "cuda" if device is None else str(device)
    if hasattr(device, "__index__") and not isinstance(device, bool):
        name = f"cuda:{operator.index(device)}"
    match = re.fullmatch(r"cuda(?::(-?[0-9]{1,9}))?", name)
    if match is None:
        raise ValueError(
            f"{function}: device is {device!r}, but must be a GPU's index or a name like 'cuda:0'"
        )
    if match[1] is not None:
        return int(match[1])
    return current_device() if is_available() else 0


def device_count() -> int:
    """Returns the number of GPUs: 0 without a usable one, a driver or a CUDA build."""
    return _native.cuda_device_count()


def is_available() -> bool:
    """Returns whether there is a GPU to use. If not, `softlane.show_config()` says why."""
    return device_count() > 0


def current_device() -> int:
    """Returns the index of the calling thread's current GPU, which softlane never changes."""
    return _native.cuda_current_device()


def self_check(device: object = None) -> dict[str, str | None]:
    """Returns what went wrong, or None, for each family of kernels in a GPU's self-check.

    That runs once, at the device's first use or here, and compares small calls with the CPU's.
    """
    return _native.cuda_self_check(_index("self_check", device))


def synchronize(device: object = None) -> None:
    """Waits for all of a GPU's work, and raises as `check_errors` does."""
    _native.cuda_synchronize(_index("synchronize", device))


def check_errors() -> None:
    """Waits for the GPUs that softlane has used, and raises what their work has run into.

    Raises:
        IndexError: A cross-entropy has met a label that is neither a class nor `ignore_index`. That
            row's loss was NaN. It is raised once, here or by a call that comes first.
    """
    _native.cuda_check_errors()


def memory_allocated(device: object = None) -> int:
    """Returns the bytes on a GPU that softlane has allocated and that are still in use.

    Memory that was shared with another library counts until `synchronize` at the latest.
    """
    return _native.cuda_memory_allocated(_index("memory_allocated", device))


def memory_reserved(device: object = None) -> int:
    """Returns those bytes, and the freed ones that are kept for later calls."""
    return _native.cuda_memory_reserved(_index("memory_reserved", device))


def empty_cache() -> None:
    """Waits for the GPUs that softlane has used, and gives the memory that is kept back to them."""
    _native.cuda_empty_cache()
