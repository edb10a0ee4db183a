"""The options of softmax and cross_entropy, and token_logprobs from logits."""

import itertools
import math

import pytest

# Of the largest result. The options round the logits once or twice, which the reference does not.
MARGINS = {"float64": 1e-13, "float32": 3e-6, "float16": 2**-10, "bfloat16": 2**-7}
each_dtype = pytest.mark.parametrize("dtype", MARGINS)


def logits(torch, shape, dtype, place):
    return (3 * torch.randn(shape)).to(place, getattr(torch, dtype))


@each_dtype
@pytest.mark.parametrize("is_dense", [False, True])
def test_each_pair_of_the_losss_options(st, torch, reference, place, dtype, is_dense):
    names = [name for name in reference.OPTIONS if not (is_dense and name == "ignore_index")]
    shapes = itertools.cycle([(9, 5), (7, 77), (3, 8300), (2, 11, 40), (70, 1100)])
    for own, reduction in itertools.product(reference.pairs(names), ["none", "sum", "mean"]):
        x = logits(torch, next(shapes), dtype, place)
        options = reference.options_for(own, x.shape[1], x) | {"reduction": reduction}
        target = reference.labels_for(x.shape[:1] + x.shape[2:], x.shape[1], options).to(place)
        if is_dense:
            target = torch.rand_like(x) / x.shape[1]
        wide = torch.promote_types(x.dtype, torch.float32)
        got = reference.outcome(lambda x: st.cross_entropy(x, target, dtype=wide, **options), [x])
        exact = target.double() if is_dense else target
        expected = reference.outcome(lambda x: reference.loss(x, exact, **options), [x], wide=True)
        reference.assert_same(got[:1], expected[:1], min(MARGINS[dtype], 3e-6), (own, reduction))
        reference.assert_same(got[1:], expected[1:], MARGINS[dtype], (own, reduction))


@each_dtype
def test_token_logprobs(st, torch, reference, place, dtype):
    shapes = [(5,), (9, 5), (2, 7, 77), (5, 8300), (2, 70001)]
    for own, shape in itertools.product(reference.pairs(reference.TOKEN_OPTIONS), shapes):
        x = logits(torch, shape, dtype, place)
        options = reference.options_for(own, shape[-1], x)
        labels = reference.labels_for(shape[:-1], shape[-1], options).to(place)
        labels = labels.where(torch.rand(labels.shape, device=place) < 0.5, x.argmax(-1))
        if "softcap" in options:
            # The cap would make equal numbers of the largest logits.
            x = x / 4
        else:
            x[..., 1] = x[..., 1].where(labels == 1, -math.inf)
        got = reference.outcome(lambda x: st.token_logprobs(x, labels, **options), [x])
        expected = reference.outcome(
            lambda x: reference.token_logprobs(x, labels, **options), [x], wide=True
        )
        reference.assert_same(got[:3], expected[:3], min(MARGINS[dtype], 3e-6), (own, shape))
        reference.assert_same(got[3:], expected[3:], MARGINS[dtype], (own, shape))


@pytest.mark.parametrize("classes", [7, 300, 20000])
def test_of_equal_maxima_the_first_is_the_argmax(st, torch, place, classes):
    x = torch.zeros(4, classes, device=place)
    x[:, [2, classes - 2]] = 1
    labels = torch.tensor([1, 2, classes - 2, classes - 1], device=place)
    assert st.token_logprobs(x, labels).correct.tolist() == [False, True, False, False]


def test_a_confident_row_keeps_its_entropy(st, torch, place):
    x = torch.tensor([[30.0, 0]], device=place, requires_grad=True)
    scores = st.token_logprobs(x, torch.tensor([0], device=place))
    assert scores.logprob.item() == pytest.approx(-math.exp(-30), rel=1e-6, abs=0)
    assert scores.entropy.item() == pytest.approx(31 * math.exp(-30), rel=1e-6, abs=0)
    (grad,) = torch.autograd.grad(scores.entropy.sum(), x)
    assert grad[0].tolist() == pytest.approx([-30 * math.exp(-30), 30 * math.exp(-30)], 1e-5, 0)


def test_an_ignored_row_may_hold_anything(st, torch, place):
    x = torch.tensor([[math.nan, 1], [2, 3]], device=place, requires_grad=True)
    labels = torch.tensor([-100, 1], device=place)
    scores = st.token_logprobs(x, labels, softcap=5)
    loss = st.cross_entropy(x, labels, softcap=5, z_loss=0.1)
    (grad,) = torch.autograd.grad(loss + scores.entropy.sum() + scores.logprob.sum(), x)
    assert [*(own[0].item() for own in scores), *grad[0].tolist()] == [0] * 5
    assert loss.isfinite()


def attention(torch, x, dim, scale=1.0, mask=None, causal=False):
    z = x * scale
    if mask is not None:
        z = z.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else z + mask
    if causal:
        z = z.masked_fill(~torch.ones_like(x, dtype=torch.bool).tril(), -math.inf)
    is_empty = (z == -math.inf).all(dim, keepdim=True)
    return z.masked_fill(is_empty, 0).softmax(dim).masked_fill(is_empty, 0)


@each_dtype
@pytest.mark.parametrize("kind", [None, "boolean", "additive", "rows"])
def test_each_set_of_softmaxs_options(st, torch, reference, place, dtype, kind):
    layouts = [((2, 5, 5), -1), ((2, 70, 70), -1), ((90, 37), 1), ((3, 9000), -1), ((2, 9, 40), 1)]
    for scale, causal, (shape, dim) in itertools.product([None, 0.3], [False, True], layouts):
        if causal and dim % len(shape) != len(shape) - 1:
            continue
        x, mask = logits(torch, shape, dtype, place), None
        if kind is not None:
            mask = torch.rand((shape[-2], 1) if kind == "rows" else shape[-2:], device=place) < 0.7
            mask[1], mask[2, mask.shape[1] // 3 :] = False, False
        if kind == "additive":
            mask = torch.randn_like(mask, dtype=x.dtype).masked_fill(~mask, -math.inf)
        inputs = [x, mask] if kind == "additive" else [x]
        got = reference.outcome(
            lambda x, own=mask: st.softmax(x, dim, scale=scale, mask=own, causal=causal), inputs
        )
        expected = reference.outcome(
            lambda x, own=mask: attention(torch, x, dim, scale or 1, own, causal), inputs, wide=True
        )
        case = scale, causal, shape
        reference.assert_same(got[:1], expected[:1], MARGINS[dtype], case)
        # The backward pass starts from the rounded result, and its terms cancel.
        for grad, exact, factor in zip(got[1:], expected[1:], (scale or 1, 2), strict=False):
            terms = 2 * factor * expected[0].max().item()
            torch.testing.assert_close(grad.double(), exact, rtol=0, atol=terms * MARGINS[dtype])


def test_what_is_hidden_plays_no_part(st, torch, place):
    visible = torch.ones(40, 40, dtype=torch.bool, device=place).tril()
    x = torch.zeros(40, 40, device=place).masked_fill(~visible, math.nan)
    x[0, 5] = math.inf
    expected = visible / visible.sum(1, keepdim=True)
    additive = torch.zeros_like(x).masked_fill(~visible, -math.inf)
    for options in ({"causal": True}, {"mask": visible}, {"mask": additive, "scale": 2}):
        torch.testing.assert_close(st.softmax(x, -1, **options), expected)
    x[7, 0] = math.nan
    assert st.softmax(x, -1, mask=visible).isnan().any(1).nonzero().tolist() == [[7]]


def test_a_long_causal_row_spans_blocks(st, torch, place):
    x = torch.zeros((), device=place).expand(8200, 8300)
    y = st.softmax(x, -1, dtype=torch.bfloat16, causal=True)
    assert (y != 0).sum(1).tolist() == list(range(1, 8201))
    assert y[-1, 0].item() == pytest.approx(1 / 8200, rel=2**-8)


def functions_of(st, torch):
    labels, mask = torch.tensor([1, -100, 4]), torch.rand(3, 5) < 0.7
    weight = torch.rand(5, dtype=torch.float64)
    return [
        lambda x: st.softmax(x, -1, scale=0.5, mask=mask, causal=True),
        lambda x: st.cross_entropy(x, labels, weight, softcap=2, z_loss=0.1, temperature=0.5),
        lambda x: sum(st.token_logprobs(x, labels, softcap=2, temperature=0.5)[:2]),
    ]


@pytest.mark.parametrize("which", range(3))
def test_the_options_have_every_derivative(st, torch, which):
    function = functions_of(st, torch)[which]
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), function(x))
    torch.testing.assert_close(torch.vmap(function)(x[None])[0], function(x))


def test_bad_options_are_named(st, torch):
    x, labels = torch.zeros(2, 3), torch.tensor([0, 3])
    for error, message, call in [
        (ValueError, "scale is -1, but must be from", lambda: st.softmax(x, 1, scale=-1)),
        (TypeError, "mask has dtype int64", lambda: st.softmax(x, 1, mask=labels)),
        (ValueError, r"mask has shape \(2,\), but", lambda: st.softmax(x, 1, mask=labels > 0)),
        (ValueError, "causal=True it must be the last", lambda: st.softmax(x, 0, causal=True)),
        (IndexError, "dim is 2", lambda: st.softmax(x, 2, scale=2)),
        (ValueError, "softcap is 0, but", lambda: st.cross_entropy(x, labels, softcap=0)),
        (ValueError, "z_loss is nan", lambda: st.cross_entropy(x, labels, z_loss=math.nan)),
        (TypeError, "temperature is a str", lambda: st.cross_entropy(x, labels, temperature="1")),
        (IndexError, r"target\[1\] is 3, but", lambda: st.cross_entropy(x, labels, z_loss=1)),
        (IndexError, r"target\[1\] is 3, but", lambda: st.token_logprobs(x, labels)),
        (ValueError, r"must be \(2,\), one label", lambda: st.token_logprobs(x, labels[:1])),
        (TypeError, "must hold integer labels", lambda: st.token_logprobs(x, x[:, 0])),
    ]:
        with pytest.raises(error, match=message):
            call()
