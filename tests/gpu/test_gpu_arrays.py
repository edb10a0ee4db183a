import gc
import re
import sys

import numpy as np
import pytest
import textbook

import softlane as sl

TOLERANCE = {np.float16: 2e-3, np.float32: 1e-6, np.float64: 1e-13}


def logits(shape, dtype=np.float32):
    return (3 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def assert_close(got, exact, dtype=np.float32):
    assert got.dtype == dtype
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(got, exact, tolerance, tolerance * np.abs(exact).max() / 4)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(5, 33), (2, 9001), (2, 7, 40)])
def test_each_function_gives_an_array_of_the_same_kind(library, shape, dtype):
    x, grad = logits(shape, dtype), logits(shape, dtype)[::-1].copy()
    on_gpu, grad_on_gpu = library.put(x), library.put(grad)
    x, grad = x.astype(np.float64), grad.astype(np.float64)
    p, log_p = textbook.softmax(x, 1).astype(dtype), textbook.log_softmax(x, 1).astype(dtype)
    table = [
        (sl.softmax(on_gpu, 1), textbook.softmax(x, 1)),
        (sl.log_softmax(on_gpu, 1), textbook.log_softmax(x, 1)),
        (sl.logsumexp(on_gpu, (0, 1)), textbook.logsumexp(x, (0, 1))),
        (
            sl.softmax_backward(grad_on_gpu, library.put(p), 1),
            p * (grad - (grad * p).sum(1, keepdims=True)),
        ),
        (
            sl.log_softmax_backward(grad_on_gpu, library.put(log_p), 1),
            grad - np.exp(log_p.astype(np.float64)) * grad.sum(1, keepdims=True),
        ),
    ]
    for result, exact in table:
        assert type(result) is type(on_gpu)
        assert_close(library.get(result), exact, dtype)


def test_the_loss_takes_its_options_from_the_gpu_and_a_number_as_grad_output(library):
    x, labels, weight = logits((4, 50)), np.array([3, -100, 49, 0]), 1 + logits(50) ** 2
    loss, grad = sl.cross_entropy_with_grad(
        library.put(x), library.put(labels), library.put(weight), grad_output=2.0
    )
    masses = np.eye(50)[labels.clip(0)] * weight * (labels >= 0)[:, None]
    log_p = textbook.log_softmax(x.astype(np.float64), 1)
    assert_close(library.get(loss), -(masses * log_p).sum() / masses.sum())
    exact = 2 * (masses.sum(1, keepdims=True) * np.exp(log_p) - masses) / masses.sum()
    assert_close(library.get(grad), exact)


def test_the_result_is_on_the_device_of_the_input(library):
    before = sl.cuda.current_device()
    for device in range(sl.cuda.device_count()):
        result = sl.softmax(library.put(np.zeros(4, np.float32), device), dtype="float64")
        assert result.__dlpack_device__() == (2, device)
        assert_close(library.get(result), np.full(4, 0.25), np.float64)
        assert sl.cuda.current_device() == before


def test_an_empty_array_gives_an_empty_one(library):
    assert library.get(sl.softmax(library.put(np.zeros((0, 3), np.float32)))).shape == (0, 3)


def test_work_is_ordered_with_a_stream_that_is_not_the_default(library):
    x = logits((8, 3000))
    with library.side_stream():
        # The input and the first result are dropped while their work may still be queued.
        result = sl.softmax(sl.log_softmax(library.put(x)))
        library.put(np.zeros_like(x))
        got = library.get(result)
    np.testing.assert_allclose(got, textbook.softmax(x.astype(np.float64), 1), 1e-5)


def test_out_may_be_the_input(library):
    x = library.put(np.zeros((2, 4), np.float32))
    if library.is_read_only:
        with pytest.raises(ValueError, match="read-only"):
            sl.softmax(x, out=x)
    else:
        assert sl.softmax(x, out=x) is x
    assert library.get(x).max() == (0 if library.is_read_only else 0.25)


def test_bad_arguments_are_refused_and_the_next_call_works(library):
    x = library.put(np.zeros((2, 4), np.float32))
    labels = library.put(np.array([0, 1]))
    table = [
        (RuntimeError, "target is on cpu, but logits is on cuda:0; move target with .to('cuda:0')",
         lambda: sl.cross_entropy(x, [0, 1])),
        (RuntimeError, "target is on cuda:0, but logits is on cpu",
         lambda: sl.cross_entropy(np.zeros((2, 4)), labels)),
        (RuntimeError, "grad is on cpu", lambda: sl.softmax_backward(np.zeros((2, 4)), x)),
        (TypeError, "x has dtype int64, but on a GPU must be float16", lambda: sl.softmax(labels)),
        (IndexError, "dim is 2", lambda: sl.softmax(x, 2)),
        (RuntimeError, "cuda:99, but there is no such device", lambda: sl.cuda.synchronize(99)),
        (ValueError, "device is 'cpu'", lambda: sl.cuda.memory_allocated("cpu")),
    ]  # fmt: skip
    if sl.cuda.device_count() > 1:
        elsewhere = library.put(np.array([0, 1]), 1)
        message = "target is on cuda:1, but logits is on cuda:0"
        table.append((RuntimeError, message, lambda: sl.cross_entropy(x, elsewhere)))
    for kind, message, call in table:
        with pytest.raises(kind, match=re.escape(message)):
            call()
        assert_close(library.get(sl.cross_entropy(x, labels)), np.log(4))


def test_a_bad_label_is_raised_once_and_the_next_call_works(library):
    x = library.put(np.zeros((2, 4), np.float32))

    def run_and_check():
        sl.cross_entropy(x, library.put(np.array([0, 4])))
        sl.cuda.check_errors()

    with pytest.raises(IndexError, match=re.escape("[1] is 4, but logits has 4 classes")):
        run_and_check()
    assert_close(library.get(sl.cross_entropy(x, library.put(np.array([0, 3])))), np.log(4))


def test_results_give_their_memory_back(library):
    x = library.put(np.zeros((16, 64), np.float32))
    gc.collect()
    sl.cuda.empty_cache()
    before, reserved = sl.cuda.memory_allocated(), sl.cuda.memory_reserved()
    for _ in range(20):
        library.get(sl.softmax(x))
    gc.collect()
    sl.cuda.synchronize()
    assert sl.cuda.memory_allocated("cuda:0") == before
    sl.cuda.empty_cache()
    assert sl.cuda.memory_reserved(0) == reserved


def test_tensors_are_exchanged_in_the_order_of_both_libraries(library):
    with library.side_stream():
        theirs = library.put(np.arange(4.0))
        doubled = sl.from_dlpack(theirs) * 2
        namespace = sys.modules[
            type(theirs).__module__.partition(".")[0].replace("jaxlib", "jax.numpy")
        ]
        del theirs
        assert library.get(namespace.from_dlpack(doubled + 1)).tolist() == [1, 3, 5, 7]
