"""Float64 results to check the contenders against, and their errors."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def log_softmax(x: Array) -> Array:
    """Along dim 1, without losing the small result of a dominant entry."""
    shifted = x - x.max(1, keepdims=True)
    others = np.exp(shifted)
    np.put_along_axis(others, shifted.argmax(1, keepdims=True), 0, 1)
    return np.asarray(shifted - np.log1p(others.sum(1, keepdims=True)))


def expected(op: str, arguments: tuple[Array, ...], rows: int) -> tuple[Array, Array]:
    """Returns the op's result (a loss's gradient), and the size that its error is measured by.

    That is the result's own size, or where terms can cancel, the sum of their magnitudes.
    `arguments` may be the first few of the `rows` that a loss is the mean over.
    """
    first, second = arguments[0].astype(np.float64), arguments[-1].astype(np.float64)
    if op == "softmax_backward":
        terms = first * second
        size = abs(terms) + second * abs(terms).sum(1, keepdims=True)
        return terms - second * terms.sum(1, keepdims=True), size
    if op == "log_softmax_backward":
        size = abs(first) + np.exp(second) * abs(first).sum(1, keepdims=True)
        return first - np.exp(second) * first.sum(1, keepdims=True), size
    log_prob = log_softmax(first)
    if op == "logsumexp":
        return first.max(1) - log_prob.max(1), abs(first.max(1)) - log_prob.max(1)
    result = log_prob if op == "log_softmax" else np.exp(log_prob)
    if op == "cross_entropy_dense":
        predicted = result * second.sum(1, keepdims=True)
        return (predicted - second) / rows, (predicted + second) / rows
    if op == "cross_entropy_index":
        labels = arguments[1][:, None]
        np.put_along_axis(result, labels, np.expm1(np.take_along_axis(log_prob, labels, 1)), 1)
        result /= rows
    return result, abs(result)


def errors(
    result: Array, exact: Array, size: Array, dtype: Any, terms: int = 1
) -> tuple[float, bool]:
    """Returns the largest error in ULP, and whether `result` is at all the right answer."""
    result = result.astype(np.float64)
    finite = np.isfinite(exact)
    if not np.array_equal(result[~finite], exact[~finite]):
        return np.inf, False
    error, size = abs(result[finite] - exact[finite]), size[finite]
    # Each of the `terms` that make up a result may be flushed to zero below 1e-37.
    error[error < terms * 1e-37] = 0
    ulp = 2.0 ** (np.floor(np.log2(np.maximum(size, 1e-38))) - ml_dtypes.finfo(dtype).nmant)
    tolerance = 1e-3 if np.dtype(dtype).itemsize == 4 else 0.25
    return float((error / ulp).max()), bool(error.max() <= tolerance * size.max())
