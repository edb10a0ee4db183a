"""The forms that the options of softlane.torch's sampling take."""

import math

import numpy as np
import pytest

import softlane as sl


def test_numpy_arrays_give_each_row_its_value(st, torch):
    x, temperature, top_k = torch.randn(3, 9), np.array([0.5, 1, 2]), np.int32([1, 2, 9])[::-1]
    kept = x >= x.sort(descending=True).values[range(3), top_k - 1, None]
    expected = (x / torch.tensor(temperature).float()[:, None]).where(kept, -math.inf)
    torch.testing.assert_close(st.filter_logits(x, temperature=temperature, top_k=top_k), expected)
    assert st.sample(x, temperature=np.zeros(3), seed=np.arange(3)).token.equal(x.argmax(1))
    found = st.top_logprobs(x, 2, temperature=temperature).values
    torch.testing.assert_close(found[0], (2 * x[0]).log_softmax(0).topk(2).values)


def test_none_turns_a_filter_off(st, torch):
    x, off = torch.randn(3, 9), dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    for library in (st, sl):
        assert library.filter_logits(x, **off).equal(x)
        token, logprob = library.sample(x, seed=1, **off)
        torch.testing.assert_close(logprob, x.log_softmax(1)[range(3), token])
        found = library.top_logprobs(x, 2, temperature=None).values
        torch.testing.assert_close(found, x.log_softmax(1).topk(2).values)


def test_a_temperature_can_be_learned(st, torch):
    x, temperature = torch.randn(3, 9), torch.tensor([0.5, 1, 2], requires_grad=True)
    best = (x[:, 1:] / temperature[:, None]).topk(2).values
    logprobs = (x[:, 1:] / temperature[:, None]).log_softmax(1).topk(2).values
    x = x.index_fill(1, torch.tensor(0), -math.inf)
    for found, expected in [
        (st.filter_logits(x, temperature=temperature, top_k=2).topk(2).values, best),
        (st.top_logprobs(x, 2, temperature=temperature).values, logprobs),
    ]:
        gradients = (torch.autograd.grad(y.sum(), temperature) for y in (found, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shape", [(4, 9), (4, 3, 9)])
def test_vmap_gives_what_the_whole_batch_does(st, torch, shape):
    x, by_example = torch.randn(shape), torch.rand(4) + 0.5
    by_row = by_example.view(4, *[1] * (len(shape) - 2))
    for function in (
        lambda x, t: st.sample(x, temperature=t, top_k=5, seed=3),
        lambda x, t: st.filter_logits(x, temperature=t, top_p=0.7),
        lambda x, t: st.top_logprobs(x, 2, temperature=t),
    ):
        found = torch.vmap(function, (-1, 0))(x.movedim(0, -1), by_example)
        torch.testing.assert_close(found, function(x, by_row), rtol=0, atol=0)
        found = torch.vmap(function, (None, 0))(x[0], by_example)
        torch.testing.assert_close(found, function(x[0].expand(shape), by_row), rtol=0, atol=0)


def test_vmaps_randomness_and_seeds_are_followed(st, torch):
    x, seeds = torch.zeros(4, 3, 10**5), torch.arange(4)
    for randomness, distinct in (("same", 3), ("different", 12)):
        tokens = torch.vmap(st.sample, randomness=randomness)(x).token
        assert len(tokens.unique()) == distinct
    tokens = torch.vmap(lambda x, seed: st.sample(x, seed=seed).token)(x, seeds)
    assert tokens.tolist() == [st.sample(x[i], seed=i).token.tolist() for i in range(4)]
