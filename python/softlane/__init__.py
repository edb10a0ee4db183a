"""Fast, accurate softmax, log-softmax, logsumexp and cross-entropy, and a small tensor library.

The functions of the softmax family take NumPy arrays, DLPack arrays (PyTorch, CuPy, JAX) or lists,
and return the same kind on the same device. The tensors have PyTorch's names and behaviour.
"""

from softlane import _native, _tensor, amp, autograd, cuda, nn, optim, special  # noqa: F401
from softlane._config import empty_cache, get_num_threads, set_num_threads, show_config
from softlane._decoding import DecodingHead
from softlane._distillation import distillation_loss, distillation_loss_with_grad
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
from softlane._heads import (
    linear_cross_entropy,
    linear_cross_entropy_with_grad,
    linear_distillation_loss,
    linear_distillation_loss_with_grad,
)
from softlane._native import Tensor
from softlane._sampling import filter_logits, sample, top_logprobs
from softlane._tensor.composed import (
    allclose,
    cat,
    clamp,
    eq,
    flatten,
    gather,
    masked_fill,
    mm,
    stack,
    std,
    where,
)
from softlane._tensor.composed import pow as pow
from softlane._tensor.composed import round as round
from softlane._tensor.creation import (
    arange,
    empty,
    eye,
    from_dlpack,
    from_numpy,
    full,
    get_rng_state,
    linspace,
    manual_seed,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    set_rng_state,
    tensor,
    zeros,
    zeros_like,
)
from softlane._tensor.files import load, save
from softlane._tensor.kinds import DTYPES as _DTYPES
from softlane._tensor.kinds import DTypeError, ShapeError, Size, device, dtype
from softlane._tensor.math import abs as abs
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
    sigmoid,
    sqrt,
    squeeze,
    sub,
    tanh,
    transpose,
    unsqueeze,
)
from softlane._tensor.math import max as max
from softlane._tensor.math import min as min
from softlane._tensor.math import sum as sum
from softlane._tensor.selection import multinomial, randperm, topk
from softlane.amp import GradScaler, autocast
from softlane.autograd import inference_mode, is_grad_enabled, no_grad

__version__: str = _native.version()

float16 = half = _DTYPES["float16"]
bfloat16 = _DTYPES["bfloat16"]
float32 = float = _DTYPES["float32"]
float64 = double = _DTYPES["float64"]
int64 = long = _DTYPES["int64"]
bool = _DTYPES["bool"]

# Not the names that would hide Python's own: abs, bool, float, max, min, pow, round and sum.
__all__ = [
    "DTypeError",
    "DecodingHead",
    "GradScaler",
    "ShapeError",
    "Size",
    "Tensor",
    "add",
    "allclose",
    "amp",
    "arange",
    "argmax",
    "autocast",
    "autograd",
    "bfloat16",
    "cat",
    "clamp",
    "clone",
    "cross_entropy",
    "cross_entropy_with_grad",
    "cuda",
    "device",
    "distillation_loss",
    "distillation_loss_with_grad",
    "div",
    "double",
    "dtype",
    "empty",
    "empty_cache",
    "eq",
    "exp",
    "eye",
    "filter_logits",
    "flatten",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "from_numpy",
    "full",
    "gather",
    "get_num_threads",
    "get_rng_state",
    "half",
    "inference_mode",
    "int64",
    "is_grad_enabled",
    "linear_cross_entropy",
    "linear_cross_entropy_with_grad",
    "linear_distillation_loss",
    "linear_distillation_loss_with_grad",
    "linspace",
    "load",
    "log",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "long",
    "manual_seed",
    "masked_fill",
    "matmul",
    "mean",
    "mm",
    "mul",
    "multinomial",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "relu",
    "reshape",
    "sample",
    "save",
    "set_num_threads",
    "set_rng_state",
    "show_config",
    "sigmoid",
    "softmax",
    "softmax_backward",
    "special",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sub",
    "tanh",
    "tensor",
    "token_logprobs",
    "top_logprobs",
    "topk",
    "transpose",
    "unsqueeze",
    "where",
    "zeros",
    "zeros_like",
]
