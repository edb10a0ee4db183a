"""Weights and checkpoints in safetensors files."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from softlane._interop import dtype_name
from softlane._native import Tensor
from softlane._replace import replacing
from softlane._tensor import checkpoints, safetensors
from softlane._tensor.kinds import DeviceLike
from softlane._tensor.methods import to_bytes

# The entry of the metadata that has the outline.
_OUTLINE = "softlane.outline"


def _pieces(x: checkpoints.Stored, entry: safetensors.Entry) -> Iterator[bytes]:
    """Yields the bytes in row-major order, so few at a time that no copy is large."""
    if entry.nbytes <= safetensors.PIECE_BYTES:
        if isinstance(x, Tensor):
            yield to_bytes(x)
        else:
            yield (x if entry.dtype == "bfloat16" else x.astype(entry.stored, copy=False)).tobytes()
        return
    rows = safetensors.PIECE_BYTES // (entry.nbytes // len(x))
    for first in range(0, len(x), max(rows, 1)):
        part = x[first : first + rows] if rows else x[first]
        yield from _pieces(part, entry._replace(shape=tuple(part.shape)))


def save(obj: Any, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Writes a safetensors file. A path gets it whole, or not at all.

    Args:
        obj: A `state_dict()`, a tensor, or dicts and lists of tensors, NumPy's arrays, numbers,
            strings and None.
    """
    outline, stored = checkpoints.take_apart(obj)
    metadata = {"format": "pt", _OUTLINE: json.dumps(outline)}
    entries = {
        name: safetensors.Entry(dtype_name(x.dtype), tuple(x.shape)) for name, x in stored.items()
    }
    header, order = safetensors.header_for(entries, metadata)
    pieces = itertools.chain([header], *(_pieces(stored[name], entries[name]) for name in order))
    with replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        safetensors.write(file, pieces)


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: DeviceLike | None = None,
    *,
    weights_only: bool = True,  # noqa: ARG001
) -> Any:
    """Returns what `save` has written, or the named tensors of any other safetensors file.

    They go to the CPU or to `map_location`, and integers of any size become int64. No code is run.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(Path(f).open("rb")) if isinstance(f, str | os.PathLike) else f
        try:
            entries, metadata = safetensors.read_header(file)
            arrays = {
                name: (safetensors.read_array(file, entry), entry.dtype)
                for name, entry in entries.items()
            }
        except safetensors.FormatError as error:
            raise ValueError(f"load: {f} is not a safetensors file ({error})") from None
    filler = checkpoints.Filler(arrays, map_location)
    if _OUTLINE not in metadata:
        return {name: filler.tensor(name) for name in sorted(entries)}
    try:
        return filler.filled(json.loads(metadata[_OUTLINE]))
    except RecursionError:
        raise ValueError(f"load: {f} has a {_OUTLINE} that is nested too deeply") from None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"load: {f} has a damaged {_OUTLINE} ({error!r})") from None
