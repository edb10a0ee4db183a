"""softlane.special against scipy.special."""

import inspect

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from softlane import special

RNG = np.random.default_rng(0)
X = RNG.normal(0, 3, (3, 4, 5))
INF = np.inf


def assert_same(name, *args, **kwargs):
    with np.errstate(all="ignore"):
        expected = getattr(scipy.special, name)(*args, **kwargs)
    got = getattr(special, name)(*args, **kwargs)
    assert type(got) is type(expected)
    tolerance = 1e-5 if np.asarray(expected).dtype == np.float32 else 1e-12
    assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", special.__all__)
def test_signatures_are_scipys(name):
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(getattr(special, name)) == defaults(getattr(scipy.special, name))


@pytest.mark.parametrize("name", special.__all__)
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (1, 2), ()])
@pytest.mark.parametrize("x", [X, X.astype(np.float32), X.T, X.astype(int), X.tolist()])
def test_every_axis(name, axis, x):
    assert_same(name, x, axis)


@pytest.mark.parametrize("name", special.__all__)
def test_a_scalar(name):
    assert_same(name, 2.5)


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
@pytest.mark.parametrize("b", [None, 0.5, RNG.random(5), RNG.normal(size=X.shape).astype("f4")])
@pytest.mark.parametrize("a", [X, X.astype(np.float32)])
def test_logsumexp_options(a, b, axis, keepdims, return_sign):
    assert_same("logsumexp", a, axis, b, keepdims, return_sign)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([-INF, -INF], None),
        ([INF, 1], None),
        ([np.nan, 1], None),
        ([-INF, -INF], [1, 2]),
        ([INF, 1], [-1, 2]),
        ([1, 1], [1, -1]),
        ([1000, 1], [0, 2]),
        ([1, 2], [0, 0]),
        (3, -2),
    ],
)
def test_logsumexp_edges(a, b):
    assert_same("logsumexp", a, b=b, return_sign=True)
    assert_same("logsumexp", a, b=b)
