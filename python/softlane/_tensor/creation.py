"""New tensors. `dtype` is float32 unless the function says otherwise, and `device` the CPU."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from softlane import _interop, _native
from softlane._native import Tensor
from softlane._tensor import kinds
from softlane._tensor.kinds import DTYPES, DeviceLike

Sizes: TypeAlias = int | Sequence[int]
_DType: TypeAlias = kinds.dtype | None
_Device: TypeAlias = DeviceLike | None
_OTHER_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64")


class _Creator(Protocol):
    def __call__(
        self,
        *sizes: Sizes,
        size: Sequence[int] | None = None,
        dtype: _DType = None,
        device: _Device = None,
        requires_grad: bool = False,
    ) -> Tensor: ...


def _creator(name: str, values: str) -> _Creator:
    native = getattr(_native, name)

    def create(
        *sizes: Sizes,
        size: Sequence[int] | None = None,
        dtype: _DType = None,
        device: _Device = None,
        requires_grad: bool = False,
    ) -> Tensor:
        result: Tensor = native(
            sizes if size is None else (*sizes, size), (dtype, device, requires_grad)
        )
        return result

    create.__name__ = create.__qualname__ = name
    create.__doc__ = f"Returns a tensor of {values}. The sizes may be one sequence."
    return create


empty = _creator("empty", "whatever its memory held")
zeros = _creator("zeros", "zeros")
ones = _creator("ones", "ones")
rand = _creator("rand", "uniform draws from [0, 1)")
randn = _creator("randn", "standard normal draws")


class _Imitator(Protocol):
    def __call__(
        self,
        input: Tensor,
        *,
        dtype: _DType = None,
        device: _Device = None,
        requires_grad: bool = False,
    ) -> Tensor: ...


def _like(create: Any) -> _Imitator:
    name = f"{create.__name__}_like"

    def imitate(
        input: Tensor, *, dtype: _DType = None, device: _Device = None, requires_grad: bool = False
    ) -> Tensor:
        kinds.checked(name, "input", input)
        place = input.device if device is None else device
        result: Tensor = create(
            input.shape, dtype=dtype or input.dtype, device=place, requires_grad=requires_grad
        )
        return result

    imitate.__name__ = imitate.__qualname__ = name
    imitate.__doc__ = f"`{create.__name__}`, with the shape, dtype and device of `input`."
    return imitate


zeros_like = _like(zeros)
ones_like = _like(ones)
rand_like = _like(rand)
randn_like = _like(randn)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: _DType = None,
    device: _Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns a matrix of `n` by `m` with ones on its diagonal, and zeros elsewhere."""
    result = empty(n, n if m is None else m, dtype=dtype, device=device)
    rows, columns = (arange(size, device=device) for size in result.shape)
    return result.copy_(rows.unsqueeze(1) == columns).requires_grad_(requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: _DType = None,
    device: _Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns `steps` evenly spaced numbers, with both ends among them."""
    if operator.index(steps) < 0:
        raise kinds.ShapeError(f"linspace: steps is {steps}, but must be 0 or more")
    values = np.linspace(float(start), float(end), steps)
    return tensor(
        values, dtype=dtype or DTYPES["float32"], device=device, requires_grad=requires_grad
    )


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: _DType = None,
    device: _Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns a tensor of one value. Its dtype is bool, int64 or float32, as that value is."""
    return _native.full((size,), (fill_value,), (dtype, device, requires_grad))


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: _DType = None,
    device: _Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the numbers of `range(start, end, step)`: int64, or float32 if one is a float."""
    limits = (0, start, step) if end is None else (start, end, step)
    return _native.arange(limits, (dtype, device, requires_grad))


def randint(
    low: int = 0,
    high: Sizes | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: _DType = None,
    device: _Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns int64 draws from `low` to `high` - 1. Call it as `randint(high, size)` from 0."""
    limits = (0, low) if size is None or high is None else (low, high)
    return _native.randint(
        limits, (high if size is None else size,), (dtype, device, requires_grad)
    )


def manual_seed(seed: int) -> None:
    """Starts the random numbers afresh. They are the same on any device and number of threads."""
    _native.manual_seed(operator.index(seed) % 2**64)


def get_rng_state() -> Tensor:
    """Returns the generator's state, which a checkpoint can hold."""
    return _native.get_rng_state()


def set_rng_state(new_state: Tensor) -> None:
    """Makes the random numbers go on from where `get_rng_state` has found them."""
    _native.set_rng_state(new_state)


def from_dlpack(array: Any) -> Tensor:
    """Returns a tensor that shares the memory of another library's array."""
    op = "from_dlpack"
    if isinstance(array, np.ndarray):
        return from_numpy(array)
    gpu = _interop.locate(op, "the array", array, written=False)
    if gpu is None:
        raise TypeError(
            f"{op}: the array is of type {type(array).__name__}, but must have __dlpack__"
        )
    stream = None if gpu < 0 else 1
    is_immutable = type(array).__module__.startswith("jax")
    return _native.import_tensor(
        op, lambda: _interop.capsule_of(op, "the array", array, stream), gpu, is_immutable
    )


def from_numpy(ndarray: npt.NDArray[Any]) -> Tensor:
    """Returns a tensor that shares the array's memory."""
    op = "from_numpy"
    if not isinstance(ndarray, np.ndarray) or hasattr(ndarray, "mask"):
        raise TypeError(
            f"{op}: the array is of type {type(ndarray).__name__}, but must be a plain NumPy array"
        )
    if ndarray.dtype.name not in DTYPES:
        raise TypeError(
            f"{op}: the array has dtype {ndarray.dtype}, but must have one of {', '.join(DTYPES)}; "
            "softlane.tensor() converts other integers"
        )
    if not (ndarray.dtype.isnative and ndarray.flags.aligned):
        raise ValueError(
            f"{op}: the array is misaligned or byte-swapped; softlane.tensor() copies it"
        )
    is_bfloat16 = ndarray.dtype.name == "bfloat16"
    plain = ndarray.view(np.float16) if is_bfloat16 else ndarray
    result = _native.import_tensor(op, lambda: plain, -1, not ndarray.flags.writeable)
    return _native.swap_half_type(result) if is_bfloat16 else result


def _borrowed(data: Any) -> Tensor:
    """Returns the values of `data`, in a dtype that loses none of them."""
    if isinstance(data, Tensor):
        return data
    data = data.detach() if hasattr(data, "detach") else data
    if (gpu := _interop.locate("tensor", "data", data, written=False)) is not None:
        # NumPy widens the other integers, and reads the arrays that do not tell their dtype.
        name = _interop.dtype_name(getattr(data, "dtype", ""))
        if name not in _OTHER_INTEGERS and (name or gpu >= 0):
            return from_dlpack(data)
        if gpu >= 0:
            return _borrowed(np.from_dlpack(data, device="cpu")).to(gpu)
        data = np.from_dlpack(data)
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise ValueError(f"tensor: data must be nested lists of equal lengths ({error})") from None
    if array.dtype.kind in "iu" and array.max(initial=0) < 2**63:
        array = array.astype(np.int64, copy=False)
    if array.dtype.name not in DTYPES:
        found = f"has dtype {array.dtype}" if array.dtype.kind in "cf" else f"is {data!r:.60}"
        raise TypeError(
            f"tensor: data {found}, but must hold floats, booleans or integers of int64's range"
        )
    return from_numpy(np.require(array, array.dtype.newbyteorder("="), "A"))


def tensor(
    data: Any, *, dtype: _DType = None, device: _Device = None, requires_grad: bool = False
) -> Tensor:
    """Returns a copy of a number, nested lists, an array or a tensor.

    Python's floats become float32, and all integers int64. An array keeps its floating dtype and
    its device.
    """
    source = _borrowed(data)
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if dtype is None and source.dtype is DTYPES["float64"] and not hasattr(first, "dtype"):
        dtype = DTYPES["float32"]
    return _native.copy_tensor(
        source, (dtype, source.device if device is None else device, requires_grad)
    )


def constructed(data: Any) -> Tensor:
    """Returns what `Tensor(data)` stands for."""
    if isinstance(data, int):
        raise TypeError("Tensor: data is an integer; use softlane.tensor() or softlane.empty()")
    return data if isinstance(data, Tensor) else tensor(data, dtype=DTYPES["float32"])


def index_tensor(data: Any) -> Tensor:
    """Returns a list or an array of indices as a tensor. An empty list picks nothing."""
    return tensor(data, dtype=DTYPES["int64"] if np.size(data) == 0 else None)
