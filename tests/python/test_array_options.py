"""Scales, masks, biases, soft caps and z-losses, on arrays and on softlane's own tensors."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import softlane as sl

RNG = np.random.default_rng(0)
X = RNG.normal(0, 3, (4, 6))
LABELS = np.array([1, 5, -100, 0])
KINDS = pytest.mark.parametrize("kind", [np.array, sl.tensor])


def capped(x):
    return 2 * np.tanh(x / 2) / 0.7


@KINDS
@pytest.mark.parametrize("mask", [np.arange(6) != 1, np.array([0, -np.inf, 1, 2, 3, 4])])
def test_softmax_with_attentions_options(kind, mask):
    added = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    expected = scipy.special.softmax(np.where(np.tri(4, 6), X / 2 + added, -np.inf), -1)
    found = sl.softmax(kind(X), scale=0.5, mask=kind(mask), causal=True)
    assert type(found) is type(kind(X))
    assert_allclose(np.asarray(found), expected, rtol=1e-14)


@KINDS
@pytest.mark.parametrize("dim", [0, 1, (0, 1)])
@pytest.mark.parametrize("scale", [None, -1.5, 0])
@pytest.mark.parametrize("shape", [(), (6,), (4, 1), (4, 6)])
def test_logsumexp_with_a_scale_and_a_bias(kind, dim, scale, shape):
    bias = RNG.normal(size=shape)
    expected = scipy.special.logsumexp(X * (1 if scale is None else scale) + bias, dim)
    found = sl.logsumexp(kind(X), dim, scale=scale, bias=kind(bias))
    assert_allclose(np.asarray(found), expected, rtol=1e-14)


@KINDS
def test_the_loss_and_the_scores_with_a_cap_and_a_temperature(kind):
    log_p, counts = scipy.special.log_softmax(capped(X), 1), LABELS >= 0
    logprob = log_p[range(4), LABELS * counts] * counts
    squares = scipy.special.logsumexp(capped(X), 1) ** 2 * counts
    arguments, options = (kind(X), kind(LABELS)), {"softcap": 2, "temperature": 0.7}
    loss = sl.cross_entropy(*arguments, z_loss=0.1, **options)
    assert_allclose(np.asarray(loss), (0.1 * squares - logprob).sum() / 3, rtol=1e-14)
    scores = sl.token_logprobs(*arguments, **options)
    assert_allclose(np.asarray(scores.logprob), logprob, rtol=1e-14)
    assert_allclose(np.asarray(scores.entropy), -(np.exp(log_p) * log_p).sum(1) * counts, 1e-14)
    assert np.asarray(scores.correct).tolist() == (X.argmax(1) == LABELS).tolist()


def differences(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(function(x + step) - function(x - step)) / 2e-6 for step in steps]
    return np.reshape(slopes, x.shape)


def test_the_fused_gradient_takes_the_options():
    options = {"softcap": 2, "temperature": 0.7, "z_loss": 0.1}
    expected = differences(lambda x: sl.cross_entropy(x, LABELS, **options), X)
    assert_allclose(sl.cross_entropy_with_grad(X, LABELS, **options)[1], expected, atol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sl.softmax(x, scale=0.5, mask=x[0] * 2, causal=True)[:, 0].sum(),
        lambda x: sl.softmax(x, scale=0.5, mask=[True, False, True] * 2)[:, 0].sum(),
        lambda x: sl.logsumexp(x, 0, scale=-2, bias=x[0]).sum(),
        lambda x: sl.logsumexp(x, 1, scale=3).sum(),
        lambda x: sl.cross_entropy(x, LABELS.tolist(), softcap=2, temperature=0.7, z_loss=0.1),
        lambda x: sl.token_logprobs(x, LABELS.tolist(), softcap=2).logprob.sum(),
        lambda x: sl.token_logprobs(x, LABELS.tolist(), temperature=2).entropy.sum(),
    ],
)
def test_autograd_sees_the_options(function):
    x = sl.tensor(X, requires_grad=True)
    function(x).backward()
    expected = differences(lambda x: function(sl.tensor(x)).item(), X)
    assert_allclose(x.grad.numpy(), expected, atol=1e-8)


@KINDS
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sl.softmax(x, scale=0), ValueError, "scale is 0, but must be from"),
        (lambda x: sl.softmax(x, scale="2"), TypeError, "scale is"),
        (lambda x: sl.softmax(x, mask=x[:2]), ValueError, r"mask has shape \(2, 6\)"),
        (lambda x: sl.logsumexp(x, scale=np.inf), ValueError, "scale is inf, but must be"),
        (lambda x: sl.logsumexp(x, bias=x[:2]), ValueError, r"bias has shape \(2, 6\)"),
        (lambda x: sl.cross_entropy(x, [0] * 4, softcap=-1), ValueError, "softcap is -1"),
        (lambda x: sl.cross_entropy(x, [0] * 4, z_loss=-1), ValueError, "z_loss is -1"),
        (lambda x: sl.token_logprobs(x, [0] * 4, temperature=0), ValueError, "temperature is 0"),
        (lambda x: sl.token_logprobs(x, x), TypeError, "integer labels"),
    ],
)
def test_a_bad_option_is_named(kind, call, error, message):
    with pytest.raises(error, match=message):
        call(kind(X))
