"""Weights and checkpoints in safetensors files."""

import errno
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from softlane._interop import dtype_name
from softlane._native import Tensor
from softlane._replace import replacing
from softlane._tensor import checkpoints
from softlane._tensor.creation import tensor
from softlane._tensor.kinds import DeviceLike
from softlane._tensor.methods import from_bytes, to_bytes

_NAMES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "I64": "int64",
    "BOOL": "bool",
}  # fmt: skip
# Tensors have only one integer dtype, so these become int64.
_INTEGERS = {
    "I8": "i1", "I16": "<i2", "I32": "<i4", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8"
}  # fmt: skip
# The format keeps its metadata under this name.
_METADATA = "__metadata__"
# The entry there that has the outline of anything but a flat dict of tensors.
_OUTLINE = "softlane.outline"


def _safetensors(op: str) -> ModuleType:
    try:
        import safetensors  # noqa: PLC0415

        safetensors.TensorSpec  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{op} needs `pip install 'safetensors>=0.8'`") from error
    module: ModuleType = safetensors
    return module


def save(obj: Any, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Writes a safetensors file: whole, or not at all.

    Args:
        obj: A `state_dict()`, a tensor, or dicts and lists of tensors, numbers, strings and None.
    """
    safetensors = _safetensors("save")
    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt", _OUTLINE: json.dumps(checkpoints.outline_of(obj, tensors))}
    if isinstance(obj, Mapping) and all(
        isinstance(name, str) and isinstance(x, Tensor) for name, x in obj.items()
    ):
        if _METADATA in obj:
            raise ValueError(
                f"save: obj has the key {_METADATA!r}, which safetensors reserves; rename it"
            )
        tensors, metadata = dict(obj), {"format": "pt"}
    buffers = {name: np.frombuffer(to_bytes(x), np.uint8) for name, x in tensors.items()}
    specifications = {
        name: safetensors.TensorSpec(
            dtype=dtype_name(x.dtype),
            shape=list(x.shape),
            data_ptr=buffers[name].ctypes.data,
            data_len=buffers[name].size,
        )
        for name, x in tensors.items()
    }
    content = safetensors.serialize(specifications, metadata=metadata)
    if isinstance(f, str | os.PathLike):
        with replacing(f) as file:
            file.write(content)
    else:
        _write_all(f, content)


def _write_all(file: BinaryIO, content: bytes) -> None:
    """An unbuffered file may take only a part of each write."""
    rest: bytes | memoryview = content
    while rest:
        taken = file.write(rest)
        # Other objects with a `write` often take everything and return nothing.
        if taken is None and not isinstance(file, io.RawIOBase):
            return
        if not taken:
            code = errno.EAGAIN if taken is None else errno.EIO
            raise OSError(code, f"save: f took no more, with {len(rest)} bytes left to write")
        rest = memoryview(rest)[taken:]


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: DeviceLike | None = None,
    *,
    weights_only: bool = True,  # noqa: ARG001
) -> Any:
    """Returns what `save` has written, or the named tensors of any other safetensors file.

    They go to the CPU or to `map_location`, and integers of any size become int64. No code is run.
    """
    safetensors = _safetensors("load")
    content = Path(f).read_bytes() if isinstance(f, str | os.PathLike) else f.read()
    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise ValueError(f"load: {f} is not a safetensors file ({error})") from None
    result = {}
    for name, entry in sorted(entries):
        kind, shape = entry["dtype"], tuple(entry["shape"])
        if kind in _NAMES:
            values = from_bytes(entry["data"], shape, _NAMES[kind])
        elif kind in _INTEGERS:
            integers = np.frombuffer(entry["data"], _INTEGERS[kind]).reshape(shape)
            if integers.max(initial=0) >= 2**63:
                raise TypeError(f"load: {name!r} holds {integers.max()}, but must fit int64")
            values = tensor(integers)
        else:
            accepted = ", ".join([*_NAMES, *_INTEGERS])
            raise TypeError(f"load: {name!r} has dtype {kind}, but must be in {accepted}")
        result[name] = values.to(map_location)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    outline = (header.get(_METADATA) or {}).get(_OUTLINE)
    try:
        return result if outline is None else checkpoints.filled(json.loads(outline), result)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"load: {f} has a damaged {_OUTLINE} ({error!r})") from None
