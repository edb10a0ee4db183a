"""No way of writing a file loses the old one, its permissions or a part of the new one."""

import io
import json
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
        sl.save({"x": sl.ones(2)}, file := io.BytesIO())
        assert safetensors.numpy.load(file.getvalue())["x"].tolist() == [1, 1]
        return lambda path: sl.save({"x": sl.ones(2)}, path), file.getvalue()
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
        ({"name": np.array(["a"])}, TypeError, "is of type ndarray and dtype <U1"),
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


def round_trip(obj):
    sl.save(obj, file := io.BytesIO())
    return sl.load(io.BytesIO(file.getvalue()))


def test_keys_keep_their_order():
    x, labels = round_trip({"x": sl.ones(1).half(), "labels": sl.tensor([7])}).values()
    assert (x.tolist(), labels.tolist()) == ([1], [7])


@pytest.mark.parametrize("extra", [{}, {"epoch": 3}])
def test_parameters_and_shared_tensors_load_as_they_were_saved(extra):
    weight, leaf = sl.nn.Parameter(sl.ones(2)), sl.zeros(2, requires_grad=True)
    saved = {"a": weight, "b": weight, "tied": weight.detach(), "leaf": leaf, **extra}
    loaded = round_trip(saved)
    assert loaded["a"] is loaded["b"]
    for name in ("a", "tied", "leaf"):
        forms = [(type(x[name]), x[name].requires_grad) for x in (loaded, saved)]
        assert forms[0] == forms[1]
    loaded["tied"] += 1
    assert (loaded["a"].tolist(), loaded["leaf"].tolist()) == ([2, 2], [0, 0])


def test_other_readers_find_each_name_of_a_state_dict():
    x = sl.arange(3)
    sl.save({"embedding": x, "head": x}, file := io.BytesIO())
    found = safetensors.numpy.load(file.getvalue())
    assert {k: v.tolist() for k, v in found.items()} == {"embedding": [0, 1, 2], "head": [0, 1, 2]}


def test_numpys_values_load_as_they_were_saved():
    saved = [np.float32(0.1), np.int64(3), np.True_, np.float64(2), np.array(4, np.uint8)]
    saved += [np.arange(6, dtype=np.int32).reshape(2, 3).T, np.zeros((0, 2))]
    for own, original in zip(round_trip(saved), saved, strict=True):
        assert type(own) is type(original)
        np.testing.assert_array_equal(own, original, strict=True)
    assert round_trip({np.int64(1): np.arange(2.0).astype(">f4")})[1].tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (1500, 2000)])
def test_a_large_view_is_written_in_order(shape):
    values = np.arange(3_000_000, dtype=np.float32).reshape(shape[::-1]).T
    sl.save({"x": sl.from_numpy(values)}, file := io.BytesIO())
    np.testing.assert_array_equal(safetensors.numpy.load(file.getvalue())["x"], values)
    np.testing.assert_array_equal(sl.load(io.BytesIO(file.getvalue()))["x"].numpy(), values)


def test_saving_needs_little_memory_and_loading_holds_the_data_once(run_python, tmp_path):
    code = """
        import softlane as sl
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        {}
        before = peak()
        {}
        print(peak() - before)"""
    path = repr(str(tmp_path / "weights"))
    assert int(run_python(code.format("x = sl.ones(50, 1 << 20)", f"sl.save([x], {path})"))) < 30
    assert int(run_python(code.format("", f"sl.load({path})"))) < 230


def test_a_huge_file_of_another_format_is_refused_unread(run_python, tmp_path):
    with (path := tmp_path / "archive").open("wb") as file:
        file.write(b"PK\3\4\0\0\x08\x08")
        file.truncate(8 << 30)
    code = f"""
        import resource, softlane as sl
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
        try:
            sl.load({str(path)!r})
        except ValueError as error:
            print(error)"""
    assert "is not a safetensors file (its header would have" in run_python(code)


ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([], "no JSON object"),
        ({"x": {}}, "'x' lacks a dtype"),
        ({"x": ENTRY | {"shape": [2]}}, "the shape and the offsets of 'x' disagree"),
        ({"x": ENTRY, "y": ENTRY}, "'y' does not start where"),
        ({"x": ENTRY | {"shape": [2**40], "data_offsets": [0, 2**42]}}, "it has 4 bytes"),
        ({"x": ENTRY, "__metadata__": {"softlane.outline": "[" * 100_000}}, "nested too deeply"),
        ({"x": ENTRY, "__metadata__": {"softlane.outline": '{"tensor": "y"}'}}, "damaged"),
    ],
)
def test_a_damaged_header_is_named(header, message):
    text = json.dumps(header).encode()
    with pytest.raises(ValueError, match=message):
        sl.load(io.BytesIO(len(text).to_bytes(8, "little") + text + bytes(4)))
