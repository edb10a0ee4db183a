import re

import numpy as np
import pytest

import softlane as sl

pytestmark = pytest.mark.skipif(sl.cuda.device_count() < 2, reason="needs two GPUs")


def test_results_stay_on_their_device_and_gradients_find_their_way_back():
    before = [sl.cuda.memory_allocated(i) for i in range(2)]
    x = sl.arange(6.0).view(2, 3).requires_grad_()
    a, b = x.cuda(), x.T.to("cuda:1", sl.float64)
    assert [str(t.device) for t in (a, a * sl.tensor(2), b.sum(0), b.cpu())] == [
        "cuda:0",
        "cuda:0",
        "cuda:1",
        "cpu",
    ]
    assert (a.to("cuda") is a, b.stride(), sl.cuda.current_device()) == (True, (1, 3), 0)
    assert sl.cuda.memory_allocated(b.device) == before[1] + 48
    (a.to(b) @ b).sum().backward()
    assert x.grad.tolist() == [[6, 10, 14]] * 2
    with pytest.raises(
        RuntimeError,
        match=re.escape(
            "input is on cuda:0, but other is on cuda:1; move other with .to('cuda:0')"
        ),
    ):
        a + b.T
    with pytest.raises(TypeError, match=re.escape("use .cpu().numpy()")):
        a.detach().numpy()
    del a, b
    assert [sl.cuda.memory_allocated(i) for i in range(2)] == before


def test_a_bad_label_on_a_gpu_is_raised_when_the_loss_is_read():
    logits = sl.zeros(1, 4, device="cuda:1")
    with pytest.raises(IndexError, match="is 4, but logits has 4 classes"):
        sl.cross_entropy(logits, [4]).item()
    assert sl.cross_entropy(logits, [3]).item() == pytest.approx(np.log(4))
