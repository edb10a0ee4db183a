"""The array functions on GPU arrays: those of real libraries, or with --test-runtime stand-ins."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest


def pytest_ignore_collect(collection_path, config):
    is_real = config.getoption("--test-runtime") is None
    on_test_runtime = ("test_on_test_runtime.py", "test_broken_kernels.py")
    return (
        collection_path.name in (on_test_runtime if is_real else ["test_with_pytorch.py"]) or None
    )


def pytest_generate_tests(metafunc):
    is_real = metafunc.config.getoption("--test-runtime") is None
    names = ["torch", "cupy", "jax"] if is_real else ["like_cupy", "like_jax"]
    if "library" in metafunc.fixturenames:
        metafunc.parametrize("library", names, indirect=True)
    if "graph_library" in metafunc.fixturenames:
        metafunc.parametrize("graph_library", names[:-1], indirect=True)


def _capture_with_torch(torch, work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return result, graph.replay


def _capture_with_cupy(cupy, work):
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = work()
        finally:
            graph = stream.end_capture()
    return result, graph.launch


def _real(name):
    module = pytest.importorskip(name)
    if name == "torch":
        return SimpleNamespace(
            put=lambda x, device=0: module.from_numpy(np.asarray(x)).to(f"cuda:{device}"),
            get=lambda x: x.cpu().numpy(),
            side_stream=lambda: module.cuda.stream(module.cuda.Stream()),
            assign=lambda array, x: array.copy_(module.from_numpy(x)),
            capture=lambda work: _capture_with_torch(module, work),
        )
    if name == "cupy":

        def put(x, device=0):
            with module.cuda.Device(device):
                return module.asarray(x)

        return SimpleNamespace(
            put=put,
            get=module.asnumpy,
            side_stream=lambda: module.cuda.Stream(non_blocking=True),
            assign=lambda array, x: array.set(x),
            capture=lambda work: _capture_with_cupy(module, work),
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
    return _library_named(request.param, monkeypatch)


@pytest.fixture
def graph_library(request, monkeypatch):
    """Also has assign(array, values), and capture(work), which gives a result and its replay."""
    return _library_named(request.param, monkeypatch)


def _library_named(name, monkeypatch):
    if name.startswith("like_"):
        import stand_ins  # noqa: PLC0415

        found = getattr(stand_ins, name)(monkeypatch)
    else:
        found = _real(name)
    found.is_read_only = name.endswith("jax")
    return found
