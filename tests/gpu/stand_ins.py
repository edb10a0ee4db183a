"""Array libraries on the test runtime, which use DLPack and streams as CuPy, JAX and PyTorch do.

Their work waits in a stream of their own until something is ordered after it, and they free an
array's memory in that stream as soon as it is dropped. So a missing wait gives NaN or a fault.
"""

import contextlib
import ctypes
import math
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
    ("test_begin_capture", None, [c_void_p]),
    ("test_end_capture", c_void_p, [c_void_p]),
    ("test_instantiate_again", c_bool, [c_void_p]),
    ("test_break_kernels", None, [c_char_p]),
    ("test_launch_graph", c_bool, [c_void_p, c_void_p]),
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
    """`pool` is a list that keeps what a graph may use, or None outside a capture."""

    def __init__(self, device, stream, size, pool=None):
        self.device, self.stream = device, stream
        if pool is not None:
            # As a caching allocator does, it takes memory that is no part of the graph.
            self.stream = hooks.test_create_stream(device)
            pool.append(self)
        self.address = hooks.test_allocate(device, self.stream, max(size, 1))
        if pool is not None:
            _unfinished.append((device, self.stream))

    def array(self, shape, dtype, strides):
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": tuple(shape),
            "typestr": np.dtype(dtype).str,
            "strides": tuple(strides),
        }
        return np.asarray(self)

    def __del__(self):
        hooks.test_free(self.device, self.stream, self.address)


# The streams on which memory was allocated during a capture.
_unfinished = []
# A copy may read its source long after the array that it fills has been dropped.
_sources = []


class _Device(contextlib.nullcontext):
    type = "cuda"

    def __init__(self, index):
        super().__init__()
        self.index = index


class _Array:
    """`layout` is a NumPy array over the device's memory, which only get() may read."""

    def __init__(self, layout, device):
        self.layout, self.device, self.dtype = layout, _Device(device), layout.dtype

    def __dlpack_device__(self):
        return CUDA, self.device.index

    def __dlpack__(self, *, stream=None, **options):
        assert stream != 0, "DLPack does not allow it"
        index = self.device.index
        hooks.test_order(index, self.library.streams[index], stream)
        return _moved(self.layout.__dlpack__(**options), CUDA, index)


class _Library:
    """Installs a module of this name, whose arrays are of a subclass of `base`."""

    def __init__(self, monkeypatch, name, base=_Array, is_read_only=False):
        self.streams = [hooks.test_create_stream(device) for device in range(2)]
        self.is_read_only, self.pool = is_read_only, None
        self.Array = type("Array", (base,), {"__module__": name, "library": self})
        self.module = ModuleType(name)
        self.module.from_dlpack = self.from_dlpack
        monkeypatch.setitem(sys.modules, name, self.module)

    def allocate(self, size, device):
        return _Memory(device, self.streams[device], size, self.pool)

    def put(self, x, device=0):
        x = np.array(x, order="K")
        layout = self.allocate(x.nbytes, device).array(x.shape, x.dtype, x.strides)
        array = self.Array(layout, device)
        self.assign(array, x)
        if self.is_read_only:
            layout.flags.writeable = False
        return array

    def assign(self, array, x):
        _sources.append(x)
        index = array.device.index
        if x.size > 0:
            hooks.test_copy(
                index, self.streams[index], array.layout.ctypes.data, x.ctypes.data, x.nbytes
            )

    def get(self, array):
        assert hooks.test_wait(array.device.index, self.streams[array.device.index])
        return array.layout.copy(order="K")

    def from_dlpack(self, source):
        kind, device = source.__dlpack_device__()
        assert kind == CUDA
        capsule = source.__dlpack__(stream=self.streams[device], max_version=(1, 0))
        _moved(capsule, CPU, 0)
        return self.Array(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)), device)

    @contextlib.contextmanager
    def side_stream(self):
        usual, self.streams[0] = self.streams[0], hooks.test_create_stream(0)
        try:
            yield
        finally:
            self.streams[0] = usual

    def capture(self, work):
        """Returns what `work()` does, and a function that replays it."""
        stream, pool = self.streams[0], []
        self.pool = pool
        hooks.test_begin_capture(stream)
        try:
            result = work()
        finally:
            graph, self.pool = hooks.test_end_capture(stream), None
        assert graph is not None, "the capture was spoiled"
        while _unfinished:
            assert hooks.test_wait(*_unfinished.pop())

        def replay(_pool=pool):
            assert hooks.test_launch_graph(graph, stream), "the graph cannot be launched"

        replay.graph = graph
        return result, replay


def like_cupy(monkeypatch):
    current = [0]

    class Device(_Device):
        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    class Array(_Array):
        def __init__(self, first, second, memory=None, strides=None):
            if memory is not None:
                first, second = memory.array(first, second, strides), memory.device
            super().__init__(first, second)
            self.device = Device(second)

    library = _Library(monkeypatch, "cupy", Array)
    cupy = library.module
    cupy.ndarray = library.Array
    cupy.empty = lambda count, dtype: SimpleNamespace(
        data=library.allocate(count * dtype.itemsize, current[-1])
    )
    cupy.cuda = SimpleNamespace(
        get_current_stream=lambda device: SimpleNamespace(ptr=library.streams[device])
    )
    return library


def like_jax(monkeypatch):
    """Its arrays are read-only, and softlane cannot know its streams."""
    return _Library(monkeypatch, "unknown_arrays", is_read_only=True)


def like_torch(monkeypatch):
    """It keeps a current device of its own, as PyTorch does until GPU 0 has a context."""
    current = [0]

    class Tensor(_Array):
        requires_grad = is_nested = False
        is_cuda = True

        def is_neg(self):
            return False

        def is_inference(self):
            return True

        def data_ptr(self):
            return self.layout.ctypes.data

        def detach(self):
            return self

        def __dlpack__(self, **options):
            if self.device.index != current[-1]:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return super().__dlpack__(**options)

    class Strided:
        """Equal to the `layout` of any of these arrays."""

        __array_ufunc__ = __hash__ = None

        def __ne__(self, other):
            return False

    @contextlib.contextmanager
    def device(place):
        current.append(place.index)
        yield
        current.pop()

    def empty_strided(shape, strides, dtype, device):
        size = np.dtype(dtype).itemsize
        memory = library.allocate(math.prod(shape) * size, device.index)
        layout = memory.array(shape, dtype, [stride * size for stride in strides])
        return library.Array(layout, device.index)

    library = _Library(monkeypatch, "torch", Tensor)
    vars(library.module).update(
        Tensor=library.Array,
        strided=Strided(),
        float64=np.float64,
        uint8=np.uint8,
        version=SimpleNamespace(hip=None),
        empty_strided=empty_strided,
        cuda=SimpleNamespace(
            device=device,
            is_initialized=lambda: True,
            current_stream=lambda index: SimpleNamespace(cuda_stream=library.streams[index]),
        ),
    )
    return library
