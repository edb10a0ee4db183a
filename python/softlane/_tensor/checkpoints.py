"""Nested dicts and lists as named tensors and a JSON outline, which is what safetensors holds.

In the outline a number, a string, a bool or None stands for itself. All else is an object with one
key: "tensor" has a tensor's name, "list" and "tuple" have items, and "dict" has pairs of them.
"""

from collections.abc import Mapping
from typing import Any

from softlane._native import Tensor

_PLAIN = (bool, int, float, str, type(None))


def outline_of(value: Any, tensors: dict[str, Tensor], path: tuple[Any, ...] = ()) -> Any:
    """Returns the outline, and adds each tensor to `tensors` under its keys, joined by dots."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        name = ".".join(map(str, path)) or "tensor"
        while name in tensors or name == "__metadata__":
            name += "_"
        tensors[name] = value
        return {"tensor": name}
    place = "obj" + "".join(f"[{key!r}]" for key in path)
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, _PLAIN):
                raise TypeError(f"save: {place} has the key {key!r}, but needs strings or numbers")
        return {"dict": [[k, outline_of(v, tensors, (*path, k))] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [outline_of(item, tensors, (*path, i)) for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    raise TypeError(
        f"save: {place} is of type {type(value).__name__}, but must be a Tensor, a number, a "
        "string, None, or a dict or a list of those"
    )


def filled(outline: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `outline_of`."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: filled(value, tensors) for key, value in content}
    return {"list": list, "tuple": tuple}[kind](filled(item, tensors) for item in content)
