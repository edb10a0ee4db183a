import importlib
import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=300
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--test-runtime", help="softlane's module, as built on the test runtime")
    parser.addoption("--provider", default="CPUExecutionProvider", help="ONNX Runtime's")


def pytest_configure(config):
    # On a CPU with a matrix unit the products would be PyTorch's, which round the logits.
    os.environ["SOFTLANE_PRODUCTS"] = "own"
    path = config.getoption("--test-runtime")
    if path is not None:
        spec = importlib.util.spec_from_file_location("softlane._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _optional(name):
    """A missing library skips its tests, except in CI."""
    if os.environ.get("CI") == "true":
        return importlib.import_module(name)
    return pytest.importorskip(name)


@pytest.fixture(scope="session")
def needs():
    """Skips a test that uses more of a library than the oldest release that softlane takes has."""

    def needs(name, version):
        _optional(name)
        pytest.importorskip(name, minversion=version)

    return needs


@pytest.fixture(scope="session")
def torch():
    return _optional("torch")


@pytest.fixture(scope="session")
def jnp():
    """JAX would put its arrays on a GPU where there is one. The tests that want that say so."""
    jax = _optional("jax")
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    return _optional("jax.numpy")


@pytest.fixture(scope="session")
def pyarrow():
    return _optional("pyarrow")


@pytest.fixture(scope="session")
def stats():
    return _optional("scipy.stats")


@pytest.fixture(scope="session")
def pyplot():
    return _optional("matplotlib.pyplot")


@pytest.fixture(scope="session")
def sklearn():
    return _optional("sklearn")


@pytest.fixture(scope="session")
def transformers():
    return _optional("transformers")


@pytest.fixture(scope="session")
def pretrained(transformers):
    """The name of a small language model. Without the Hugging Face Hub, as a missing library."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"needs {name}")
    return name


@pytest.fixture(scope="session")
def trl():
    return _optional("trl")


@pytest.fixture(scope="session")
def xgrammar():
    return _optional("xgrammar")


@pytest.fixture(scope="session")
def peft():
    return _optional("peft")


@pytest.fixture(scope="session")
def onnx():
    return _optional("onnx")


@pytest.fixture(scope="session")
def ort():
    return _optional("onnxruntime")


@pytest.fixture(scope="session")
def run_python():
    """Runs code in a new process, with only the given softlane settings, and returns its output."""

    def run(code, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SOFTLANE", "OMP"))}
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
