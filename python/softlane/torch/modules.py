"""PyTorch's modules, with softlane's functions for their `forward`."""

from typing import Any

import torch
from torch import Tensor

from softlane.torch.functional import cross_entropy, linear_cross_entropy, log_softmax, softmax


def _attributes(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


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
        options = _attributes(self, "weight reduction ignore_index label_smoothing")
        return cross_entropy(input, target, **options)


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
        options = _attributes(self, "weight reduction ignore_index label_smoothing")
        options |= _attributes(self, "softcap z_loss temperature memory_budget")
        weight, bias = self.linear.weight, self.linear.bias
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **options)
