"""Optimizers, by PyTorch's formulas."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from softlane import _native
from softlane._native import Tensor

__all__ = ["SGD", "Adam", "Optimizer"]

# Tensors, or dicts that each have "params" and options of their own.
Parameters: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer:
    """What SGD and Adam share. The options in `param_groups` may be changed between steps."""

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor):
            raise TypeError(f"{name}: params is a Tensor, but must be a list of them")
        listed: list[Any] = list(params)
        groups = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
        self.param_groups: list[dict[str, Any]] = []
        self._steppers: list[Any] = []
        for group in groups:
            own = (
                [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            )
            self.param_groups.append(defaults | group | {"params": own})
            self._steppers.append(getattr(_native, self._native_name)(own))
            self._steppers[-1].configure(*self._options(self.param_groups[-1]))

    _native_name: str

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, or else fills them with zeros."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self) -> None:
        """Moves each parameter that has a gradient."""
        for stepper, group in zip(self._steppers, self.param_groups, strict=True):
            stepper.configure(*self._options(group))
            stepper.step()


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Does the work of a `zero_grad`."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()


class SGD(Optimizer):
    """Gradient descent, with momentum if that is above 0."""

    _native_name = "SGD"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, options | {"weight_decay": weight_decay, "nesterov": nesterov})

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        numbers = group["lr"], group["momentum"], group["dampening"], group["weight_decay"]
        return *numbers, bool(group["nesterov"])


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    _native_name = "Adam"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        return group["lr"], *group["betas"], group["eps"], group["weight_decay"]
