"""At the ends of its range, an integer option gives the right result or an error that names it."""

import sys

import pytest

import softlane as sl

EXTREMES = [-(2**63) - 1, -(2**63), -(2**31) - 1, 2**31, 2**32 + 1, 2**62, sys.maxsize, 2**64]
NEVER, POSITIVE = range(0), range(1, 2**63)
SIGNED, SEEDS = range(-(2**63), 2**63), range(-(2**63), 2**64)
# The function, its other arguments, the option, the values it takes, and a small one that acts so.
CASES = [
    *((op, "x", "dim", NEVER, None) for op in ("softmax", "log_softmax", "logsumexp")),
    ("cross_entropy", "x y", "dim", NEVER, None),
    ("cross_entropy", "x y", "ignore_index", SIGNED, -1),
    ("token_logprobs", "x y", "ignore_index", SIGNED, -1),
    ("filter_logits", "x", "top_k", POSITIVE, 0),
    ("filter_logits", "x", "min_keep", POSITIVE, 3000),
    ("sample", "peaked", "top_k", POSITIVE, 0),
    ("sample", "peaked", "seed", SEEDS, 0),
    ("sample", "peaked", "offset", SEEDS, 0),
    ("top_logprobs", "x", "k", NEVER, None),
]
HEAD_CASES = [
    ("cross_entropy", "x y", "num_classes", NEVER, None),
    ("linear_cross_entropy", "x w y", "ignore_index", SIGNED, -1),
    ("linear_cross_entropy", "x w y", "num_classes", NEVER, None),
    ("linear_cross_entropy", "x w y", "memory_budget", POSITIVE, 1 << 20),
    ("linear_distillation_loss", "x w peaked w", "memory_budget", POSITIVE, 1 << 20),
    ("linear_distillation_loss", "x w peaked w", "num_classes", NEVER, None),
]


@pytest.mark.parametrize(
    ("front_end", "case"),
    [(end, case) for end in ("arrays", "torch") for case in CASES]
    + [("torch", case) for case in HEAD_CASES],
    ids=lambda value: value if isinstance(value, str) else f"{value[0]}-{value[2]}",
)
def test_an_integer_option(st, torch, front_end, case):
    op, names, option, accepted, alike = case
    x = torch.randn(3, 3000)
    inputs = {"x": x, "y": torch.tensor([0, 4, 2]), "w": torch.randn(5, 3000), "peaked": x * 1e6}
    others = {"top_p": 0.5} if option == "min_keep" else {}

    def call(value):
        function = getattr(sl if front_end == "arrays" else st, op)
        return function(*map(inputs.get, names.split()), **{option: value}, **others)

    for value in EXTREMES:
        if value in accepted:
            torch.testing.assert_close(call(value), call(alike), rtol=0, atol=0)
            continue
        # PyTorch words the errors of calls that have none of softlane's options.
        words = f"{option}|Overflow|Dimension" if front_end == "torch" else option
        with pytest.raises((ValueError, IndexError, RuntimeError), match=words):
            call(value)


def test_the_largest_min_keep_keeps_all(torch):
    x = torch.randn(3, 3000)
    assert torch.equal(sl.filter_logits(x, top_k=1, min_keep=sys.maxsize), x)
