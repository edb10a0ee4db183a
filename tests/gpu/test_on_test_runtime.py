"""What only the test runtime can show."""

import importlib

import numpy as np
import pytest

import softlane as sl


@pytest.fixture
def stand_ins():
    return importlib.import_module("stand_ins")


def test_a_call_waits_only_for_a_library_whose_stream_it_cannot_join(stand_ins, monkeypatch):
    cupy, jax = stand_ins.like_cupy(monkeypatch), stand_ins.like_jax(monkeypatch)
    for first, second, waits in [(cupy, cupy, 0), (jax, jax, 1), (cupy, jax, 1)]:
        x, labels = first.put(np.zeros((1, 4))), second.put([0])
        stand_ins.hooks.test_take_waits()
        loss = sl.cross_entropy(x, labels)
        assert stand_ins.hooks.test_take_waits() == waits
        assert first.get(loss) == pytest.approx(np.log(4))
        del loss


def test_a_bad_label_gives_nan_until_a_later_call_raises(stand_ins, monkeypatch):
    cupy = stand_ins.like_cupy(monkeypatch)
    x = cupy.put(np.zeros((2, 4)))
    losses = cupy.get(sl.cross_entropy(x, cupy.put([-1, 0]), reduction="none"))
    np.testing.assert_allclose(losses, [np.nan, np.log(4)])
    with pytest.raises(IndexError, match="in an earlier call on cuda:0"):
        sl.softmax(x)
    assert cupy.get(sl.softmax(x)).max() == 0.25


def test_a_result_too_large_for_the_device_is_a_memory_error(stand_ins, monkeypatch):
    jax = stand_ins.like_jax(monkeypatch)
    x = jax.put(np.zeros(4, np.float32))
    huge = type(x)(np.broadcast_to(x.layout, (1 << 36, 4)), 0)
    with pytest.raises(MemoryError, match=f"could not allocate {1 << 40} bytes on cuda:0"):
        sl.softmax(huge)
    result = sl.softmax(x)
    assert sl.cuda.memory_allocated(0) == 16
    assert jax.get(result).tolist() == [0.25] * 4


def test_pytorchs_tensors_may_be_on_another_gpu_than_its_current_one(stand_ins, monkeypatch):
    torch = stand_ins.like_torch(monkeypatch)
    x = torch.put(np.zeros(4), 1)
    assert torch.get(sl.softmax(x)).tolist() == [0.25] * 4
    assert sl.from_dlpack(x).tolist() == [0] * 4


def test_a_captured_loss_takes_its_scratch_from_pytorch(stand_ins, monkeypatch):
    torch = stand_ins.like_torch(monkeypatch)
    x, labels = torch.put(np.zeros((2, 4))), torch.put([0, 1])
    loss, replay = torch.capture(lambda: sl.cross_entropy(x, labels))
    assert stand_ins.hooks.test_instantiate_again(replay.graph)
    replay()
    assert torch.get(loss) == pytest.approx(np.log(4))


def test_memory_that_is_lent_to_an_unknown_stream_is_freed_after_a_wait():
    sl.cuda.synchronize(0)
    before = sl.cuda.memory_allocated(0)
    for stream, held in [(1, 0), (-1, 16)]:
        sl.zeros(4, device="cuda:0").__dlpack__(stream=stream)
        assert sl.cuda.memory_allocated(0) == before + held
    sl.cuda.synchronize(0)
    assert sl.cuda.memory_allocated(0) == before


def test_dropped_memory_is_given_back_by_the_next_call_that_needs_some(stand_ins, monkeypatch):
    jax = stand_ins.like_jax(monkeypatch)
    x = jax.put(np.zeros(4, np.float32))
    for make in (lambda: sl.softmax(x), lambda: jax.from_dlpack(sl.zeros(4, device="cuda:0"))):
        sl.cuda.synchronize(0)
        before = sl.cuda.memory_allocated(0)
        for _ in range(5):
            make()
        assert sl.cuda.memory_allocated(0) == before + 16


def test_the_result_keeps_the_order_of_dims_in_memory(stand_ins, monkeypatch):
    cupy = stand_ins.like_cupy(monkeypatch)
    assert cupy.get(sl.softmax(cupy.put(np.zeros((3, 5), order="F")))).flags.f_contiguous
