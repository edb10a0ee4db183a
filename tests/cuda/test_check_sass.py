"""The check of the machine code finds the faults that it is there for."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "check_sass.py"
SOURCE = """
__global__ void Spilling(float* x, int n) {
  float counts[256] = {};
  for (int i = 0; i < n; ++i) counts[int(x[i])] += 1;
  x[0] = counts[n];
}
__global__ void NarrowInRegisters(float* x) { x[threadIdx.x] += 1; }
__global__ void NarrowInSharedMemory(float* x, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(x, x[i]);
}
"""


def test_slow_kernels_are_reported(tmp_path):
    folder = tmp_path / "CMakeFiles" / "softlane_ops_cuda_slow.dir"
    folder.mkdir(parents=True)
    (folder / "slow.cu").write_text(SOURCE)
    flags = ["-gencode=arch=compute_90,code=sm_90", "-c", "slow.cu", "-o", "slow.cu.o"]
    subprocess.run(["nvcc", *flags], cwd=folder, check=True)
    done = subprocess.run(
        [sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    for fault in [
        "SpillingPfi spills",
        "InRegistersPf does not load its four packs",
        "InRegistersPf has no 128-bit store",
        "InSharedMemoryPfi has no loop of 128-bit loads",
        "InSharedMemoryPfi has no code for clusters",
        "InSharedMemoryPfi has a floating-point atomic",
        "is for [90], not for",
        "has no PTX",
    ]:
        assert fault in done.stdout
