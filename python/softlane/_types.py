"""The types in the public signatures."""

from typing import Any, Literal, Protocol, TypeAlias

import numpy.typing as npt


class SupportsDLPack(Protocol):
    """An array of any library."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


ArrayLike: TypeAlias = npt.ArrayLike | SupportsDLPack
# Of the input's kind. Its dtype, and whether it is a scalar, depend on values at run time.
Array: TypeAlias = Any
# A floating dtype of NumPy, ml_dtypes, PyTorch or JAX, or its name.
DTypeLike: TypeAlias = object
Dims: TypeAlias = int | tuple[int, ...] | list[int]
Reduction: TypeAlias = Literal["none", "sum", "mean"]
