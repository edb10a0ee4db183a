"""softlane.special against scipy.special."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from softlane import special

RNG = np.random.default_rng(0)
X = RNG.normal(0, 3, (3, 4, 5))
INF = np.inf
IN_SCIPYS_PLACE = """
import pytest
from scipy.conftest import *
from softlane import special

@pytest.fixture(autouse=True)
def softlane_functions(request, monkeypatch):
    for name in special.__all__:
        monkeypatch.setattr(request.module, name, getattr(special, name))
"""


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


@pytest.mark.parametrize(
    ("a", "b"),
    [([-45, 0], [2, 1]), ([0, -40, -41], [1, -3, 1]), ([800, 0], [1e-300, 1]), ([0, -30], [-1, 5])],
)
def test_a_small_term_is_not_lost_beside_a_large_one(a, b):
    with mpmath.workdps(60):
        total = sum(factor * mpmath.exp(x) for x, factor in zip(a, b, strict=True))
        expected = float(mpmath.log(abs(total))), float(mpmath.sign(total))
    assert_allclose(special.logsumexp(a, b=b, return_sign=True), expected, rtol=1e-14)


@pytest.mark.parametrize(
    "b", [True, 2, 0.5, np.float32(2), "?", "i1", "i2", "i8", "f2", "f4", "f8"]
)
@pytest.mark.parametrize("a", ["f2", "f4", "f8", "i4"])
def test_the_dtype_is_scipys(a, b):
    a, b = np.array([1, 2], a), np.array([1, 0], b) if isinstance(b, str) else b
    assert special.logsumexp(a, b=b).dtype == scipy.special.logsumexp(a, b=b).dtype


@pytest.mark.parametrize("name", special.__all__)
def test_arrays_of_pyarrow(pyarrow, name):
    for x in (pyarrow.array([1.0, 2]), pyarrow.array([1, 2]), pyarrow.chunked_array([[1.0], [2]])):
        assert_allclose(getattr(special, name)(x), getattr(scipy.special, name)([1.0, 2]))
    assert np.isnan(getattr(special, name)(pyarrow.array([1.0, None]))).all()


def test_bfloat16_of_pytorch_with_a_sign_or_factors(torch):
    a = torch.tensor([1.0, 2], dtype=torch.bfloat16)
    assert_allclose(special.logsumexp(a, return_sign=True), (np.logaddexp(1, 2), 1), rtol=1e-6)
    assert_allclose(special.logsumexp(a, b=a), np.log(np.e + 2 * np.e**2), rtol=1e-6)


@pytest.mark.slow
def test_scipys_own_tests_fail_only_on_complex_input(tmp_path):
    source = Path(scipy.special.__file__).with_name("tests") / "test_logsumexp.py"
    (tmp_path / "test_of_scipy.py").write_text(source.read_text())
    (tmp_path / "conftest.py").write_text(IN_SCIPYS_PLACE)
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=no", "-p", "no:cacheprovider"]
    environment = os.environ | {"COLUMNS": "400"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert failures, "SciPy's tests did not reach softlane"
    assert [line for line in failures if "has dtype complex" not in line] == []
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 50
    assert "error" not in done.stdout.splitlines()[-1]
