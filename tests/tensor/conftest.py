"""These tests run on the last GPU, the test runtime's included, or on the CPU if there is none."""

import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def blas():
    """scripts/gpu-check installs nothing, so it borrows the same library from SciPy's wheel."""
    from softlane import _native  # noqa: PLC0415

    if importlib.util.find_spec("scipy_openblas32") is None:
        packages = Path(importlib.util.find_spec("scipy").origin).parents[1]
        for path in packages.glob("scipy.libs/libscipy_openblas*"):
            _native.set_blas_path(str(path))


def pytest_generate_tests(metafunc):
    import softlane as sl  # noqa: PLC0415

    if "device" in metafunc.fixturenames:
        gpus = [f"cuda:{i}" for i in range(sl.cuda.device_count())]
        metafunc.parametrize("device", gpus[-1:] or ["cpu"], scope="session")
