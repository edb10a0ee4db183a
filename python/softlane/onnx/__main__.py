"""Converts an ONNX model to use softlane's ops. External data goes to one file, <output>.data."""

import argparse
import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from softlane._replace import replacing
from softlane.onnx._convert import convert_in_place

# ONNX asks for offsets that can be mapped into memory on any system.
_ALIGNMENT = 1 << 16


def _external_tensors(message: Any) -> Iterator[Any]:
    """Yields the tensors anywhere in a model whose data lies in a file."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _external_tensors(child)


def _gather_data(tensors: list[Any], folder: Path, data: BinaryIO, name: str) -> None:
    """Copies the tensors' files in `folder` to `data`, and points the tensors at it."""
    extents: dict[Path, tuple[int, int]] = {}
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        if location.is_absolute() or ".." in location.parts or not location.parts:
            raise ValueError(
                f"the data of {tensor.name!r} is at {str(location)!r}, but must be in the model's "
                "folder"
            )
        if location not in extents:
            start = data.seek(-data.tell() % _ALIGNMENT, 1)
            with (folder / location).open("rb") as source:
                shutil.copyfileobj(source, data)
            extents[location] = start, data.tell() - start
        start, size = extents[location]
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(
                f"the data of {tensor.name!r} is {length} bytes from byte {offset}, but "
                f"{str(location)!r} has {size}"
            )
        del tensor.external_data[:]
        for key, value in (("location", name), ("offset", start + offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))


def _check_targets(source: Path, tensors: list[Any], target: Path, data: Path) -> None:
    """Refuses to overwrite a part of the input, unless the output replaces all of it."""
    parts = {
        (source.parent / entry.value).resolve()
        for tensor in tensors
        for entry in tensor.external_data
        if entry.key == "location"
    }
    is_lost = target.resolve() in parts
    if tensors and target.resolve() != source.resolve():
        is_lost |= data.resolve() in {source.resolve(), *parts}
    if is_lost:
        raise ValueError(
            f"output is {target}, but neither it nor {data.name} may be a file that {source} needs"
        )


def _convert_file(source: Path, target: Path) -> str:
    import onnx  # noqa: PLC0415 - so that its absence is reported as any other fault
    from google.protobuf.message import DecodeError  # noqa: PLC0415

    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise ValueError(f"{source} is not an ONNX model")
    summary = convert_in_place(model)

    tensors = list(_external_tensors(model))
    data = target.with_name(f"{target.name}.data")
    _check_targets(source, tensors, target, data)
    # Nothing is replaced until all is written, so the output may be the input.
    with contextlib.ExitStack() as drafts:
        file = drafts.enter_context(replacing(target))
        if tensors:
            _gather_data(tensors, source.parent, drafts.enter_context(replacing(data)), data.name)
        file.write(model.SerializeToString())
        file.flush()
    return summary


def main() -> None:
    """Converts the model that the command line names."""
    parser = argparse.ArgumentParser("python -m softlane.onnx", description=__doc__)
    parser.add_argument("input", type=Path, help="the model to read")
    parser.add_argument("output", type=Path, help="where to write it")
    options = parser.parse_args()
    if not options.output.parent.is_dir() or options.output.is_dir():
        parser.error(f"output is {options.output}, but must be a file in a folder that exists")
    try:
        print(_convert_file(options.input, options.output))
    except ImportError as error:
        sys.exit(f"softlane.onnx: {error}; pip install 'softlane[onnx]'")
    except (OSError, ValueError) as error:
        sys.exit(f"softlane.onnx: {error}")


if __name__ == "__main__":
    main()
