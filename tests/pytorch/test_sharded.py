"""Classes split over processes, and patched models under data parallelism."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.usefixtures("torch", "transformers")
@pytest.mark.parametrize(
    ("script", "ranks"),
    [("on_each_rank.py", 2), ("on_each_rank.py", 3), ("in_data_parallel.py", 2)],
)
@pytest.mark.slow
def test_under_torchrun(script, ranks):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            *launch,
            f"--nproc-per-node={ranks}",
            Path(__file__).with_name(script),
        ],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.stdout.count("passed") == ranks, done.stderr
