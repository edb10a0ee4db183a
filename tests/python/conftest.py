import importlib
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


def _optional(name):
    """A missing library skips its tests, except in CI."""
    if os.environ.get("CI") == "true":
        return importlib.import_module(name)
    return pytest.importorskip(name)


@pytest.fixture(scope="session")
def torch():
    return _optional("torch")


@pytest.fixture(scope="session")
def jnp():
    return _optional("jax.numpy")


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
