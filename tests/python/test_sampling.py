"""The draws of `sample`. The contract suite holds its filters to a reference that sorts."""

import math

import numpy as np
import pytest

import softlane as sl


def uniforms(seeds):
    """Philox4x32-10 of a zero counter, from the paper, for seeds below 2**32."""
    low, x = np.uint64(2**32 - 1), [np.zeros_like(seeds)] * 4
    for i in range(10):
        first, second = np.uint64(0xD2511F53) * x[0], np.uint64(0xCD9E8D57) * x[2]
        keys = (seeds + np.uint64(i * 0x9E3779B9)) & low, np.uint64(i * 0xBB67AE85) & low
        x = [second >> 32 ^ x[1] ^ keys[0], second & low, first >> 32 ^ x[3] ^ keys[1], first & low]
    return ((x[1] << 32 | x[0]) >> 11) * 2.0**-53


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 90), ({"top_k": 20}, 20), ({"top_p": 0.9, "temperature": 0.5}, 12), ({"min_p": 0.1}, 24)],
)
def test_a_million_draws_have_the_distribution(stats, options, kept):
    ranks = np.random.default_rng(0).permutation(90)
    logits = np.broadcast_to(np.float32(-0.1 * ranks), (10**6, 90))
    counts = np.bincount(sl.sample(logits, seed=1, **options).token, minlength=90)
    mass = np.exp(-0.1 * ranks[ranks < kept] / options.get("temperature", 1))
    assert not counts[ranks >= kept].any()
    assert stats.chisquare(counts[ranks < kept], 10**6 * mass / mass.sum()).pvalue > 1e-3


def test_a_rare_token_is_reached_and_an_impossible_one_is_not():
    seeds = np.arange(10**6, dtype=np.uint64)
    # The rare token is put where the least of a million uniforms falls, behind impossible ones.
    seed, uniform = int(uniforms(seeds).argmin()), uniforms(seeds).min()
    for gap, expected in [(0.5e-9, 70000), (-0.1e-9, 5), (1.1e-9, 70002)]:
        p = np.zeros(151936)
        p[5], p[70000], p[70002:] = uniform - gap, 1e-9, (1 - uniform + gap - 1e-9) / 81934
        with np.errstate(divide="ignore"):
            assert sl.sample(np.log(p).astype(np.float32), seed=seed).token == expected


def test_a_row_with_its_own_seed_draws_the_same_in_any_batch():
    logits = np.random.default_rng(0).normal(size=(40, 3000)).astype(np.float32)
    seeds, offsets = np.arange(40) * 7, np.arange(40) % 3
    tokens = sl.sample(logits, top_p=0.9, seed=seeds, offset=offsets).token
    alone = [
        sl.sample(x, top_p=0.9, seed=int(s), offset=int(o)).token
        for x, s, o in zip(logits, seeds, offsets, strict=True)
    ]
    assert tokens.tolist() == alone
    assert len(set(sl.sample(np.zeros((40, 3000)), seed=0).token)) > 35


def test_a_temperature_of_zero_takes_the_first_largest():
    token, logprob = sl.sample([[1.0, 3.0, 3.0], [-math.inf, 0, -math.inf]], temperature=[0, 1])
    assert (token.tolist(), logprob.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("row", "options", "error", "message"),
    [
        ([0, math.nan], {}, ValueError, "row 1"),
        ([0, math.inf], {}, ValueError, "row 1"),
        ([-math.inf] * 2, {}, ValueError, "row 1"),
        ([0, 0], {"temperature": 0}, ValueError, "temperature is 0"),
        ([0, 0], {"top_k": -1}, ValueError, "top_k is -1"),
        ([0, 0], {"top_k": 0.5}, TypeError, "top_k"),
        ([0, 0], {"top_p": [1, 1.5]}, ValueError, r"top_p is 1\.5 in row 1"),
        ([0, 0], {"min_p": [0, 0, 0]}, ValueError, "min_p has shape"),
        ([0, 0], {"min_keep": 0}, ValueError, "min_keep is 0"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(row, options, error, message):
    logits = np.array([[1.0, 2.0], row])
    with pytest.raises(error, match=message):
        sl.filter_logits(logits, **{"top_k": 1} | options, out=logits)
    assert logits[0].tolist() == [1, 2]


@pytest.mark.parametrize(("setup", "distinct"), [("", 3), ("sl.manual_seed(0)", 1)])
def test_forked_workers_draw_alike_only_from_the_programs_seed(run_python, setup, distinct):
    code = f"""
        import os, numpy as np, softlane as sl
        def draw():
            print(sl.sample(np.zeros((4, 1000))).token, flush=True)
        {setup}
        draw()
        for _ in range(2):
            if os.fork() == 0:
                draw()
                os._exit(0)
            os.wait()
        draw()"""
    assert len(set(run_python(code).splitlines()[1:])) == distinct


def test_penalties_and_masks_apply_in_their_order():
    logits = np.float32([[2, -1, 4, 0, 1]] * 2)
    found = sl.filter_logits(
        logits, logit_bias=[-3, 0, 0, -math.inf, 0], history=[[0, 2, 2, -1], [1, -1, -1, -1]],
        repetition_penalty=[2, 4], frequency_penalty=0.5, presence_penalty=0.25,
        bitmask=np.int32([[0b01111], [-1]]), temperature=0.5,
    )  # fmt: skip
    assert (found / 2).tolist() == [
        [-2.75, -1, 0.75, -math.inf, -math.inf],
        [-1, -4.75, 4, -math.inf, 1],
    ]
    assert sl.sample(logits, history=[[], []], presence_penalty=9, top_k=1).token.tolist() == [2, 2]
    with pytest.raises(IndexError, match="history has 5 in row 1, but logits has 5 classes"):
        sl.sample(logits, history=[[0], [5]])


def test_a_decoding_head_on_arrays():
    random = np.random.default_rng(0)
    weight, hidden = (
        random.standard_normal((9000, 128), "f4"),
        random.standard_normal((2, 128), "f4"),
    )
    head, exact = sl.DecodingHead(weight), hidden.astype("f8") @ weight.T
    np.testing.assert_allclose(head.logits(hidden), exact, atol=1e-4)
    assert head.top_logits(hidden, 50).indices.tolist() == np.argsort(-exact)[:, :50].tolist()
    assert head.sample(hidden[0], temperature=0).token == exact[0].argmax()
    assert head.sample(hidden[:0]).token.shape == (0,)
    assert head.statistics()[:2] == (2, 1)
    assert head.statistics().copy_bytes <= 1.1 * weight.size
    with pytest.raises(
        TypeError, match="hidden has dtype float64, but must have the head's, float32"
    ):
        head.logits(exact[:, :128])
