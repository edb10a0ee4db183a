"""Seeded chains of ops give PyTorch's values, shapes, dtypes, gradients and errors."""

import os
import re

import numpy as np
import pytest
from chains import Draw, evaluate

import softlane as sl

STEPS = 12
SEEDS = int(os.environ.get("SOFTLANE_CHAINS", "900"))
# What only one of the two refuses: see the differences in docs/tensors.md.
ONLY_PYTORCH = re.compile("the written-to tensor refer to a single|which is output 0 of Logsumexp")
# For these, PyTorch saves an input or a result that softlane's gradient does without.
SAVES_MORE = re.compile(r"\b(pow|clamp|mse_loss|gather|topk|std|nll_loss)\(|\*\*")
ONLY_SOFTLANE = re.compile("that NllLossBackward0 needs has been modified")


def values_of(x):
    return np.array(x.detach().cpu().double().tolist()).reshape(tuple(x.shape))


def tolerance_of(pool):
    names = {str(x.dtype).partition(".")[2] for x in pool}
    return 0.05 if "bfloat16" in names else 6e-3 if "float16" in names else 2e-5


def assert_same(own, theirs, tolerance):
    assert (tuple(own.shape), str(own.dtype)) == (
        tuple(theirs.shape),
        str(theirs.dtype).replace("torch", "softlane"),
    )
    wanted = values_of(theirs)
    scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
    np.testing.assert_allclose(values_of(own), wanted, tolerance, tolerance * scale)


def run_chain(seed, torch, device, program):
    draw = Draw(seed)
    own, theirs = [], []
    for _ in range(STEPS):
        program.append(draw.step(theirs) if theirs else draw.new())
        got = evaluate(program[-1], sl, device, own)
        wanted = evaluate(program[-1], torch, "cpu", theirs)
        if isinstance(wanted, Exception):
            if ONLY_PYTORCH.search(str(wanted)):
                return
            assert isinstance(got, Exception), f"PyTorch raised {wanted!r}"
            program[-1] = f"# {program[-1]}"
            continue
        # PyTorch does not look at the dtype of an empty tensor.
        if isinstance(got, sl.DTypeError) and any(x.numel() == 0 for x in theirs):
            return
        assert not isinstance(got, Exception), repr(got)
        own.append(got)
        theirs.append(wanted)
        for a, b in zip(own, theirs, strict=True):
            assert_same(a, b, tolerance_of(theirs))
            assert (a.requires_grad, a.is_leaf) == (b.requires_grad, b.is_leaf)
        if not all(np.isfinite(values_of(x)).all() for x in theirs):
            return

    tracked = [i for i, x in enumerate(theirs) if not x.is_leaf]
    for i in tracked[-2:]:
        weights = f"lib.arange(t[{i}].numel(), device=device).reshape(t[{i}].shape) / 8 - 1"
        program.append(f"(t[{i}] * ({weights})).sum().backward(retain_graph=True)")
        got = evaluate(program[-1], sl, device, own)
        wanted = evaluate(program[-1], torch, "cpu", theirs)
        saves_more = "modified by an inplace" in str(wanted) and SAVES_MORE.search("".join(program))
        if saves_more or ONLY_SOFTLANE.search(str(got)) or ONLY_PYTORCH.search(str(wanted)):
            return
        assert (got is None) == (wanted is None), (got, wanted)
        if wanted is not None:
            return
    for a, b in zip(own, theirs, strict=True):
        if b.is_leaf:
            assert (a.grad is None) == (b.grad is None)
            if b.grad is not None and np.isfinite(values_of(b.grad)).all():
                assert_same(a.grad, b.grad, 2 * tolerance_of(theirs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_random_chains_agree_with_pytorch(torch, device):
    failures = []
    for seed in range(SEEDS if device == "cpu" else SEEDS // 3):
        program = []
        try:
            run_chain(seed, torch, device, program)
        except AssertionError as error:
            failures.append("\n".join([f"seed {seed}: {error}", *program]))
    assert not failures, f"{len(failures)} chains differ\n" + "\n\n".join(failures[:5])
