"""The safetensors format, a tensor at a time: a length, a JSON header, and the tensors' bytes."""

import errno
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt

# The format keeps its metadata under this name.
METADATA = "__metadata__"
# NumPy has no bfloat16, so that is held as the bits of a float16.
DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
_CODES = {name: code for code, name in DTYPES.items()}
# As in the format's own library.
_MOST_HEADER_BYTES = 100_000_000
# So much of a tensor is copied or read at a time.
PIECE_BYTES = 4 << 20


class Entry(NamedTuple):
    """A tensor's dtype, by its name in NumPy, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def stored(self) -> np.dtype[Any]:
        """The dtype of the bytes."""
        return np.dtype(self.dtype.replace("bfloat", "float")).newbyteorder("<")

    @property
    def nbytes(self) -> int:
        """The size in the file."""
        return math.prod(self.shape) * self.stored.itemsize


class FormatError(ValueError):
    """Says why a file is not safetensors."""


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
            raise OSError(code, "save: f took no more, and the file is incomplete")
        rest = memoryview(rest)[taken:]


def header_for(entries: Mapping[str, Entry], metadata: dict[str, str]) -> tuple[bytes, list[str]]:
    """Returns the start of a file, and the order in which the tensors must follow."""
    # The widest first, so that each is aligned.
    order = sorted(entries, key=lambda name: -entries[name].stored.itemsize)
    offsets, end = {}, 0
    for name in order:
        offsets[name] = [end, end := end + entries[name].nbytes]
    fields = {
        name: {"dtype": _CODES[dtype], "shape": shape, "data_offsets": offsets[name]}
        for name, (dtype, shape) in entries.items()
    }
    text = json.dumps({METADATA: metadata, **fields}, separators=(",", ":"), ensure_ascii=False)
    header = text.encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise ValueError(
            f"save: the names and plain values of obj take {len(header)} bytes, but may take "
            f"{_MOST_HEADER_BYTES}; save long lists as tensors"
        )
    return len(header).to_bytes(8, "little") + header, order


def write(file: BinaryIO, pieces: Iterator[bytes]) -> None:
    """Writes all of each piece."""
    for piece in pieces:
        _write_all(file, piece)


def _pieces(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size > 0:
        if not (piece := file.read(min(size, PIECE_BYTES))):
            raise FormatError(f"it ends {size} bytes early")
        size -= len(piece)
        yield piece


def _entry(name: str, fields: Any) -> tuple[int, Entry]:
    """Returns where a tensor starts, and its form."""
    try:
        code, shape, (start, end) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise FormatError(f"{name!r} lacks a dtype, a shape or its offsets") from None
    if not isinstance(code, str) or code not in DTYPES:
        raise TypeError(f"load: {name!r} has dtype {code}, but must be in {', '.join(DTYPES)}")
    entry = Entry(DTYPES[code], shape)
    are_sizes = all(type(n) is int and n >= 0 for n in (*shape, start, end))
    if not are_sizes or entry.nbytes != end - start:
        raise FormatError(f"the shape and the offsets of {name!r} disagree")
    return start, entry


def read_header(file: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns the tensors in the order of their bytes, and the metadata."""
    size = int.from_bytes(b"".join(_pieces(file, 8)), "little")
    if size > _MOST_HEADER_BYTES:
        raise FormatError(f"its header would have {size} bytes")
    text = b"".join(_pieces(file, size))
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its header is no JSON: {error}") from None
    if not isinstance(header, dict) or not isinstance(header.get(METADATA) or {}, dict):
        raise FormatError("its header or its metadata is no JSON object")
    metadata, entries, end = header.pop(METADATA, None) or {}, {}, 0
    found = {name: _entry(name, fields) for name, fields in header.items()}
    for name in sorted(found, key=lambda name: (found[name][0], found[name][1].nbytes)):
        start, entries[name] = found[name]
        if start != end:
            raise FormatError(f"{name!r} does not start where the tensor before it ends")
        end += entries[name].nbytes
    # This spares the memory for tensors that a damaged header only claims.
    if isinstance(file, io.BufferedReader | io.FileIO | io.BytesIO) and file.seekable():
        here = file.tell()
        left = file.seek(0, io.SEEK_END) - file.seek(here)
        if left != end:
            raise FormatError(f"it has {left} bytes of tensors, and its header says {end}")
    return entries, metadata


def read_array(file: BinaryIO, entry: Entry) -> npt.NDArray[Any]:
    """Returns the next tensor."""
    array, at = np.empty(entry.shape, entry.stored), 0
    room = array.reshape(-1).view(np.uint8)
    for piece in _pieces(file, entry.nbytes):
        room[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
        at += len(piece)
    return array.astype(entry.stored.newbyteorder("="), copy=False)
