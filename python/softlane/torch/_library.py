"""Makes a typed function an operator of `torch.ops.softlane`.

The function's parameters give the schema. A named tuple among them travels as one value in Python,
and its fields are parameters of the operator. Exported programs name the operators, so a schema
never changes; it may only gain arguments that have defaults.
"""

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

library = torch.library.Library("softlane", "DEF")
ops = torch.ops.softlane

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_SCALARS = {Tensor: "Tensor", torch.dtype: "ScalarType"} | {
    kind: kind.__name__ for kind in (bool, int, float, str)
}
_ELEMENTS = _SCALARS | {kind | None: f"{name}?" for kind, name in _SCALARS.items()}
_TYPES = _ELEMENTS | {
    container[kind]: f"{name}[]"
    for kind, name in _ELEMENTS.items()
    for container in (Sequence, list)
}


@functools.cache
def _parameters(owner: Any) -> dict[str, Any]:
    """Returns the types of a function's parameters, or of a named tuple's fields."""
    return {name: kind for name, kind in typing.get_type_hints(owner).items() if name != "return"}


def _declarations(owner: Any) -> Iterator[str]:
    for name, kind in _parameters(owner).items():
        yield from [f"{_TYPES[kind]} {name}"] if kind in _TYPES else _declarations(kind)


def _gathered(owner: Any, values: Iterator[Any]) -> list[Any]:
    kinds = _parameters(owner).values()
    return [next(values) if kind in _TYPES else kind(*_gathered(kind, values)) for kind in kinds]


def packed(kernel: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    """Returns an operator's arguments as its kernel takes them."""
    return _gathered(kernel, iter(arguments))


def flat(*arguments: Any) -> list[Any]:
    """Returns a kernel's arguments as its operator takes them. Lists stay whole."""
    found = []
    for argument in arguments:
        found.extend(flat(*argument) if isinstance(argument, tuple) else [argument])
    return found


def operator(fake: Callable[..., Any]) -> Callable[[_Kernel], _Kernel]:
    """Defines the operator of a function's name. `fake` returns results that have no values."""

    def define(kernel: _Kernel) -> _Kernel:
        name, result = kernel.__name__, typing.get_type_hints(kernel)["return"]
        returns = _TYPES.get(result) or f"({', '.join(map(_TYPES.__getitem__, result.__args__))})"
        schema = f"{name}({', '.join(_declarations(kernel))}) -> {returns}"
        library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        for key in ("CPU", "CUDA"):
            library.impl(name, lambda *arguments: kernel(*packed(kernel, arguments)), key)
        torch.library.register_fake(
            f"softlane::{name}", lambda *arguments: fake(*packed(kernel, arguments)), lib=library
        )
        return kernel

    return define


def forward_to(schema: str, function: Callable[..., Any]) -> None:
    """Defines an operator that stored programs name, by newer ones."""
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        library.impl(name, function, key)
