"""These tests run on the last GPU, the test runtime's included, or on the CPU if there is none."""

import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """scripts/gpu-check installs nothing, so a product on the CPU may find no BLAS there."""
    try:
        return (yield)
    except RuntimeError as error:
        if "OpenBLAS could not be loaded" in str(error) and os.environ.get("CI") != "true":
            pytest.skip("needs OpenBLAS")
        raise


def pytest_generate_tests(metafunc):
    import softlane as sl  # noqa: PLC0415

    if "device" in metafunc.fixturenames:
        gpus = [f"cuda:{i}" for i in range(sl.cuda.device_count())]
        metafunc.parametrize("device", gpus[-1:] or ["cpu"], scope="session")
