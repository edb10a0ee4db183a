"""Puts unusual arguments in order for the native module, which reads plain arrays by itself."""

import contextlib
import math
import sys
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from softlane import _native

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_FLOATS_TEXT = "float16, bfloat16, float32 or float64"
# DLPack's codes for memory that the CPU can read: its own, and pinned for CUDA or ROCm.
_HOST_DEVICES = (1, 3, 11)
# Its codes for CUDA's device and managed memory, and for two of CUDA's streams.
_CUDA_DEVICES = (2, 13)
_DEFAULT_STREAM = 1
_PER_THREAD_STREAM = 2


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may never have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def locate(op: str, name: str, value: Any, written: bool) -> int | None:
    """Returns the GPU that another library's array is on, or -1 for the CPU.

    Returns None for anything else, and for an array that DLPack cannot describe, such as one that
    is split over devices. Raises for an array that is not usable.
    """
    if _is_instance(value, "jax.core", "Tracer"):
        raise TypeError(
            f"{op}: {name} is traced by jax.jit, grad or vmap, but only eager JAX arrays work"
        )
    # DLPack cannot describe PyArrow's nulls, which NumPy reads as NaN.
    is_for_numpy = isinstance(value, np.ndarray | np.generic) or (
        _is_instance(value, "pyarrow", "Array") and not written
    )
    if is_for_numpy or not hasattr(value, "__dlpack__"):
        return None
    library = _native if isinstance(value, _native.Tensor) else sys.modules.get("torch")
    is_tracked = library is not None and isinstance(value, library.Tensor) and value.requires_grad
    if library is not None and is_tracked and (written or library.is_grad_enabled()):
        raise TypeError(
            f"{op}: {name} requires a gradient, but this function is not seen by autograd; "
            f"pass {name}.detach(), or for PyTorch use softlane.torch"
        )
    if _is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            raise TypeError(f"{op}: {name} is sparse, nested or lazily negated, but must be dense")
        if value.device.type == "cpu":
            return -1
        if value.device.type == "cuda" and torch.version.hip is None:
            return int(value.device.index)
    elif written and _is_instance(value, "jax", "Array"):
        raise ValueError(f"{op}: out is a JAX array, which is read-only, but must be writable")
    else:
        try:
            kind, index = value.__dlpack_device__()
        except (AttributeError, BufferError, TypeError):
            return None
        if kind in _HOST_DEVICES:
            return -1
        if kind in _CUDA_DEVICES:
            return int(index)
    raise RuntimeError(
        f"{op}: {name} is on {getattr(value, 'device', 'another device')}, but softlane runs on "
        "cpu and on NVIDIA's cuda only; move it with .to('cpu')"
    )


def current_stream(value: Any, device: int) -> tuple[int, object] | None:
    """Returns the stream that the library of a GPU array now works on, and what keeps it alive."""
    if isinstance(value, _native.Tensor):
        return 0, None
    if _is_instance(value, "torch", "Tensor"):
        stream = sys.modules["torch"].cuda.current_stream(device)
        return stream.cuda_stream, stream
    if _is_instance(value, "cupy", "ndarray"):
        stream = sys.modules["cupy"].cuda.get_current_stream(device)
        # The per-thread stream would be another one on the thread that frees the result.
        return None if stream.ptr == _PER_THREAD_STREAM else (stream.ptr, stream)
    return None


def is_capturing(device: int) -> bool:
    """Returns whether PyTorch or CuPy is capturing a graph on this thread's stream of a GPU."""
    streams = []
    torch, cupy = (sys.modules.get(name) for name in ("torch", "cupy"))
    if torch is not None and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(device).cuda_stream)
    if cupy is not None:
        streams.append(cupy.cuda.get_current_stream(device).ptr)
    return any(_native.cuda_stream_is_capturing(device, stream) for stream in streams)


def has_graph_memory(value: Any) -> bool:
    """Returns whether an array's library keeps what a captured call frees for that graph alone."""
    return _is_instance(value, "torch", "Tensor")


def export_capsule(op: str, name: str, value: Any, stream: int) -> object:
    """Returns the DLPack capsule of a GPU array, which work on `stream` may then use."""
    if isinstance(value, _native.Tensor) or _is_instance(value, "torch", "Tensor"):
        value = value.detach()
    return capsule_of(op, name, value, stream or _DEFAULT_STREAM)


def capsule_of(op: str, name: str, value: Any, stream: int | None) -> object:
    """Returns an array's DLPack capsule, of the newest kind that its library has."""
    # Unless it is told not to, a library may hand over a copy, and a write to that would be lost.
    copy = False if name == "out" else None
    # PyTorch exports only from its current device, of which it keeps a record apart from CUDA's.
    is_torch_gpu = _is_instance(value, "torch", "Tensor") and value.is_cuda
    scope = (
        sys.modules["torch"].cuda.device(value.device) if is_torch_gpu else contextlib.nullcontext()
    )
    try:
        with scope:
            try:
                return value.__dlpack__(stream=stream, max_version=(1, 0), copy=copy)
            except TypeError:
                return value.__dlpack__(stream=stream)
    except BufferError as error:
        raise TypeError(f"{op}: {name} could not be read by DLPack ({error})") from error


def refuse_gpu_array(op: str, name: str, value: Any, is_target: bool) -> NoReturn:
    """Raises for a GPU array that the native module cannot view. Nothing there is converted."""
    dtype = dtype_name(getattr(value, "dtype", "unknown"))
    if dtype in _FLOATS and name == "out":
        raise ValueError(f"{op}: out is read-only, but must be writable")
    others = ", or hold integer labels" if is_target else ""
    raise TypeError(f"{op}: {name} has dtype {dtype}, but on a GPU must be {_FLOATS_TEXT}{others}")


def allocate_like(op: str, like: Any, shape: list[int], strides: list[int], dtype: str) -> Any:
    """Returns a new GPU array from the library of `like`, or None if softlane is to allocate it.

    The graphs of PyTorch and CuPy, and `record_stream`, work only with their own memory.
    """
    if _is_instance(like, "cupy", "ndarray"):
        cupy = sys.modules["cupy"]
        element = numpy_bfloat16(op) if dtype == "bfloat16" else np.dtype(dtype)
        with like.device:
            memory = cupy.empty(math.prod(shape), element).data
            return cupy.ndarray(shape, element, memory, [s * element.itemsize for s in strides])
    if not _is_instance(like, "torch", "Tensor"):
        return None
    torch = sys.modules["torch"]
    try:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=like.device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{op}: could not allocate the result ({error})") from error


class Export:
    """A result on its way to another library."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self._array.__dlpack_device__()
        return device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        # No stream needs to wait: the result is complete, or on the default stream as a tensor is.
        return _native.finish_capsule(self._array.__dlpack__(**options), False)


def as_numpy(op: str, name: str, value: Any) -> npt.NDArray[Any]:
    """Returns anything on the host as a NumPy array, of whatever dtype."""
    if _is_instance(value, "numpy.ma", "MaskedArray"):
        raise TypeError(
            f"{op}: {name} is a masked array, but must be a plain one; for logits, "
            f"{name}.filled(-np.inf) gives masked entries probability 0"
        )
    gpu = locate(op, name, value, written=name == "out")
    try:
        if gpu is None and name != "out":
            return np.asarray(value)
        if _is_instance(value, "torch", "Tensor") or isinstance(value, _native.Tensor):
            value = value.detach()
        if name != "out" and dtype_name(getattr(value, "dtype", "")) == "bfloat16":
            # NumPy takes no bfloat16 by DLPack, and float32 holds every value of it.
            value = value.float() if hasattr(value, "float") else value.astype("float32")
        return value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(
            f"{op}: {name} must be an array of {_FLOATS_TEXT}, or nested lists of equal lengths, "
            f"but could not be read as one ({error})"
        ) from error


def _viewable(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Copies only if the byte order is foreign or a stride is not a whole number of elements."""
    if array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def to_numpy(op: str, name: str, value: Any, is_target: bool) -> npt.NDArray[Any]:
    """Returns an input as a NumPy array that the native module can view."""
    array = as_numpy(op, name, value)
    kind = array.dtype.kind
    if kind in "biu" and not is_target:
        return array.astype(np.float64)
    if kind in "iu" or array.dtype.type.__name__ in _FLOATS:
        return _viewable(array)
    is_array = hasattr(value, "dtype") or isinstance(value, list | tuple)
    found = f"has dtype {array.dtype}" if is_array else f"is of type {type(value).__name__}"
    others = "integer labels" if is_target else "integers or booleans"
    raise TypeError(f"{op}: {name} {found}, but must be an array of {_FLOATS_TEXT}, or of {others}")


def to_mask(op: str, name: str, value: Any) -> npt.NDArray[Any]:
    """The same for a mask, whose dtype says what it means and so is left as it is."""
    return _viewable(as_numpy(op, name, value))


def writable_numpy(op: str, out: Any) -> npt.NDArray[Any]:
    """Returns `out` as an array that the native module can write to, or else a stand-in."""
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"{op}: out is of type {type(out).__name__}, but must be an array")
    array = as_numpy(op, "out", out)
    if array.dtype.type.__name__ not in _FLOATS:
        raise TypeError(f"{op}: out has dtype {array.dtype}, but must be {_FLOATS_TEXT}")
    if not array.flags.writeable:
        raise ValueError(f"{op}: out is read-only, but must be writable")
    return _viewable(array)


def finish_out(out: Any, written: npt.NDArray[Any] | None) -> None:
    """Completes a write to `out`, which went through `written` unless that is None."""
    if written is not None and not np.may_share_memory(out, written):
        out[...] = written
    # So that autograd refuses to use a saved value that has been overwritten.
    if isinstance(out, _native.Tensor):
        _native.note_change(out)
    if _is_instance(out, "torch", "Tensor") and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)


def adopt(result: Any, like: Any) -> Any:
    """Returns the DLPack array `result` as an array of the library that `like` belongs to."""
    result = Export(result)
    if hasattr(like, "__array_namespace__"):
        adopted = like.__array_namespace__().from_dlpack(result)
        # JAX can show the host as several devices, which are all the same to DLPack.
        device = getattr(like, "device", None)
        return adopted if getattr(adopted, "device", None) == device else adopted.to_device(device)
    for kind in type(like).__mro__:
        library = sys.modules.get(kind.__module__.partition(".")[0])
        if library is not None and hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)
    return result if result.__dlpack_device__()[0] in _CUDA_DEVICES else np.from_dlpack(result)


def dtype_name(dtype: Any) -> str:
    """Returns NumPy's name for a dtype of any library."""
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype).rpartition(".")[2]


def numpy_bfloat16(op: str) -> np.dtype[Any]:
    """Returns the bfloat16 dtype, which NumPy does not have by itself."""
    try:
        import ml_dtypes  # noqa: PLC0415
    except ImportError as error:
        raise TypeError(
            f"{op}: dtype is bfloat16, but NumPy has that only after `pip install ml_dtypes`"
        ) from error
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
