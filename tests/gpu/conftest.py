"""The array functions on GPU arrays: those of real libraries, or with --test-runtime stand-ins."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest


def pytest_ignore_collect(collection_path, config):
    is_real = config.getoption("--test-runtime") is None
    left_out = "test_on_test_runtime.py" if is_real else "test_with_pytorch.py"
    return collection_path.name == left_out or None


def pytest_generate_tests(metafunc):
    if "library" in metafunc.fixturenames:
        is_real = metafunc.config.getoption("--test-runtime") is None
        names = ["torch", "cupy", "jax"] if is_real else ["like_cupy", "like_jax"]
        metafunc.parametrize("library", names, indirect=True)


def _real(name):
    module = pytest.importorskip(name)
    if name == "torch":
        return SimpleNamespace(
            put=lambda x, device=0: module.from_numpy(np.asarray(x)).to(f"cuda:{device}"),
            get=lambda x: x.cpu().numpy(),
            side_stream=lambda: module.cuda.stream(module.cuda.Stream()),
        )
    if name == "cupy":

        def put(x, device=0):
            with module.cuda.Device(device):
                return module.asarray(x)

        return SimpleNamespace(
            put=put, get=module.asnumpy, side_stream=lambda: module.cuda.Stream(non_blocking=True)
        )
    module.config.update("jax_enable_x64", True)
    return SimpleNamespace(
        put=lambda x, device=0: module.device_put(x, module.devices("gpu")[device]),
        get=np.asarray,
        side_stream=contextlib.nullcontext,
    )


@pytest.fixture(autouse=True)
def gpu():
    import softlane as sl  # noqa: PLC0415

    if not sl.cuda.is_available():
        pytest.skip("needs a GPU")
    yield
    sl.cuda.check_errors()


@pytest.fixture
def library(request, monkeypatch):
    """Has put(array, device), get(array), side_stream() and is_read_only."""
    name = request.param
    if name.startswith("like_"):
        import stand_ins  # noqa: PLC0415

        found = getattr(stand_ins, name)(monkeypatch)
    else:
        found = _real(name)
    found.is_read_only = name.endswith("jax")
    return found
