"""Threads, cached memory, and a report of how softlane was built and what it chose at run time."""

from softlane import _native, cuda


def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use, from 1 to 1024. Results do not depend on it."""
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """Returns the most threads that a call may use.

    That is the last `set_num_threads`, else `SOFTLANE_NUM_THREADS`, else `OMP_NUM_THREADS`, else
    the CPUs that affinity and the container's quota allow. In a forked child it is 1.
    """
    return _native.get_num_threads()


def empty_cache() -> None:
    """Gives back the memory of freed results and tensors, which is otherwise kept for later calls.

    `softlane.cuda.empty_cache` does the same for a GPU.
    """
    _native.empty_cache()


def _self_check_lines() -> str:
    if not cuda.is_available():
        return ""
    device = f"cuda:{cuda.current_device()}"
    failures = [
        f"{name} FAILED on {device}: {why}" for name, why in cuda.self_check().items() if why
    ]
    return "".join(f"  self-check:   {line}\n" for line in failures or [f"passed on {device}"])


def show_config() -> None:
    """Prints the version, the instruction set, the threads, the state of CUDA and the compiler.

    It also reports the self-check of the current GPU, and runs it if nothing has used that yet.
    """
    runtime = "OpenMP" if _native.has_openmp else "without OpenMP"
    print(
        f"softlane {_native.version()}\n"
        f"  ISA:          {_native.isa()}\n"
        f"  threads:      {get_num_threads()} ({runtime})\n"
        f"  result cache: up to {_native.cache_limit() >> 20} MiB\n"
        f"  CUDA:         {_native.cuda_status()}\n"
        f"{_self_check_lines()}"
        f"  compiler:     {_native.compiler}"
    )
