"""Tensors between threads, long chains of owners, and optimizers that are changed or copied."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import softlane as sl

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"lr": 0.1},
}


def test_gradients_from_several_threads_add_up():
    w = sl.ones(300, 300, requires_grad=True)

    def work(_):
        for _ in range(200):
            (w * 2).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert np.unique(w.grad.numpy()).tolist() == [1600]


@pytest.mark.parametrize(
    "link",
    [
        "t = sl.from_numpy(t.numpy())",
        "t = sl.from_dlpack(t)",
        "t = sl.from_dlpack(np.from_dlpack(t))",
        "u = sl.ones(1, requires_grad=True); u.grad = t; t = u",
    ],
)
def test_a_long_chain_of_owners_is_freed(run_python, link):
    code = f"""
        import threading, numpy as np, softlane as sl
        def work():
            t = sl.ones(1)
            for _ in range(30_000):
                {link}
            t = u = None
            print("freed")
        threading.stack_size(512 << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(code) == "freed"


def descend(optimizer, steps):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum((p * p).sum() for p in parameters).backward()
        optimizer.step()
    return [p.tolist() for p in parameters]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS.items())
def test_a_step_follows_changes_to_the_groups(torch, name, options):
    def program(lib):
        a, b, c = (lib.tensor([x, 1.0], requires_grad=True) for x in (2.0, 3.0, 4.0))
        optimizer = getattr(lib.optim, name)([a], **options)
        descend(optimizer, 2)
        optimizer.param_groups[0]["params"].append(b)
        descend(optimizer, 2)
        optimizer.param_groups.append(optimizer.param_groups[0] | {"params": [c], "lr": 0.01})
        optimizer.param_groups[0]["params"].reverse()
        descend(optimizer, 2)
        del optimizer.param_groups[0]["params"][0]
        descend(optimizer, 2)
        return [p.tolist() for p in (a, b, c)]

    np.testing.assert_allclose(program(sl), program(torch), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS.items())
def test_a_copy_of_an_optimizer_goes_on_by_itself(torch, name, options, duplicate):
    def started(lib):
        optimizer = getattr(lib.optim, name)([lib.tensor([2.0, -1], requires_grad=True)], **options)
        descend(optimizer, 3)
        return optimizer

    original, expected = started(sl), descend(started(torch), 3)
    for optimizer in (duplicate(original), original):
        np.testing.assert_allclose(descend(optimizer, 3), expected, rtol=1e-5)


def test_a_copy_of_a_scaler_keeps_its_scale_and_its_count():
    def step(scaler):
        w = sl.ones(1, requires_grad=True)
        scaler.scale(w.sum()).backward()
        scaler.step(sl.optim.SGD([w], lr=0.1))
        scaler.update()
        return scaler.get_scale()

    scaler = sl.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    assert [step(scaler) for _ in range(3)] == [4, 8, 8]
    assert [step(copy.deepcopy(scaler)), scaler.get_scale()] == [16, 8]
