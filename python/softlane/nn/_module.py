"""The container of parameters. Its arithmetic is the C++ library's."""

import textwrap
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from softlane import _native
from softlane._native import Tensor
from softlane._tensor import kinds
from softlane._tensor.methods import destination, gpu_named
from softlane.optim import clear_gradients

Self = TypeVar("Self", bound="Module")


class Parameter(Tensor):
    """A tensor that a module counts as its own when it is assigned to an attribute."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(
                f"Parameter: data is of type {type(data).__name__}, but must be a Tensor"
            )
        super().__init__(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class UnmatchedKeys(NamedTuple):
    """What `load_state_dict` found no match for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A subclass assigns parameters and modules to its attributes, and defines `forward`."""

    # The attributes that are in its state_dict(), but are not trained.
    _buffers: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.training = True

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Returns the module's result."""
        raise NotImplementedError(f"{type(self).__name__} has no forward() method")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.forward(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter | Module) and "training" not in vars(self):
            raise AttributeError(f"cannot assign {name!r} before super().__init__() is called")
        for kind in (Parameter, Module):
            if isinstance(vars(self).get(name), kind) and not isinstance(
                value, Parameter | Module | None
            ):
                raise TypeError(
                    f"{name!r} is a {kind.__name__}, so it cannot be "
                    f"assigned a {type(value).__name__}"
                )
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """Yields the modules that are its attributes, with their names."""
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator["Module"]:
        """Yields the modules that are its attributes."""
        return (child for _, child in self.named_children())

    def _named_state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for name, value in vars(self).items():
            if isinstance(value, Parameter) or (name in self._buffers and value is not None):
                yield prefix + name, value
        for name, child in self.named_children():
            yield from child._named_state(f"{prefix}{name}.")

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yields each parameter of its own and of its modules once, named like "fc.weight"."""
        seen = set()
        for name, value in self._named_state():
            if isinstance(value, Parameter) and id(value) not in seen:
                seen.add(id(value))
                yield name, value

    def parameters(self) -> Iterator[Parameter]:
        """Yields the same without the names."""
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the parameters by name, without their history. They share their memory."""
        return OrderedDict((name, value.detach()) for name, value in self._named_state())

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True
    ) -> UnmatchedKeys:
        """Copies values into the parameters. If a shape or a name is wrong, it changes none."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: state_dict is of type {type(state_dict).__name__}, "
                "but must be a dict"
            )
        own = dict(self._named_state())
        return UnmatchedKeys(*_native.load_parameters(own, dict(state_dict), bool(strict)))

    def to(self: Self, *arguments: Any, **options: Any) -> Self:
        """Moves the parameters to a device or a floating dtype. They stay the same objects."""
        device, dtype = destination(*arguments, **options)
        for module in self._modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, Parameter):
                    _native.move_in_place(value, device, dtype)
                elif name in module._buffers and value is not None:
                    setattr(module, name, value.to(device, dtype))
        return self

    def _modules(self) -> Iterator["Module"]:
        yield self
        for child in self.children():
            yield from child._modules()

    def cpu(self: Self) -> Self:
        """Moves it to the CPU."""
        return self.to("cpu")

    def cuda(self: Self, device: kinds.DeviceLike | None = None) -> Self:
        """Moves it to a GPU."""
        return self.to(gpu_named(device))

    def train(self: Self, mode: bool = True) -> Self:
        """Sets `training`, here and in its modules."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: Self) -> Self:
        """Clears `training`."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or else fills them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def extra_repr(self) -> str:
        """Returns the settings that it is printed with."""
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self.named_children()]
        body = self.extra_repr()
        if lines:
            body = "\n" + textwrap.indent("\n".join([*body.splitlines(), *lines]), "  ") + "\n"
        return f"{type(self).__name__}({body})"
