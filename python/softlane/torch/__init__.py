"""softlane for PyTorch programs: the softmax family with PyTorch's signatures, and `enable()`."""

from softlane.torch._enable import CallCounts, call_counts, disable, enable
from softlane.torch._functions import cross_entropy, log_softmax, logsumexp, softmax
from softlane.torch._modules import CrossEntropyLoss, LogSoftmax, Softmax

__all__ = [
    "CallCounts",
    "CrossEntropyLoss",
    "LogSoftmax",
    "Softmax",
    "call_counts",
    "cross_entropy",
    "disable",
    "enable",
    "log_softmax",
    "logsumexp",
    "softmax",
]

# Pickles then name the classes as programs do.
for _class in (CrossEntropyLoss, LogSoftmax, Softmax):
    _class.__module__ = __name__
