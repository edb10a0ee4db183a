"""The check of the machine code finds the faults that it is there for."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "check_sass.py"
SOURCE = """
#include <initializer_list>
__global__ void Spilling(float* x, int n) {
  float counts[256] = {};
  for (int i = 0; i < n; ++i) counts[int(x[i])] += 1;
  x[0] = counts[n];
}
__global__ void NarrowInRegisters(float* x) { x[threadIdx.x] += 1; }
__global__ void NarrowInSharedMemory(float* x, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(x, x[i]);
  __threadfence();
  x[0] = __shfl_xor_sync(~0U, x[threadIdx.x], 1);
}
__global__ void SlowLeanInSharedMemory(float* x, int n) {
  extern __shared__ float4 packs[];
  float sum = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    const float4 p = packs[i];
    for (float y : {p.x, p.y, p.z, p.w, 3 * p.x, 3 * p.y, 3 * p.z, 3 * p.w}) sum += expf(y);
  }
  x[threadIdx.x] = sum;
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
        "InSharedMemoryPfi has a device-wide memory barrier",
        "SlowLeanInSharedMemoryPfi has sum loops of [",
        "SlowLeanInSharedMemoryPfi has no cap loop",
        "is for [90], not for",
        "has no PTX",
    ]:
        assert fault in done.stdout


def test_a_build_for_an_rtx_50_does_not_spill(tmp_path):
    source = SCRIPT.parents[1] / "src"
    flags = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-arch=sm_120"]
    flags += [f"-I{source}", f"-I{source.parent}/include", "-DSOFTLANE_ELEMENT=BFloat16"]
    flags += ["-Xptxas=--warn-on-spills", "-cubin", "-o", tmp_path / "walks.cubin"]
    done = subprocess.run(
        ["nvcc", *flags, source / "cuda/kernels/walks.cu"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr == ""
