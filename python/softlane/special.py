"""`softmax`, `log_softmax` and `logsumexp` with the signatures and defaults of `scipy.special`.

Unlike softlane's own functions, these work on the whole array unless they are given an `axis`.
"""

from typing import Any

import numpy as np

from softlane import _functions, _interop, _native
from softlane._types import Array, ArrayLike, Dims

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _with_axes(op: str, name: str, x: Any, axis: Dims | None) -> tuple[Any, Dims]:
    """Returns `x` as an array, and `axis` with None spelled out."""
    if not (hasattr(x, "__dlpack__") and hasattr(x, "ndim")):
        x = _interop.to_numpy(op, name, x, is_target=False)
    return x, tuple(range(x.ndim)) if axis is None else axis


def _unboxed(result: Array) -> Array:
    return result[()] if isinstance(result, np.ndarray) and result.ndim == 0 else result


def softmax(x: ArrayLike, axis: Dims | None = None) -> Array:
    """Returns `exp(x) / sum(exp(x))`, with the sum taken over `axis` or else the whole array."""
    return _unboxed(_functions.softmax(*_with_axes("softmax", "x", x, axis)))


def log_softmax(x: ArrayLike, axis: Dims | None = None) -> Array:
    """Returns `x - log(sum(exp(x)))`, with the sum taken over `axis` or else the whole array."""
    return _unboxed(_functions.log_softmax(*_with_axes("log_softmax", "x", x, axis)))


def logsumexp(
    a: ArrayLike,
    axis: Dims | None = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Array:
    """Returns `log(sum(b * exp(a)))`, without overflow.

    Args:
        a: The exponents.
        axis: The axis or axes to reduce. The default is all of them.
        b: Factors that broadcast against `a`. They may be negative; a factor of 0 drops its term.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        return_sign: Whether to return the log of the sum's magnitude and the sum's sign. Without
            it a negative sum gives NaN.

    Returns:
        The logarithm, or it and the sign. With `b` or `return_sign` they are NumPy values.
    """
    if b is None and not return_sign:
        return _functions.logsumexp(*_with_axes("logsumexp", "a", a, axis), keepdims)
    exponents = _interop.to_numpy("logsumexp", "a", a, is_target=False)
    if b is None:
        result = logsumexp(exponents, axis, keepdims=keepdims)
        return result, np.where(np.isnan(result), result, result > -np.inf)[()]
    factors = _interop.to_numpy("logsumexp", "b", b, is_target=False)
    if factors.shape != exponents.shape:
        try:
            shape = np.broadcast_shapes(exponents.shape, factors.shape)
        except ValueError as error:
            raise ValueError(
                f"logsumexp: b has shape {factors.shape}, but must broadcast against a's "
                f"{exponents.shape}"
            ) from error
        exponents = np.broadcast_to(exponents, shape)
    exponents, dims = _with_axes("logsumexp", "a", exponents, axis)
    return _native.weighted_logsumexp(
        exponents, factors, dims, bool(keepdims), _promoted(a, b), bool(return_sign)
    )


def _promoted(a: Any, b: Any) -> np.dtype[Any]:
    """Returns SciPy's dtype for the result: NumPy's, in which Python's numbers do not count."""
    dtypes = [
        _interop.as_numpy("logsumexp", name, x).dtype
        for name, x in (("a", a), ("b", b))
        if type(x) not in (bool, int, float)
    ]
    if all(dtype.kind in "biu" for dtype in dtypes):
        return np.dtype(np.float64)
    try:
        return np.result_type(*dtypes)
    except TypeError:  # NumPy knows no common type for bfloat16 and most others.
        return np.result_type(np.float32, *(dtype for dtype in dtypes if dtype.kind != "V"))
