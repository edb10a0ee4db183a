"""PyTorch's three modules, with softlane's functions for their `forward`."""

import torch
from torch import Tensor

from softlane.torch._functions import cross_entropy, log_softmax, softmax


class Softmax(torch.nn.Softmax):  # type: ignore[misc]
    """`torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns the softmax along `dim`."""
        return softmax(input, self.dim, 5)


class LogSoftmax(torch.nn.LogSoftmax):  # type: ignore[misc]
    """`torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns the log-softmax along `dim`."""
        return log_softmax(input, self.dim, 5)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):  # type: ignore[misc]
    """`torch.nn.CrossEntropyLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Returns the loss."""
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
