"""These tests run on the last GPU, the test runtime's included, or on the CPU if there is none."""


def pytest_generate_tests(metafunc):
    import softlane as sl  # noqa: PLC0415

    if "device" in metafunc.fixturenames:
        gpus = [f"cuda:{i}" for i in range(sl.cuda.device_count())]
        metafunc.parametrize("device", gpus[-1:] or ["cpu"], scope="session")
