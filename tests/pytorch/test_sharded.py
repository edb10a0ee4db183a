"""Classes split over processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_under_torchrun(ranks):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            *launch,
            f"--nproc-per-node={ranks}",
            Path(__file__).with_name("on_each_rank.py"),
        ],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.stdout.count("passed") == ranks, done.stderr
