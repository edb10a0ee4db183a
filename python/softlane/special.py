"""`softmax`, `log_softmax` and `logsumexp` with the signatures and defaults of `scipy.special`.

Unlike softlane's own functions, these work on the whole array unless they are given an `axis`.
"""

from typing import Any

import numpy as np

from softlane import _functions, _interop
from softlane._types import Array, ArrayLike, Dims

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _with_axes(op: str, name: str, x: Any, axis: Dims | None) -> tuple[Any, Dims]:
    """Returns `x` as an array, and `axis` with None spelled out."""
    if not hasattr(x, "__dlpack__"):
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
    dtype = exponents.dtype if isinstance(b, int | float) else np.result_type(exponents, factors)
    result, sign = _weighted(exponents, factors, axis, keepdims)
    result, sign = result.astype(dtype)[()], sign.astype(dtype)[()]
    return (result, sign) if return_sign else np.where(sign < 0, np.nan, result)[()]


def _weighted(a: Any, b: Any, axis: Dims | None, keepdims: bool) -> tuple[Any, Any]:
    """Returns `log|sum(b * exp(a))|` and the sum's sign, as `logsumexp(a) + log|sum(b * p)|`."""
    try:
        a, b = np.broadcast_arrays(a, b)
    except ValueError as error:
        raise ValueError(
            f"logsumexp: b has shape {b.shape}, but must broadcast against a's {a.shape}"
        ) from error
    a, dims = _with_axes("logsumexp", "a", np.where(b == 0, -np.inf, a.astype(np.float64)), axis)
    shift = _functions.logsumexp(a, dims, keepdim=True)
    # Softmax has no answer for an infinite row, where only the entries at +inf count.
    shares = np.where(np.isinf(shift), a == np.inf, _functions.softmax(a, dims))
    axes = tuple(np.atleast_1d(np.asarray(dims, int))) if a.ndim else ()
    with np.errstate(divide="ignore", invalid="ignore"):
        total = np.sum(b * shares, axes, keepdims=True)
        result, sign = shift + np.log(np.abs(total)), np.sign(total)
    if not keepdims:
        result, sign = np.squeeze(result, axes), np.squeeze(sign, axes)
    return np.asarray(result), np.asarray(sign)
