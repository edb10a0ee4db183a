"""Optimizers, by PyTorch's formulas."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from softlane import _native
from softlane._native import Tensor
from softlane.autograd import no_grad

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

# Tensors, or dicts that each have "params" and options of their own.
Parameters: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]]


class Optimizer:
    """What the optimizers share. All in `param_groups` may be changed between steps."""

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
                self._decay(parameter, group)
                stepper.step(parameter, self._state.setdefault(parameter, {}))

    def _decay(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """For a weight decay that is no part of the gradient."""

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._complete_groups() for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Returns the options and the state, with numbers in the place of the parameters."""
        numbers = {parameter: i for i, parameter in enumerate(self._parameters())}
        return {
            "state": {i: dict(self._state[p]) for p, i in numbers.items() if p in self._state},
            "param_groups": [
                group | {"params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a copy of what `state_dict` gave, from an optimizer of the same groups."""
        if not (isinstance(state_dict, dict) and {"state", "param_groups"} <= state_dict.keys()):
            raise ValueError("load_state_dict: state_dict must have 'state' and 'param_groups'")
        given, own = state_dict["param_groups"], self._complete_groups()
        found, wanted = ([len(group["params"]) for group in groups] for groups in (given, own))
        if found != wanted:
            raise ValueError(
                f"load_state_dict: the groups have {found} parameters, but must have {wanted}"
            )
        groups = [
            old | new | {"params": old["params"]} for old, new in zip(own, given, strict=True)
        ]
        for group in groups:
            getattr(_native, self._native_name)(group["params"], *self._options(group))
        numbers = [number for group in given for number in group["params"]]
        self._state = {
            parameter: {
                name: _restored(name, value, parameter)
                for name, value in state_dict["state"][number].items()
            }
            for parameter, number in zip(self._parameters(), numbers, strict=True)
            if number in state_dict["state"]
        }
        self.param_groups = groups


def _restored(name: str, value: Any, parameter: Tensor) -> Any:
    if name == "step":
        return int(value)
    if not isinstance(value, Tensor):
        return value
    if value.shape != parameter.shape:
        raise ValueError(
            f"load_state_dict: {name} has shape {tuple(value.shape)}, but must have its "
            f"parameter's, {tuple(parameter.shape)}"
        )
    return value.detach().to(parameter).clone()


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


class AdamW(Adam):
    """Adam with a weight decay that is apart from the gradient (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        if not (decay := group["weight_decay"]) >= 0:
            raise ValueError(f"AdamW: weight_decay is {decay}, but must be 0 or more")
        return super()._options(group | {"weight_decay": 0})

    def _decay(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if parameter.grad is not None:
            with no_grad():
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
