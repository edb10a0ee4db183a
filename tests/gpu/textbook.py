"""The textbook formulas in float64. A machine with a GPU may have no SciPy."""

import numpy as np


def logsumexp(x, axis):
    return np.max(x, axis) - np.max(log_softmax(x, axis), axis)


def log_softmax(x, axis):
    shifted = np.asarray(x, np.float64) - np.max(x, axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))
