"""Weights in safetensors files."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import numpy as np

from softlane._interop import dtype_name
from softlane._kinds import DeviceLike
from softlane._native import Tensor
from softlane._tensor import from_bytes, to_bytes

_NAMES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "I64": "int64",
    "BOOL": "bool",
}  # fmt: skip


def _safetensors(op: str) -> ModuleType:
    try:
        import safetensors  # noqa: PLC0415

        safetensors.TensorSpec  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{op} needs `pip install 'safetensors>=0.8'`") from error
    module: ModuleType = safetensors
    return module


def save(obj: Mapping[str, Tensor], f: str | os.PathLike[str] | BinaryIO) -> None:
    """Writes named tensors, such as a `state_dict()`, as safetensors: whole, or not at all."""
    safetensors = _safetensors("save")
    if not isinstance(obj, Mapping):
        raise TypeError(f"save: obj is of type {type(obj).__name__}, but must be a dict of tensors")
    for name, value in obj.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise TypeError(
                f"save: obj[{name!r}] is of type {type(value).__name__}, but must be a Tensor"
            )
    buffers = {name: np.frombuffer(to_bytes(x), np.uint8) for name, x in obj.items()}
    specifications = {
        name: safetensors.TensorSpec(
            dtype=dtype_name(x.dtype),
            shape=list(x.shape),
            data_ptr=buffers[name].ctypes.data,
            data_len=buffers[name].size,
        )
        for name, x in obj.items()
    }
    content = safetensors.serialize(specifications, metadata={"format": "pt"})
    if not isinstance(f, str | os.PathLike):
        f.write(content)
        return
    path = Path(f).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: DeviceLike | None = None,
    *,
    weights_only: bool = True,  # noqa: ARG001
) -> dict[str, Tensor]:
    """Reads a safetensors file, onto the CPU or `map_location`. It holds only weights."""
    safetensors = _safetensors("load")
    content = Path(f).read_bytes() if isinstance(f, str | os.PathLike) else f.read()
    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise ValueError(f"load: {f} is not a safetensors file ({error})") from None
    result = {}
    for name, entry in sorted(entries):
        if entry["dtype"] not in _NAMES:
            raise TypeError(
                f"load: {name!r} has dtype {entry['dtype']}, but must be in {', '.join(_NAMES)}"
            )
        values = from_bytes(entry["data"], tuple(entry["shape"]), _NAMES[entry["dtype"]])
        result[name] = values.to(map_location)
    return result
