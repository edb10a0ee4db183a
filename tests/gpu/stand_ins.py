"""Two array libraries on the test runtime, which use DLPack and streams as CuPy and JAX do.

Their work waits in a stream of their own until something is ordered after it, and they free an
array's memory in that stream as soon as it is dropped. So a missing wait gives NaN or a fault.
"""

import contextlib
import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p, py_object
from types import ModuleType, SimpleNamespace

import numpy as np

from softlane import _native

hooks = ctypes.CDLL(_native.__file__)
for name, result, arguments in [
    ("test_create_stream", c_void_p, [c_int]),
    ("test_order", None, [c_int, c_void_p, c_void_p]),
    ("test_allocate", c_void_p, [c_int, c_void_p, c_size_t]),
    ("test_free", None, [c_int, c_void_p, c_void_p]),
    ("test_copy", None, [c_int, c_void_p, c_void_p, c_void_p, c_size_t]),
    ("test_wait", c_bool, [c_int, c_void_p]),
]:
    getattr(hooks, name).restype, getattr(hooks, name).argtypes = result, arguments

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CPU, CUDA = 1, 2


def _moved(capsule, kind, index):
    """Sets the device of a capsule's tensor, which follows its data pointer."""
    try:
        tensor = capsule_pointer(capsule, b"dltensor_versioned") + 32
    except ValueError:
        tensor = capsule_pointer(capsule, b"dltensor")
    (c_int * 2).from_address(tensor + 8)[:] = [kind, index]
    return capsule


class _Memory:
    def __init__(self, device, stream, like):
        self.device, self.stream = device, stream
        self.address = hooks.test_allocate(device, stream, max(like.nbytes, 1))
        self.__array_interface__ = like.__array_interface__ | {"data": (self.address, False)}

    def __del__(self):
        hooks.test_free(self.device, self.stream, self.address)


def _library(name, is_read_only):
    module = ModuleType(name)
    streams = [hooks.test_create_stream(device) for device in range(2)]

    class Array:
        """`layout` is a NumPy array over the device's memory, which only get() may read."""

        __module__ = name

        def __init__(self, layout, device):
            self.layout, self.index, self.dtype = layout, device, layout.dtype

        def __dlpack_device__(self):
            return CUDA, self.index

        def __dlpack__(self, *, stream=None, **options):
            assert stream != 0, "DLPack does not allow it"
            hooks.test_order(self.index, streams[self.index], stream)
            return _moved(self.layout.__dlpack__(**options), CUDA, self.index)

    def put(x, device=0):
        x = np.array(x, order="K")
        memory = _Memory(device, streams[device], x)
        if x.size > 0:
            hooks.test_copy(device, streams[device], memory.address, x.ctypes.data, x.nbytes)
        layout = np.asarray(memory)
        if is_read_only:
            layout.flags.writeable = False
        return Array(layout, device)

    def get(array):
        assert hooks.test_wait(array.index, streams[array.index])
        return array.layout.copy(order="K")

    def from_dlpack(source):
        kind, device = source.__dlpack_device__()
        assert kind == CUDA
        capsule = _moved(source.__dlpack__(stream=streams[device], max_version=(1, 0)), CPU, 0)
        return Array(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)), device)

    @contextlib.contextmanager
    def side_stream():
        usual, streams[0] = streams[0], hooks.test_create_stream(0)
        try:
            yield
        finally:
            streams[0] = usual

    module.ndarray, module.from_dlpack = Array, from_dlpack
    module.cuda = SimpleNamespace(
        get_current_stream=lambda device: SimpleNamespace(ptr=streams[device])
    )
    return module, SimpleNamespace(put=put, get=get, side_stream=side_stream)


def like_cupy(monkeypatch):
    module, library = _library("cupy", is_read_only=False)
    monkeypatch.setitem(sys.modules, "cupy", module)
    return library


def like_jax(monkeypatch):
    """Its arrays are read-only, and softlane cannot know its streams."""
    module, library = _library("unknown_arrays", is_read_only=True)
    monkeypatch.setitem(sys.modules, "unknown_arrays", module)
    return library
