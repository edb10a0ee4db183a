"""softlane for PyTorch programs: the softmax family with PyTorch's signatures, and `enable()`."""

from softlane._loss import TokenLogprobs
from softlane.torch import _version_1, _version_2  # noqa: F401
from softlane.torch.decoding import DecodingHead
from softlane.torch.deferred import defer_logits
from softlane.torch.distillation import distillation_loss, gather_logprobs, linear_distillation_loss
from softlane.torch.enable import CallCounts, call_counts, disable, enable
from softlane.torch.functional import (
    cross_entropy,
    linear_cross_entropy,
    log_softmax,
    logsumexp,
    softmax,
    token_logprobs,
)
from softlane.torch.modules import CrossEntropyLoss, LinearCrossEntropyLoss, LogSoftmax, Softmax
from softlane.torch.sampling import filter_logits, sample, top_logprobs

__all__ = [
    "CallCounts",
    "CrossEntropyLoss",
    "DecodingHead",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "Softmax",
    "TokenLogprobs",
    "call_counts",
    "cross_entropy",
    "defer_logits",
    "disable",
    "distillation_loss",
    "enable",
    "filter_logits",
    "gather_logprobs",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "log_softmax",
    "logsumexp",
    "sample",
    "softmax",
    "token_logprobs",
    "top_logprobs",
]

# Pickles then name the classes as programs do.
for _class in (CallCounts, CrossEntropyLoss, LinearCrossEntropyLoss, LogSoftmax, Softmax):
    _class.__module__ = __name__
