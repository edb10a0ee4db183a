"""PyTorch's modules, with softlane's functions for their `forward`."""

from typing import Any

import torch
from torch import Tensor

from softlane.torch._functions import log_softmax
from softlane.torch._heads import linear_cross_entropy
from softlane.torch._with_options import cross_entropy, softmax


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


class LinearCrossEntropyLoss(torch.nn.Module):  # type: ignore[misc]
    """A linear layer, `linear`, and its loss. The options are those of `linear_cross_entropy`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        temperature: float = 1.0,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.softcap = label_smoothing, softcap
        self.z_loss, self.temperature, self.memory_budget = z_loss, temperature, memory_budget

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Returns the loss of the hidden states `input`."""
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
            temperature=self.temperature,
            memory_budget=self.memory_budget,
        )
