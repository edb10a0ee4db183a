"""These tests run on the CPU, and on the GPUs if there are any, the test runtime's included."""

import pytest


def pytest_generate_tests(metafunc):
    import softlane as sl  # noqa: PLC0415

    if "device" in metafunc.fixturenames:
        gpus = [f"cuda:{i}" for i in range(sl.cuda.device_count())]
        metafunc.parametrize("device", gpus[-1:] or ["cpu"], scope="session")


@pytest.fixture
def two_gpus():
    import softlane as sl  # noqa: PLC0415

    if sl.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or the test runtime")
