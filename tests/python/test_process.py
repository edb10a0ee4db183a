"""Settings, threads, forks and memory: mostly in processes of their own."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import softlane as sl

PRINT_THREADS = "import softlane as sl; print(sl.get_num_threads())"


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({"SOFTLANE_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, "5"),
        ({"OMP_NUM_THREADS": "3,2"}, "3"),
        ({"SOFTLANE_NUM_THREADS": "", "OMP_NUM_THREADS": "3"}, "3"),
    ],
)
def test_the_environment_sets_the_threads(run_python, variables, threads):
    assert run_python(PRINT_THREADS, **variables) == threads


def test_the_default_threads_follow_affinity(run_python):
    cpu = min(os.sched_getaffinity(0))
    assert run_python(f"import os; os.sched_setaffinity(0, [{cpu}]); {PRINT_THREADS}") == "1"


@pytest.mark.slow
def test_show_config_names_the_choices(run_python):
    code = "import softlane as sl; sl.set_num_threads(3); sl.show_config()"
    words = " ".join(run_python(code, SOFTLANE_ISA="portable", SOFTLANE_CACHE_MB="7").split())
    assert "ISA: portable threads: 3 (OpenMP) result cache: up to 7 MiB" in words


@pytest.mark.parametrize("name", ["SOFTLANE_ISA", "SOFTLANE_NUM_THREADS", "SOFTLANE_CACHE_MB"])
def test_a_bad_setting_is_named(run_python, name):
    code = """
        import numpy as np, softlane as sl
        try:
            sl.softmax(np.zeros(100_000))
        except ValueError as error:
            print(error)
    """
    assert f"{name} is '4x', but must be" in run_python(code, **{name: "4x"})


def test_importing_loads_no_framework(run_python):
    code = "import sys, softlane; print({'torch', 'jax', 'scipy', 'ml_dtypes'} & set(sys.modules))"
    assert run_python(code) == "set()"


@pytest.mark.parametrize(
    "in_parent",
    [
        "import softlane as sl; sl.softmax(x)",
        "import torch; torch.from_numpy(x).softmax(1)",
    ],
)
@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_a_forked_child_computes_after_the_parent_used_openmp(run_python, in_parent):
    code = f"""
        import os, signal, numpy as np
        x = np.zeros((500, 1024), np.float32)
        {in_parent}
        if os.fork() == 0:
            signal.alarm(60)
            import softlane as sl
            os._exit(int((sl.softmax(x) != 2**-10).any()))
        print(os.wait()[1])
    """
    assert run_python(code, OMP_NUM_THREADS="2") == "0"


def test_threads_may_call_at_once():
    def uniform_softmax_is_exact(power):
        x = np.zeros((200, 2**power), np.float32)
        return all((sl.softmax(x) == 2.0**-power).all() for _ in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(uniform_softmax_is_exact, range(1, 13)))


def test_a_long_call_releases_the_gil():
    x = np.broadcast_to(np.zeros(10_000, np.float32), (30_000, 10_000))
    events = []
    worker = threading.Thread(target=lambda: (sl.logsumexp(x), events.append("finished")))
    interval = sys.getswitchinterval()
    # With no forced switches, this thread runs before the worker's end only if the call lets it.
    sys.setswitchinterval(1000)
    try:
        worker.start()
        events.append("ran meanwhile")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["ran meanwhile", "finished"]


MEMORY_PROBE = """
        import numpy as np, softlane as sl
        def mebibytes(field):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
"""


@pytest.mark.parametrize(
    ("out", "gradient_mebibytes"), [("None", 512 * 50257 * 4 / 2**20), ("x", 0)]
)
def test_the_fused_loss_needs_no_memory_but_its_gradient(run_python, out, gradient_mebibytes):
    code = f"""{MEMORY_PROBE}
        x, labels = np.ones((512, 50257), np.float32), np.arange(512)
        before = mebibytes("VmRSS") - mebibytes("RssFile")
        sl.cross_entropy_with_grad(x, labels, out={out})
        print(mebibytes("VmHWM") - mebibytes("RssFile") - before)
    """
    # The library's code is left out. The margin is for a last huge page and the threads' stacks.
    assert float(run_python(code, SOFTLANE_NUM_THREADS="2")) < gradient_mebibytes + 4


def test_freed_results_are_kept_only_up_to_the_limit(run_python):
    code = f"""{MEMORY_PROBE}
        x = np.broadcast_to(np.zeros(1024, np.float32), (9000, 1024))
        before = mebibytes("VmRSS")
        results = [sl.softmax(x) for _ in range(10)]
        del results
        print(mebibytes("VmRSS") - before)
    """
    assert 35 < float(run_python(code, SOFTLANE_CACHE_MB="50")) < 50


def test_calls_keep_no_reference_to_their_arguments():
    x, labels = np.zeros((200, 100)), np.zeros(200, int)
    before = sys.getrefcount(x), sys.getrefcount(labels)
    for _ in range(10):
        sl.softmax(x, out=x)
        sl.cross_entropy_with_grad(x, labels, sample_weight=labels)
        with pytest.raises(IndexError):
            sl.cross_entropy(x, labels, dim=5)
    assert (sys.getrefcount(x), sys.getrefcount(labels)) == before


def test_importing_loads_no_framework_and_no_blas(run_python):
    code = """
        import sys, softlane.nn.functional
        print({"torch", "jax", "scipy", "safetensors", "scipy_openblas32"} & set(sys.modules))
        print("libscipy_openblas.so" in open("/proc/self/maps").read())
    """
    assert run_python(code) == "set()\nFalse"


def test_memory_is_flat_over_ten_thousand_training_steps(run_python):
    code = """
        import softlane as sl
        model = sl.nn.Sequential(sl.nn.Linear(16, 32), sl.nn.ReLU(), sl.nn.Linear(32, 4))
        optimizer = sl.optim.Adam(model.parameters())
        for step in range(11000):
            if step in (1000, 10999):
                print(open("/proc/self/statm").read().split()[1])
            optimizer.zero_grad()
            logits = model(sl.randn(8, 16))
            logits[0] += 1
            sl.cross_entropy(logits, sl.randint(4, (8,))).backward()
            optimizer.step()
    """
    before, after = map(int, run_python(code).split())
    # 16 bytes a step would be 40 pages.
    assert after - before < 40


def test_a_graph_far_deeper_than_the_stack_runs_and_is_freed(run_python):
    code = """
        import threading
        import softlane as sl

        def work():
            x = sl.ones(1, requires_grad=True)
            for runs in (True, False):
                y = x
                for _ in range(25000):
                    y = (y.view(1) * 0.5 + y * 0.5)
                if runs:
                    y.backward()
                del y
            print(x.grad)

        threading.stack_size(512 << 10)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    assert run_python(code) == "tensor([1.])"


@pytest.mark.parametrize(
    "call",
    [
        "sl.softmax(x)",
        "sl.cross_entropy_with_grad(x, labels)",
        "sl.special.logsumexp(x.tolist())",
        "(sl.tensor(x, requires_grad=True) @ sl.tensor(x).T).sum().backward()",
    ],
)
def test_the_interpreter_exits_while_a_daemon_thread_computes(run_python, call):
    code = f"""
        import threading, time, numpy as np, softlane as sl, softlane.special
        x, labels = np.zeros((300, 1000), np.float32), np.arange(300)
        has_run = threading.Semaphore(0)
        def work():
            while True:
                {call}
                has_run.release()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(all(has_run.acquire(timeout=60) for _ in range(6)))
    """
    assert [run_python(code) for _ in range(3)] == ["True"] * 3


@pytest.mark.usefixtures("jnp")
@pytest.mark.parametrize(
    "statement",
    [
        "kept = work(sl.softmax(x))",
        "work(sl.softmax(x))",
        "kept = work(jnp.from_dlpack(sl.ones(512, 512)))",
        "kept = sl.softmax(jax.device_put(x, jax.devices()[1]))",
    ],
)
@pytest.mark.slow
def test_the_interpreter_exits_while_jax_holds_an_array(run_python, statement):
    code = f"""
        import softlane as sl, jax, jax.numpy as jnp
        work = jax.jit(lambda a: jax.lax.fori_loop(0, 100, lambda _, b: jnp.tanh(b @ a), a))
        x = jnp.ones((512, 512))
        work(x).block_until_ready()
        {statement}
        print("done")
    """
    assert run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "done"


@pytest.mark.usefixtures("jnp")
@pytest.mark.slow
def test_an_array_that_a_thread_of_jax_drops_is_freed(run_python):
    code = """
        import tracemalloc, softlane as sl, jax, jax.numpy as jnp
        work = jax.jit(lambda a: jax.lax.fori_loop(0, 10, lambda _, b: jnp.tanh(b @ a), a))
        x = jnp.ones((512, 512))
        work(x).block_until_ready()
        tracemalloc.start()
        for _ in range(20):
            work(sl.softmax(x)).block_until_ready()
        kept = sl.softmax(x)
        print(tracemalloc.get_traced_memory()[0] >> 20)
    """
    assert 1 <= int(run_python(code, JAX_PLATFORMS="cpu")) <= 4


def test_empty_cache_gives_freed_results_back(run_python):
    code = f"""{MEMORY_PROBE}
        x = np.broadcast_to(np.zeros(1024, np.float32), (9000, 1024))
        sl.softmax(x[:100])
        before = mebibytes("VmSize")
        kept, *freed = [sl.softmax(x) for _ in range(5)]
        del freed
        print(mebibytes("VmSize") - before)
        sl.empty_cache()
        print(mebibytes("VmSize") - before, kept.sum(dtype=float))
    """
    cached, left, total = map(float, run_python(code, SOFTLANE_NUM_THREADS="1").split())
    assert (cached > 175, left < 45, total) == (True, True, 9000)
