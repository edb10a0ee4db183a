"""Creation, printing and the loops over many elements, against NumPy, SciPy and PyTorch."""

import numpy as np
import pytest

import softlane as sl

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def host(x):
    return x.detach().cpu().numpy()


@pytest.mark.parametrize(
    "call",
    [
        "tensor([[1, 2], [3, 4]], **on)", "tensor([1, 2.5], **on)", "tensor([True], **on)",
        "tensor([], **on)", "tensor(2**62 + 1, **on)", "tensor(np.arange(3.0)[::-1].copy(), **on)",
        "tensor([np.float64(1)], **on)", "tensor([0.1, -2.7], dtype=lib.int64, **on)",
        "tensor([0.1], dtype=lib.float64, requires_grad=True, **on)",
        "tensor([1.00390625, 1.01171875], dtype=lib.bfloat16, **on)",
        "zeros(2, 3, **on)", "ones((2, 0), **on)", "ones([], dtype=lib.bool, **on)",
        "zeros(size=(2,), dtype=int, **on)", "full((2,), 3, **on)", "full([1], True, **on)",
        "full((2, 1), 0.1, dtype=lib.half, **on)", "arange(5, **on)", "arange(1, 2, 0.25, **on)",
        "arange(10, -3, -4, **on)", "arange(2**60, 2**60 + 3, **on)", "arange(3, 3, **on)",
        "arange(4, dtype=lib.float64, **on)", "Tensor([1, 2]).to(**on)",
    ],
)  # fmt: skip
def test_creation_gives_what_pytorch_gives(torch, device, call):
    own = eval(f"lib.{call}", {"lib": sl, "np": np, "on": {"device": device}})
    theirs = eval(f"lib.{call}", {"lib": torch, "np": np, "on": {"device": "cpu"}})
    assert (own.tolist(), own.shape, own.stride()) == (
        theirs.tolist(),
        theirs.shape,
        theirs.stride(),
    )
    assert str(own.dtype) == str(theirs.dtype).replace("torch", "softlane")
    assert (str(own.device), own.requires_grad) == (device, theirs.requires_grad)


def test_printing_is_pytorchs(torch):
    rng = np.random.default_rng(0)
    arrays = [
        np.array([np.nan, -np.inf, 0, 1.5]),
        np.array([np.inf, 3.0]),
        np.zeros((2, 0)),
        np.zeros(0),
    ]
    for shape in [(), (3,), (30,), (2, 3, 2), (2000,), (40, 50), (11, 2, 1, 60)]:
        for scale in (1, 1e-6, 300, 1e12):
            arrays += [
                rng.standard_normal(shape) * scale,
                np.round(rng.standard_normal(shape) * scale),
            ]
        arrays.append(1 + rng.random(shape))
    for array in arrays:
        for name in ("float32", "float64", "bfloat16", "int64", "bool"):
            if name == "int64" and not np.isfinite(array).all():
                continue
            tracked = name == "float64"
            own, theirs = (
                lib.tensor(array, dtype=getattr(lib, name), requires_grad=tracked)
                for lib in (sl, torch)
            )
            # The longer name of the library may move a suffix to a line of its own.
            texts = [
                repr(x).replace("softlane", "torch").partition("dtype=")
                for x in (own * 1, theirs * 1)
            ]
            assert texts[0][0].rstrip() == texts[1][0].rstrip()
            assert texts[0][2].split() == texts[1][2].split()


def test_draws_have_their_distributions(device, stats):
    sl.manual_seed(1)
    for dtype in (sl.float32, sl.float64):
        assert (
            stats.kstest(host(sl.rand(20000, dtype=dtype, device=device)), "uniform").pvalue > 1e-3
        )
        assert stats.kstest(host(sl.randn(20000, dtype=dtype, device=device)), "norm").pvalue > 1e-3
    shifted = sl.empty(100, 200, device=device).T.normal_(3, 0.5)
    assert stats.kstest(host(shifted).ravel(), stats.norm(3, 0.5).cdf).pvalue > 1e-3
    assert (
        stats.chisquare(np.bincount(host(sl.randint(-3, 4, (20000,), device=device)) + 3)).pvalue
        > 1e-3
    )
    assert sl.rand(20000, dtype=sl.bfloat16, device=device).max() == 1 - 2**-8
    assert set(sl.randint(2, (99,), device=device).tolist()) == {0, 1}


def test_a_seed_gives_the_same_draws_on_any_threads_and_device(device):
    def draws(threads, where):
        sl.set_num_threads(threads)
        sl.manual_seed(7)
        return [host(f(70001, device=where)) for f in (sl.rand, sl.rand, sl.randn)]

    usual = sl.get_num_threads()
    try:
        expected, got = draws(1, "cpu"), draws(3, device)
    finally:
        sl.set_num_threads(usual)
    np.testing.assert_array_equal(got[:2], expected[:2])
    np.testing.assert_allclose(got[2], expected[2], atol=0 if device == "cpu" else 3e-6, rtol=0)
    assert abs(np.corrcoef(got[0], got[1])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_are_within_two_ulp_over_the_whole_range(device, dtype):
    info = np.finfo(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal]
    reach = float(np.log(info.max))
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        wide = np.r_[rng.uniform(-1.3 * reach, 1.1 * reach, 20001), rng.normal(size=5000), special]
        for name, x in [("exp", wide), ("log", np.r_[np.exp(wide), special])]:
            stored = x.astype(dtype)
            exact = getattr(np, name)(stored.astype(np.longdouble)).astype(dtype)
            got = host(getattr(sl.tensor(stored, device=device), name)())
            finite = np.isfinite(exact)
            np.testing.assert_array_equal(got[~finite], exact[~finite])
            np.testing.assert_array_max_ulp(got[finite], exact[finite], 2)


@pytest.mark.parametrize("name", [*FLOATS, "int64", "bool"])
def test_conversions_round_as_pytorchs_do(torch, device, name):
    bits = np.arange(0, 2**32, 2**15 + 2**12, dtype=np.uint32).view(np.float32)
    bits = bits[np.abs(bits) < 2**62] if name == "int64" else bits
    own = sl.tensor(bits, device=device).to(getattr(sl, name)).double()
    np.testing.assert_array_equal(host(own), torch.tensor(bits).to(getattr(torch, name)).double())


@pytest.mark.parametrize("shape", [(70001,), (3, 40001), (20001, 3), (5, 300, 70), (1025, 33, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_large_loops_agree_with_numpy_in_any_layout(device, shape, dtype):
    values = np.random.default_rng(0).integers(-999, 999, shape).astype(dtype)
    if dtype == np.float32 and len(shape) > 1:
        values.flat[[1234, 40000]] = np.nan
    whole = sl.tensor(values, device=device)
    for x, array in [(whole, values), (whole.T, values.T), (whole[..., 1::2], values[..., 1::2])]:
        np.testing.assert_array_equal(host(x * x[0] - 3), array * array[0] - 3)
        np.testing.assert_array_equal(host(x > x[..., :1]), array > array[..., :1])
        np.testing.assert_array_equal(host(x.argmax()), array.argmax())
        np.testing.assert_array_equal(
            host(x.sum((0, -1)[: x.ndim])), array.sum((0, -1)[: x.ndim], np.float64)
        )
        for dim in range(x.ndim):
            np.testing.assert_array_equal(host(x.sum(dim)), array.sum(dim, np.float64))
            np.testing.assert_array_equal(host(x.max(dim).values), array.max(dim))
            np.testing.assert_array_equal(host(x.min(dim).indices), array.argmin(dim))


@pytest.mark.parametrize("dtype", [sl.float16, sl.bfloat16])
@pytest.mark.parametrize("value", [-3, 5, np.nan])
def test_a_half_precision_reduction_sees_every_element(device, dtype, value):
    values = np.zeros((130, 128 * 9), np.float32)
    values[np.arange(130), np.arange(130) * 7] = value
    x = sl.tensor(values, dtype=dtype, device=device)
    for own, exact in [
        (x.sum(1), values.sum(1)),
        (x.max(1).values, values.max(1)),
        (x.min(1).indices, values.argmin(1)),
    ]:
        np.testing.assert_array_equal(host(own.float()), exact)


def test_a_sum_does_not_drift(device):
    for dtype, count in [(sl.float32, 300_000), (sl.float16, 5000)]:
        assert sl.full((count,), 0.1, dtype=dtype, device=device).mean() == 0.1


def test_repeated_indices_add_their_gradients_and_the_last_assignment_wins(device):
    x = sl.zeros(3, 2, device=device, requires_grad=True)
    picks = sl.tensor([[2, 0], [2, -1]], device=device)
    (x[picks] * sl.arange(8.0, device=device).view(2, 2, 2)).sum().backward()
    assert x.grad.tolist() == [[2, 3], [0, 0], [10, 13]]
    y = sl.zeros(3, device=device)
    y[picks] = sl.tensor([[1.0, 2], [3, 4]], device=device)
    assert y.tolist() == [2, 0, 4]


def test_an_overlapping_source_is_read_before_it_is_overwritten(device):
    x = sl.arange(5000, device=device)
    x[1:] += x[:-1]
    np.testing.assert_array_equal(host(x)[1:], 2 * np.arange(1, 5000) - 1)


@pytest.mark.parametrize("name", FLOATS)
def test_products_take_any_layout(device, name):
    rng, dtype = np.random.default_rng(0), getattr(sl, name)
    a, b = rng.integers(-2, 3, (2, 12, 12)), rng.integers(-2, 3, (12, 12))
    views = [lambda x: x, lambda x: x.T if x.ndim == 2 else x[0].T, lambda x: x[..., :6, :6],
             lambda x: x[..., ::2, ::2], lambda x: x[..., 1:2, :6],
             lambda x: x[..., :6, 2:3]]  # fmt: skip
    for left in views:
        for right in views:
            if left(a).shape[-1] == right(b).shape[0]:
                own = left(sl.tensor(a, dtype=dtype, device=device)) @ right(
                    sl.tensor(b, dtype=dtype, device=device)
                )
                assert own.tolist() == (left(a) @ right(b)).tolist()
