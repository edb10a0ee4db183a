"""The methods of Tensor that only call others. Importing this module adds them to the class."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from softlane import _interop, _native
from softlane._native import Tensor
from softlane._tensor import kinds
from softlane._tensor.creation import from_numpy
from softlane._tensor.kinds import DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])


def _method(name: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        setattr(Tensor, name, function)
        return function

    return add


def destination(
    *arguments: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,  # noqa: ARG001
) -> tuple[Any, Any]:
    """Returns the device and the dtype that the arguments of a `to` ask for."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, kinds.dtype | type):
            dtype = argument
        elif isinstance(argument, kinds.device | str | int) and not isinstance(argument, bool):
            device = argument
        elif argument is not None:
            raise TypeError(
                f"to: an argument is {argument!r}, but must be softlane's device or dtype"
            )
    return device, dtype


@_method("to")
def _to(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Returns the tensor on a device, in a dtype, or both. It is itself if it is so already."""
    return self._to(*destination(*arguments, **options))


@_method("cpu")
def _cpu(self: Tensor) -> Tensor:
    return self._to("cpu", None)


@_method("cuda")
def _cuda(
    self: Tensor,
    device: kinds.DeviceLike | None = None,
    non_blocking: bool = False,  # noqa: ARG001
) -> Tensor:
    return self._to(gpu_named(device), None)


def gpu_named(device: kinds.DeviceLike | None) -> kinds.device:
    """Returns the device that the argument of a `cuda` asks for."""
    named = kinds.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise RuntimeError(f"cuda: device is {device!r}, but must be a GPU")
    return named


@_method("numpy")
def _numpy(self: Tensor) -> npt.NDArray[Any]:
    """Returns an array that shares the tensor's memory. bfloat16 needs ml_dtypes."""
    if self.requires_grad and _native.is_grad_enabled():
        raise RuntimeError("numpy: the tensor requires a gradient; use .detach().numpy()")
    if self.device.type != "cpu":
        raise TypeError(
            f"numpy: the tensor is on {self.device}, but must be on cpu; use .cpu().numpy()"
        )
    if self.dtype is DTYPES["bfloat16"]:
        return _numpy(_native.swap_half_type(self)).view(_interop.numpy_bfloat16("numpy"))
    return np.asarray(_native.export_tensor(self, 0))


@_method("__array__")
def _array(
    self: Tensor, dtype: npt.DTypeLike | None = None, copy: bool | None = None
) -> npt.NDArray[Any]:
    array = _numpy(self)
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


@_method("__dlpack_device__")
def _dlpack_device(self: Tensor) -> tuple[int, int]:
    gpu = kinds.gpu_of(self.device)
    return (1, 0) if gpu < 0 else (2, gpu)


@_method("__dlpack__")
def _dlpack(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    if self.requires_grad and _native.is_grad_enabled():
        raise BufferError("__dlpack__: the tensor requires a gradient; export its detach()")
    is_moved = dl_device is not None and tuple(dl_device) != _dlpack_device(self)
    if is_moved and (copy is False or tuple(dl_device or ()) != (1, 0)):
        raise BufferError(f"__dlpack__: the tensor is on {self.device}; move it with .to() first")
    if stream is not None and stream < -1:
        raise ValueError(
            f"__dlpack__: stream is {stream}, but must be a stream's handle, -1 or None"
        )
    # 1 is the default stream, on which the tensor's work is queued.
    consumer = 0 if stream is None or stream == 1 else stream
    source = self.detach().cpu() if is_moved else self.detach().clone() if copy else self
    capsule = _native.export_tensor(source, consumer).__dlpack__(max_version=max_version)
    return _native.finish_capsule(capsule, source is not self)


def to_bytes(x: Tensor) -> bytes:
    """Returns the elements in row-major order, little-endian."""
    x = x.detach().cpu()
    array = _numpy(_native.swap_half_type(x) if x.dtype is DTYPES["bfloat16"] else x)
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def from_bytes(data: bytes, shape: tuple[int, ...], dtype: str) -> Tensor:
    """The inverse of `to_bytes`."""
    stored = np.dtype(dtype.replace("bfloat", "float"))
    result = from_numpy(np.frombuffer(data, stored.newbyteorder("<")).astype(stored).reshape(shape))
    return _native.swap_half_type(result) if dtype == "bfloat16" else result


def rebuild(
    kind: type[Tensor],
    data: bytes,
    shape: tuple[int, ...],
    dtype: str,
    device: str,
    requires_grad: bool,
) -> Tensor:
    """Makes a tensor from its pickle. Stored pickles name this function and these arguments."""
    return _of_kind(kind, from_bytes(data, shape, dtype).to(device), requires_grad)


def _of_kind(kind: type[Tensor], values: Tensor, requires_grad: bool) -> Tensor:
    result = kind.__new__(kind)
    Tensor.__init__(result, values)
    return result.requires_grad_(requires_grad)


@_method("__reduce__")
def _reduce(self: Tensor) -> tuple[Any, ...]:
    values = to_bytes(self), tuple(self.shape), _interop.dtype_name(self.dtype), str(self.device)
    return (
        rebuild,
        (type(self), *values, self.requires_grad),
        getattr(self, "__dict__", None) or None,
    )


@_method("__copy__")
def _copy(self: Tensor) -> Tensor:
    return _of_kind(type(self), self, self.requires_grad)


@_method("__deepcopy__")
def _deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: the tensor was computed from others; use clone() or detach()")
    result = memo[id(self)] = _of_kind(type(self), self.detach().clone(), self.requires_grad)
    result.grad = None if self.grad is None else self.grad.clone()
    for name, value in getattr(self, "__dict__", {}).items():
        setattr(result, name, copy.deepcopy(value, memo))
    return result


@_method("__len__")
def _len(self: Tensor) -> int:
    if self.ndim == 0:
        raise TypeError("len: the tensor is 0-D, but needs a dim")
    return self.size(0)


@_method("__iter__")
def _iter(self: Tensor) -> Iterator[Tensor]:
    return map(self.__getitem__, range(_len(self)))


@_method("__contains__")
def _contains(self: Tensor, value: Tensor | float) -> bool:
    return bool((self == value).sum())


@_method("__index__")
def _index(self: Tensor) -> int:
    if self.dtype.is_floating_point or self.numel() != 1:
        raise TypeError("only a tensor of one integer can be an index")
    return int(self.item())


@_method("__format__")
def _format(self: Tensor, specification: str) -> str:
    return (
        format(self.item(), specification)
        if self.ndim == 0
        else object.__format__(self, specification)
    )


@_method("t")
def _t(self: Tensor) -> Tensor:
    if self.ndim > 2:
        raise kinds.ShapeError(f"t: the tensor has {self.ndim} dims, but must have 2 or fewer")
    return self.T


def _find_blas() -> None:
    """Without importing the package, which would load the library."""
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is not None and spec.origin is not None:
        for path in Path(spec.origin).parent.glob("lib/*scipy_openblas*"):
            if path.suffix in (".so", ".dylib", ".dll"):
                _native.set_blas_path(str(path))


_OTHERS: dict[str, Any] = {
    "__array_priority__": 1000,
    "__hash__": object.__hash__,
    "__bool__": lambda self: bool(self.item()),
    "__float__": lambda self: float(self.item()),
    "__int__": lambda self: int(self.item()),
    "data": property(_native.data_of, _native.set_data),
    "is_cuda": property(lambda self: self.device.type == "cuda"),
    "half": lambda self: self._to(None, DTYPES["float16"]),
    "bfloat16": lambda self: self._to(None, DTYPES["bfloat16"]),
    "float": lambda self: self._to(None, DTYPES["float32"]),
    "double": lambda self: self._to(None, DTYPES["float64"]),
    "long": lambda self: self._to(None, DTYPES["int64"]),
    "bool": lambda self: self._to(None, DTYPES["bool"]),
}
for _name, _value in _OTHERS.items():
    setattr(Tensor, _name, _value)
_find_blas()
