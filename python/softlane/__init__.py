"""Fast, accurate softmax, log-softmax, logsumexp and cross-entropy, and a small tensor library.

The functions of the softmax family take NumPy arrays, DLPack arrays (PyTorch, CuPy, JAX) or lists,
and return the same kind on the same device. The tensors have PyTorch's names and behaviour.
"""

from softlane import _native, _tensor, amp, autograd, cuda, nn, optim, special  # noqa: F401
from softlane._config import empty_cache, get_num_threads, set_num_threads, show_config
from softlane._functions import (
    cross_entropy,
    cross_entropy_with_grad,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    softmax,
    softmax_backward,
    token_logprobs,
)
from softlane._native import Tensor
from softlane._sampling import filter_logits, sample, top_logprobs
from softlane._tensor.creation import (
    arange,
    empty,
    from_dlpack,
    from_numpy,
    full,
    manual_seed,
    ones,
    rand,
    randint,
    randn,
    tensor,
    zeros,
)
from softlane._tensor.files import load, save
from softlane._tensor.kinds import DTYPES as _DTYPES
from softlane._tensor.kinds import DTypeError, ShapeError, Size, device, dtype
from softlane._tensor.math import (
    add,
    argmax,
    clone,
    div,
    exp,
    log,
    matmul,
    mean,
    mul,
    permute,
    relu,
    reshape,
    squeeze,
    sub,
    transpose,
    unsqueeze,
)
from softlane._tensor.math import max as max
from softlane._tensor.math import min as min
from softlane._tensor.math import sum as sum
from softlane.amp import GradScaler, autocast
from softlane.autograd import is_grad_enabled, no_grad

__version__: str = _native.version()

float16 = half = _DTYPES["float16"]
bfloat16 = _DTYPES["bfloat16"]
float32 = float = _DTYPES["float32"]
float64 = double = _DTYPES["float64"]
int64 = long = _DTYPES["int64"]
bool = _DTYPES["bool"]

# Not the names that would hide Python's own: bool, float, max, min and sum.
__all__ = [
    "DTypeError",
    "GradScaler",
    "ShapeError",
    "Size",
    "Tensor",
    "add",
    "amp",
    "arange",
    "argmax",
    "autocast",
    "autograd",
    "bfloat16",
    "clone",
    "cross_entropy",
    "cross_entropy_with_grad",
    "cuda",
    "device",
    "div",
    "double",
    "dtype",
    "empty",
    "empty_cache",
    "exp",
    "filter_logits",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "from_numpy",
    "full",
    "get_num_threads",
    "half",
    "int64",
    "is_grad_enabled",
    "load",
    "log",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "long",
    "manual_seed",
    "matmul",
    "mean",
    "mul",
    "nn",
    "no_grad",
    "ones",
    "optim",
    "permute",
    "rand",
    "randint",
    "randn",
    "relu",
    "reshape",
    "sample",
    "save",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_backward",
    "special",
    "squeeze",
    "sub",
    "tensor",
    "token_logprobs",
    "top_logprobs",
    "transpose",
    "unsqueeze",
    "zeros",
]
