"""The small value types around a tensor."""

import functools
import math
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from softlane import _native


class ShapeError(ValueError, RuntimeError):
    """A tensor's shape or strides do not suit an operation."""

    __module__ = "softlane"


class DTypeError(TypeError, RuntimeError):
    """A tensor's dtype does not suit an operation."""

    __module__ = "softlane"


class dtype:
    """The type of a tensor's elements, such as `softlane.float32`. There are six."""

    __module__ = "softlane"

    def __init__(self, name: str, itemsize: int) -> None:
        self._name = name
        self.itemsize = itemsize
        self.is_floating_point = "float" in name

    def __repr__(self) -> str:
        return f"softlane.{self._name}"

    def __reduce__(self) -> str:
        return self._name


DTYPES = {
    name: dtype(name, size)
    for name, size in [
        ("float16", 2), ("bfloat16", 2), ("float32", 4), ("float64", 8), ("int64", 8), ("bool", 1)
    ]
}  # fmt: skip


class device:
    """Where a tensor is: "cpu", "cuda:1", or "cuda" for the current GPU."""

    __module__ = "softlane"
    __slots__ = ("_index", "_type")

    def __init__(self, type: "str | int | device", index: int | None = None) -> None:
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        if index is not None:
            name += f":{index}"
        match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,9}))?", name)
        if match is None:
            raise RuntimeError(
                f"device: the name is {name!r}, but must be 'cpu', 'cuda' or 'cuda:N'"
            )
        self._type = match[1]
        self._index = None if match[2] is None else int(match[2])

    @property
    def type(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._type

    @property
    def index(self) -> int | None:
        """The GPU's number, if one was given."""
        return self._index

    def __str__(self) -> str:
        return self._type if self._index is None else f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type='{self._type}'{index})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


DeviceLike: TypeAlias = device | str | int
device_named = functools.cache(device)


def gpu_of(place: DeviceLike) -> int:
    """Returns the number of the GPU that `place` names, or -1 for the CPU."""
    named = place if isinstance(place, device) else device_named(place)
    if named.type == "cpu":
        return -1
    if named.index is not None:
        return named.index
    return _native.cuda_current_device() if _native.cuda_device_count() > 0 else 0


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __module__ = "softlane"
    __slots__ = ()

    def numel(self) -> int:
        """Returns the product of the sizes."""
        return math.prod(self)

    def __repr__(self) -> str:
        return f"softlane.Size({list(self)})"

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item


def _extreme_text(name: str, values: object, indices: object) -> str:
    return f"softlane.return_types.{name}(\nvalues={values},\nindices={indices})"


class Max(NamedTuple):
    """The largest values along a dim, and where they are."""

    values: _native.Tensor
    indices: _native.Tensor

    def __repr__(self) -> str:
        return _extreme_text("max", repr(self.values), repr(self.indices))


class TopK(Max):
    """The k largest."""

    def __repr__(self) -> str:
        return _extreme_text("topk", repr(self.values), repr(self.indices))


@functools.cache
def operation(name: str) -> Any:
    """Returns the class of a `grad_fn`, which tells only its name."""
    return type(name, (), {"name": lambda _self: name, "__repr__": lambda _self: f"<{name}>"})


class Min(Max):
    """The smallest."""

    def __repr__(self) -> str:
        return _extreme_text("min", repr(self.values), repr(self.indices))


def as_number(value: object) -> bool | int | float | None:
    """Returns a NumPy scalar as a number of Python's, and None for anything else."""
    if isinstance(value, np.floating):
        return float(value)
    return value.item() if isinstance(value, np.integer | np.bool_) else None


def checked(op: str, name: str, x: Any) -> _native.Tensor:
    """Returns `x`, which must be a tensor."""
    if not isinstance(x, _native.Tensor):
        raise TypeError(
            f"{op}: {name} is of type {type(x).__name__}, but must be a Tensor; convert it with "
            "softlane.tensor()"
        )
    return x
