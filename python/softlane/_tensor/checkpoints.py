"""Nested dicts and lists as named tensors and a JSON outline, which is what safetensors holds.

In the outline a number, a string, a bool or None stands for itself. All else is an object with one
key. "list" and "tuple" have items, and "dict" has pairs of them. "tensor", "array" and "scalar"
have the name of a tensor, or of one of NumPy's values. "requires_grad" has a tensor's outline, and
"parameter" has a Parameter's name and its `requires_grad`. Equal outlines of tensors or arrays give
one object, and outlines that name the same tensor give the same memory.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from softlane import _interop, _native
from softlane._native import Tensor
from softlane._tensor.creation import from_numpy
from softlane._tensor.kinds import DeviceLike
from softlane._tensor.safetensors import DTYPES, METADATA
from softlane.nn._module import Parameter

Stored = Tensor | np.ndarray[Any, Any]

_PLAIN = (bool, int, float, str, type(None))


def _identity(x: Stored) -> Any:
    """The same for two tensors that are the same view of the same memory."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return id(x)
    return _native.address_of(x), str(x.device), x.dtype, tuple(x.shape), x.stride()


class _Outliner:
    """Names each tensor by its keys, joined by dots."""

    def __init__(self) -> None:
        self.stored: dict[str, Stored] = {}
        self._names: dict[Any, str] = {}

    def name_of(self, x: Stored, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)) if path else "tensor"
        while name in self.stored or name == METADATA:
            name += "_"
        name = self._names.setdefault(_identity(x), name)
        self.stored.setdefault(name, x.detach() if isinstance(x, Tensor) else x)
        return name

    def outline_of(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, Parameter):
            return {"parameter": [self.name_of(value, path), value.requires_grad]}
        if isinstance(value, Tensor):
            plain = {"tensor": self.name_of(value, path)}
            return {"requires_grad": plain} if value.requires_grad else plain
        is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.name in DTYPES.values():
            kind = "scalar" if isinstance(value, np.generic) else "array"
            return {kind: self.name_of(np.asarray(value), path)}
        return value if isinstance(value, _PLAIN) else self._outline_of_items(value, path)

    def _outline_of_items(self, value: Any, path: tuple[Any, ...]) -> Any:
        place = "obj" + "".join(f"[{key!r}]" for key in path)
        if isinstance(value, Mapping):
            pairs = [(k.item() if isinstance(k, np.generic) else k, v) for k, v in value.items()]
            for key, _ in pairs:
                if not isinstance(key, _PLAIN):
                    raise TypeError(
                        f"save: {place} has the key {key!r}, but needs strings or numbers"
                    )
            return {"dict": [[k, self.outline_of(v, (*path, k))] for k, v in pairs]}
        if isinstance(value, list | tuple):
            items = [self.outline_of(item, (*path, i)) for i, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        dtype = f" and dtype {value.dtype}" if hasattr(value, "dtype") else ""
        raise TypeError(
            f"save: {place} is of type {type(value).__name__}{dtype}, but must be a Tensor, a "
            "NumPy array of real numbers, a number, a string, None, or a dict or a list of those"
        )


def take_apart(obj: Any) -> tuple[Any, dict[str, Stored]]:
    """Returns the outline, and the tensors and arrays by their names."""
    outliner = _Outliner()
    try:
        outline = outliner.outline_of(obj)
    except RecursionError:
        raise ValueError("save: obj holds itself, or is nested too deeply") from None
    if isinstance(obj, Mapping) and all(
        isinstance(name, str) and isinstance(x, Tensor) for name, x in obj.items()
    ):
        if METADATA in obj:
            raise ValueError(
                f"save: obj has the key {METADATA!r}, which safetensors reserves; rename it"
            )
        # Other readers of a state_dict look for every name, those of tied weights too.
        return outline, {name: x.detach() for name, x in obj.items()}
    return outline, outliner.stored


class Filler:
    """The inverse of `take_apart`, for a file's arrays and the names of their dtypes."""

    def __init__(self, arrays: dict[str, tuple[Any, str]], device: DeviceLike | None) -> None:
        self._arrays, self._device = arrays, device
        self._tensors: dict[str, Tensor] = {}
        self._made: dict[str, Any] = {}

    def tensor(self, name: str) -> Tensor:
        """Returns the tensor of this name."""
        if name not in self._tensors:
            array, dtype = self._arrays.pop(name)
            if dtype == "uint64" and array.max(initial=0) >= 2**63:
                raise TypeError(f"load: {name!r} holds {array.max()}, but must fit int64")
            x = from_numpy(array.astype(np.int64, copy=False) if "int" in dtype else array)
            x = _native.swap_half_type(x) if dtype == "bfloat16" else x
            self._tensors[name] = x.to(self._device)
        return self._tensors[name]

    def filled(self, outline: Any) -> Any:
        """Returns what the outline stands for."""
        if not isinstance(outline, dict):
            return outline
        ((kind, content),) = outline.items()
        if kind == "dict":
            return {key: self.filled(value) for key, value in content}
        if kind in ("list", "tuple"):
            items = [self.filled(item) for item in content]
            return items if kind == "list" else tuple(items)
        if (key := json.dumps(outline)) not in self._made:
            self._made[key] = self._make(kind, content)
        return self._made[key]

    def _make(self, kind: str, content: Any) -> Any:
        if kind == "tensor":
            return self.tensor(content)
        if kind == "requires_grad":
            return self.tensor(content["tensor"]).detach().requires_grad_()
        if kind == "parameter":
            name, requires_grad = content
            return Parameter(self.tensor(name), requires_grad)
        array, dtype = self._arrays[content]
        array = array.view(_interop.numpy_bfloat16("load")) if dtype == "bfloat16" else array
        return {"array": array, "scalar": array[()]}[kind]
