"""Optimizers, by PyTorch's formulas."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from softlane import _native
from softlane._native import Tensor

__all__ = ["SGD", "Adam", "Optimizer"]

# Tensors, or dicts that each have "params" and options of their own.
Parameters: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer:
    """What SGD and Adam share. All in `param_groups` may be changed between steps."""

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor):
            raise TypeError(f"{name}: params is a Tensor, but must be a list of them")
        listed: list[Any] = list(params)
        if not listed:
            raise ValueError(f"{name}: there are no parameters, but must be one or more")
        self._defaults = defaults
        self._state: dict[Tensor, dict[str, Any]] = {}
        self.param_groups: list[dict[str, Any]] = [
            dict(group)
            for group in (listed if isinstance(listed[0], dict) else [{"params": listed}])
        ]
        for group in self._complete_groups():
            group["params"] = list(group["params"])
        self._steppers()

    _native_name: str

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def _complete_groups(self) -> list[dict[str, Any]]:
        """Returns the groups, after giving each a list of parameters and the options it lacks."""
        for group in self.param_groups:
            if not isinstance(own := group["params"], list):
                group["params"] = [own] if isinstance(own, Tensor) else list(own)
            group.update(self._defaults | group)
        return self.param_groups

    def _steppers(self) -> list[Any]:
        """Checks every group, so that a fault in one leaves all as they were."""
        stepper = getattr(_native, self._native_name)
        return [
            stepper(group["params"], *self._options(group)) for group in self._complete_groups()
        ]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, or else fills them with zeros."""
        for group in self._complete_groups():
            clear_gradients(group["params"], set_to_none)

    def step(self) -> None:
        """Moves each parameter that has a gradient."""
        for stepper, group in zip(self._steppers(), self.param_groups, strict=True):
            for parameter in group["params"]:
                stepper.step(parameter, self._state.setdefault(parameter, {}))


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
