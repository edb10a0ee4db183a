"""No way of writing a file loses the old one, its permissions or a part of the new one."""

import io
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import softlane as sl


@pytest.fixture(params=["save", "onnx"])
def write(request, tmp_path_factory):
    """Returns a function that writes to a path, and the bytes that it should leave there."""
    if request.param == "save":
        expected = safetensors.numpy.save({"x": np.ones(2, np.float32)}, {"format": "pt"})
        return lambda path: sl.save({"x": sl.ones(2)}, path), expected
    model = request.getfixturevalue("onnx").parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    )
    source = tmp_path_factory.mktemp("source") / "model.onnx"
    source.write_bytes(model.SerializeToString())
    command = [sys.executable, "-m", "softlane.onnx", source]
    return lambda path: subprocess.run([*command, path], check=True), source.read_bytes()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_its_link(write, mode, tmp_path):
    write, expected = write
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    link.symlink_to(path)
    write(link)
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, expected)
    assert (link.is_symlink(), sorted(tmp_path.iterdir())) == (True, [path, link])
    assert path.stat().st_mtime > 0


def test_a_new_file_follows_the_umask(write, tmp_path):
    (tmp_path / "usual").touch()
    write[0](tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_named_pipe_is_written_to(write, tmp_path):
    write, expected = write
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe)
    assert (os.read(reader, 1000), pipe.is_fifo()) == (expected, True)
    os.close(reader)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        (
            {"__metadata__": sl.ones(1)},
            ValueError,
            "key '__metadata__', which safetensors reserves",
        ),
        ({(3,): sl.ones(1)}, TypeError, "has the key (3,), but needs strings or numbers"),
        ({"epoch": object()}, TypeError, "obj['epoch'] is of type object"),
    ],
)
def test_a_refused_save_keeps_the_old_file(entry, error, message, tmp_path):
    sl.save({"x": sl.ones(1)}, path := tmp_path / "weights")
    with pytest.raises(error, match=re.escape(message)):
        sl.save({"x": sl.zeros(1)} | entry, path)
    assert sl.load(path)["x"].tolist() == [1]


def test_a_full_disk_keeps_the_old_file(run_python, tmp_path):
    sl.save({"x": sl.ones(1)}, path := tmp_path / "weights")
    code = f"""
        import resource, softlane as sl
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            sl.save({{"x": sl.zeros(1000)}}, {str(path)!r})
        except OSError as error:
            print(error.strerror)"""
    assert run_python(code, PYTHONDONTWRITEBYTECODE="1") == "File too large"
    assert (sl.load(path)["x"].tolist(), list(tmp_path.iterdir())) == ([1], [path])


class Trickle(io.RawIOBase):
    """Takes seven bytes of each write, until it has `room`."""

    def __init__(self, room):
        self.content, self.room = b"", room

    def write(self, data):
        part = bytes(data[: min(7, self.room - len(self.content))])
        self.content += part
        return len(part)


def test_an_unbuffered_file_gets_everything_or_the_save_fails():
    sl.save({"x": sl.arange(100)}, file := Trickle(10000))
    assert safetensors.numpy.load(file.content)["x"].tolist() == list(range(100))
    with pytest.raises(OSError, match="f took no more"):
        sl.save({"x": sl.arange(100)}, Trickle(100))
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader, "rb"), open(writer, "wb", 0) as file, pytest.raises(BlockingIOError):
        sl.save({"x": sl.zeros(1_000_000)}, file)


def test_an_unbuffered_pipe_is_read_to_its_end():
    reader, writer = os.pipe()

    def send():
        with open(writer, "wb", 0) as file:
            sl.save({"x": sl.arange(100_000)}, file)

    with ThreadPoolExecutor() as pool, open(reader, "rb", 0) as file:
        pool.submit(send)
        assert sl.load(file)["x"].tolist() == list(range(100_000))


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64"])
def test_integers_of_any_size_load_as_int64(torch, name):
    limits = np.iinfo(name)
    values = [[limits.min, 1], [2, min(limits.max, 2**63 - 1)]]
    theirs = torch.tensor(values, dtype=getattr(torch, name))
    content = pytest.importorskip("safetensors.torch").save({"x": theirs, "none": theirs[:0]})
    loaded = sl.load(io.BytesIO(content))
    for x in (loaded["x"], sl.tensor(theirs), sl.tensor(theirs.numpy())):
        assert (x.dtype, x.tolist()) == (sl.int64, values)
    assert loaded["none"].shape == (0, 2)


def test_bad_files_are_refused():
    def load(array):
        return sl.load(io.BytesIO(safetensors.numpy.save({"x": array})))

    with pytest.raises(ValueError, match="is not a safetensors file"):
        sl.load(io.BytesIO(b"not weights"))
    with pytest.raises(TypeError, match="'x' has dtype C64"):
        load(np.zeros(1, np.complex64))
    with pytest.raises(TypeError, match="'x' holds 9223372036854775808, but must fit int64"):
        load(np.uint64([2**63]))
