"""The Python functions against mpmath. The C++ suite holds the whole contract."""

import ml_dtypes
import mpmath
import numpy as np
import pytest

import softlane as sl

mpmath.mp.prec = 1200


def ulps(got, exact, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = max(int(mpmath.floor(mpmath.log(abs(exact), 2))), info.minexp)
    return abs(mpmath.mpf(float(got)) - exact) / mpmath.ldexp(1, exponent - info.nmant)


@pytest.mark.parametrize("offset", [0, 100, -3000])
@pytest.mark.parametrize("width", [2, 10, 131])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_each_element_is_within_its_bound(dtype, width, offset):
    x = (np.random.default_rng(width).normal(offset, 8, (3, width))).astype(dtype)
    labels = np.array([x[0].argmax(), 0, 1])
    p, log_p = sl.softmax(x), sl.log_softmax(x)
    loss, grad = sl.cross_entropy_with_grad(x, labels, reduction="none")
    assert {a.dtype for a in (p, log_p, loss, grad)} == {np.dtype(dtype)}

    bound, grad_bound = (1, 1) if x.itemsize == 2 else (4, 8)
    for row, label in enumerate(labels):
        exps = [mpmath.exp(float(value)) for value in x[row]]
        total = mpmath.fsum(exps)
        assert ulps(loss[row], mpmath.log(total / exps[label]), dtype) <= bound
        for c, e in enumerate(exps):
            assert ulps(p[row, c], e / total, dtype) <= bound
            assert ulps(log_p[row, c], mpmath.log(e / total), dtype) <= bound
            assert ulps(grad[row, c], e / total - int(c == label), dtype) <= grad_bound


def test_half_logits_give_a_float32_loss_in_full_precision():
    x = np.array([[3.5, -1.25, 0.75]], ml_dtypes.bfloat16)
    loss, grad = sl.cross_entropy_with_grad(x, [2], dtype=np.float32)
    exact = mpmath.log(mpmath.exp(3.5) + mpmath.exp(-1.25) + mpmath.exp(0.75)) - 0.75
    assert (loss.dtype, grad.dtype) == (np.float32, x.dtype)
    assert ulps(loss, exact, np.float32) <= 4
