"""softlane.torch, on the CPU and on a GPU if there is one."""

import importlib

import pytest


@pytest.fixture
def st(torch):
    module = importlib.import_module("softlane.torch")
    torch.manual_seed(0)
    yield module
    module.disable()


@pytest.fixture(params=["cpu", "cuda"])
def place(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(params=["functions", "enable"])
def front(request, st, torch, place):
    """What has the four functions: softlane.torch, or PyTorch itself under enable()."""
    if request.param == "functions":
        return st
    st.enable(cuda=place == "cuda")
    return torch.nn.functional


@pytest.fixture(scope="session")
def reference(torch):  # noqa: ARG001 - it imports PyTorch
    return importlib.import_module("head_reference")
