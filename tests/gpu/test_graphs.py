"""Calls that are captured in a graph, and memory that is dropped during a capture."""

import sys

import numpy as np
import pytest
import textbook

import softlane as sl


@pytest.mark.parametrize("classes", [33, 50257])
def test_a_captured_loss_is_replayed_on_new_logits(graph_library, classes):
    labels = np.array([1, 32])
    x, target = graph_library.put(np.zeros((2, classes))), graph_library.put(labels)
    (loss, grad), replay = graph_library.capture(lambda: sl.cross_entropy_with_grad(x, target))
    for seed in range(3):
        logits = np.random.default_rng(seed).standard_normal((2, classes))
        graph_library.assign(x, logits)
        replay()
        exact = textbook.softmax(logits, 1)
        assert graph_library.get(loss) == pytest.approx(-np.log(exact[[0, 1], labels]).mean())
        exact[[0, 1], labels] -= 1
        np.testing.assert_allclose(graph_library.get(grad), exact / 2, 1e-12)


def test_a_tensor_may_be_made_during_a_capture_while_frees_are_pending(graph_library):
    x = graph_library.put(np.zeros(4))
    shared = [sl.from_dlpack(x)]

    def work():
        shared.clear()
        shared.append(sl.empty(4, device="cuda:0"))
        return sl.softmax(x)

    result, replay = graph_library.capture(work)
    replay()
    assert graph_library.get(result).tolist() == [0.25] * 4


def test_memory_that_was_shared_may_be_dropped_during_a_capture(graph_library):
    x = graph_library.put(np.zeros(4))
    namespace = sys.modules[type(x).__module__.partition(".")[0]]
    with graph_library.side_stream():
        lent = namespace.from_dlpack(sl.ones(4, device="cuda:0"))
    shared = [lent, sl.from_dlpack(x), sl.ones(4, device="cuda:0")]
    del lent

    def work():
        shared.clear()
        return sl.softmax(x)

    result, replay = graph_library.capture(work)
    replay()
    assert graph_library.get(result).tolist() == [0.25] * 4
