"""softlane for PyTorch programs: the softmax family with PyTorch's signatures, and `enable()`."""

from softlane.torch._enable import CallCounts, call_counts, disable, enable
from softlane.torch._functions import log_softmax, logsumexp
from softlane.torch._heads import TokenLogprobs, linear_cross_entropy, token_logprobs
from softlane.torch._modules import CrossEntropyLoss, LinearCrossEntropyLoss, LogSoftmax, Softmax
from softlane.torch._with_options import cross_entropy, softmax

__all__ = [
    "CallCounts",
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "Softmax",
    "TokenLogprobs",
    "call_counts",
    "cross_entropy",
    "disable",
    "enable",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "softmax",
    "token_logprobs",
]

# Pickles then name the classes as programs do.
for _class in (CrossEntropyLoss, LinearCrossEntropyLoss, LogSoftmax, Softmax, TokenLogprobs):
    _class.__module__ = __name__
