"""Fast, accurate softmax, log-softmax, logsumexp and cross-entropy.

The functions take NumPy arrays, DLPack arrays (PyTorch, CuPy, JAX) or lists, and return the same
kind on the same device.
"""

from softlane import _native, cuda, special
from softlane._config import get_num_threads, set_num_threads, show_config
from softlane._functions import (
    cross_entropy,
    cross_entropy_with_grad,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    softmax,
    softmax_backward,
)

__version__: str = _native.version()

__all__ = [
    "cross_entropy",
    "cross_entropy_with_grad",
    "cuda",
    "get_num_threads",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_backward",
    "special",
]
