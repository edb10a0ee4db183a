"""The operators and modules that data of format version 1 name. Each forwards to a newer one."""

import sys
from typing import Any

import torch
from torch import Tensor

from softlane._loss import LossConfig
from softlane.torch import _autograd, _compat
from softlane.torch._arguments import batch_shape, class_dim, compute_type
from softlane.torch._library import flat, forward_to, ops

_LOSS = "Tensor x, Tensor target, Tensor? weight, int ignore_index, str reduction, float smoothing"


def _loss(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    arguments = x, target, weight, None, options[3], LossConfig(*options[:3])
    if not _compat.is_transformed():
        return ops.loss(*flat(*arguments))
    # Under a transform, no backward operator reads the statistics.
    wide = compute_type(x.dtype, target.dtype, options[3])
    statistics = x.new_full((*batch_shape(x, class_dim(x)), 2), torch.nan, dtype=wide)
    return _autograd.loss(*arguments)[0], statistics


_FORWARDS: dict[str, Any] = {
    "softmax(Tensor x, int[] dim, ScalarType dtype, bool is_log) -> Tensor": (
        lambda x, *options: ops.scaled_softmax(x, None, *options, None, False)
    ),
    "softmax_backward(Tensor grad, Tensor output, int[] dim, ScalarType dtype, bool is_log)"
    " -> Tensor": lambda *arguments: ops.scaled_softmax_backward(*arguments, None),
    "logsumexp(Tensor x, int[] dim, bool keepdim, ScalarType dtype) -> Tensor": (
        lambda x, *options: ops.scaled_logsumexp(x, None, *options, None)
    ),
    f"cross_entropy({_LOSS}, ScalarType dtype) -> (Tensor, Tensor)": _loss,
    f"cross_entropy_backward(Tensor grad, Tensor statistics, {_LOSS}) -> Tensor": (
        lambda grad, statistics, x, target, weight, *options: ops.loss_backward(
            x, target, weight, None, statistics, None, grad, None, *LossConfig(*options)
        )
    ),
}

for _schema, _forward in _FORWARDS.items():
    forward_to(_schema, _forward)

for _name in ("_enable", "_functions", "_heads", "_with_options"):
    sys.modules[f"softlane.torch.{_name}"] = sys.modules["softlane.torch"]
