"""What test_sharded.py runs under torchrun. Every rank draws the same whole problem."""

import itertools
import math

import head_reference as reference
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import linear

import softlane.torch as st

TOKENS, FEATURES, CLASSES = 23, 8, 150
BUDGET = 9 * 4 * 100

dist.init_process_group("gloo")
GROUP, RANK, RANKS = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
# Uneven, padded, and with a shard that is all padding or empty.
LAYOUTS = {
    2: [(0, 53, 150), (0, 80, 160), (0, 150, 153)],
    3: [(0, 7, 100, 150), (0, 80, 160, 240), (0, 90, 90, 150)],
}[RANKS]


def check(own, sharded, whole, inputs, class_dims, note):
    """`class_dims` says how each input is split, if it is."""

    def part(x, dim):
        return x if dim is None else x.narrow(dim, own.start, own.stop - own.start)

    got = reference.outcome(sharded, list(map(part, inputs, class_dims)))
    expected = reference.outcome(whole, inputs, wide=True)
    count = len(inputs)
    reference.assert_same(got[:-count], expected[:-count], 4e-6, note)
    for grad, exact, dim in zip(got[-count:], expected[-count:], class_dims, strict=True):
        margin = 4e-6 * exact.abs().max().item()
        torch.testing.assert_close(grad.double(), part(exact, dim), rtol=0, atol=margin)


def check_options(names, reduction, bounds):
    own, shared = slice(*bounds[RANK : RANK + 2]), {"group": GROUP, "num_classes": CLASSES}
    inputs = [
        torch.randn(TOKENS, FEATURES),
        torch.randn(bounds[-1], FEATURES),
        torch.randn(bounds[-1]),
    ]
    logits = linear(*inputs)
    options = reference.options_for(names, CLASSES, logits)
    labels = reference.labels_for((TOKENS,), CLASSES, options)
    labels[:5] = logits[:5, :CLASSES].argmax(1)

    def exact(logits):
        if reduction is None:
            return reference.token_logprobs(logits[:, :CLASSES], labels, **options)
        return reference.loss(logits[:, :CLASSES], labels, reduction=reduction, **options)

    def from_logits(x):
        if reduction is None:
            return st.token_logprobs(x, labels, **shared, **options)
        return st.cross_entropy(x, labels, reduction=reduction, **shared, **options)

    def from_hidden(hidden, weight, bias):
        head = shared | options | {"linear_bias": bias, "memory_budget": BUDGET + RANK}
        if reduction is None:
            return st.token_logprobs(hidden, labels, linear_weight=weight, **head)
        return st.linear_cross_entropy(hidden, weight, labels, reduction=reduction, **head)

    note = names, reduction, bounds
    check(own, from_hidden, lambda *x: exact(linear(*x)), inputs, [None, 0, 0], note)
    check(own, from_logits, exact, [logits], [1], note)


def check_special_rows():
    """A confident row, a tie between shards, and a row whose other shards are all masked."""
    x = torch.zeros(3, 2 * RANKS)
    x[0, 0], x[1, [1, -1]], x[2, 2:] = 30, 1, -math.inf
    labels = torch.tensor([0, 2 * RANKS - 1, 0])
    own = x[:, 2 * RANK : 2 * RANK + 2].requires_grad_()
    got = st.token_logprobs(own, labels, group=GROUP)
    assert got.logprob[0].item() == pytest.approx((1 - 2 * RANKS) * math.exp(-30), 1e-6, 0)
    assert got.entropy[2].item() == pytest.approx(math.log(2))
    assert got.correct.tolist() == [True, False, True]
    assert torch.autograd.grad(got.entropy.sum() + got.logprob.sum(), own)[0].isfinite().all()


def check_dtensors():
    mesh = init_device_mesh("cpu", (RANKS,))
    inputs = [
        torch.randn(TOKENS, FEATURES),
        torch.randn(CLASSES + 1, FEATURES),
        torch.randn(CLASSES + 1),
    ]
    labels = reference.labels_for((TOKENS,), CLASSES, {})
    expected = reference.outcome(lambda *x: reference.loss(linear(*x), labels), inputs, wide=True)
    placements = Replicate(), Shard(0), Shard(0)
    spread = [distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
    for head in (
        lambda x, weight, bias: st.linear_cross_entropy(x, weight, labels, linear_bias=bias),
        lambda *x: st.cross_entropy(linear(*x), labels),
    ):
        loss, *grads = reference.outcome(head, spread)
        reference.assert_same([loss, *(grad.full_tensor() for grad in grads)], expected, 4e-6)
    with pytest.raises(ValueError, match=r"must be split by its classes, Shard\(0\)"):
        st.linear_cross_entropy(inputs[0], distribute_tensor(inputs[1], mesh, [Shard(1)]), labels)


def check_traffic():
    sent = []
    with pytest.MonkeyPatch.context() as patch:
        for name, place in (("all_gather", 1), ("all_reduce", 0)):

            def spy(*arguments, original=getattr(dist, name), place=place, **options):
                sent.append(tuple(arguments[place].shape))
                return original(*arguments, **options)

            patch.setattr(dist, name, spy)
        hidden, weight = torch.randn(20, 8, requires_grad=True), torch.randn(100, 8)
        options = {"group": GROUP, "memory_budget": 12 * 640}
        st.linear_cross_entropy(hidden, weight, torch.arange(20), **options).backward()
    assert sent == [(4,), (8, 7), (8, 7), (4, 7), (20, 8)]


def check_distillation(names, reduction, bounds):
    own, shared = slice(*bounds[RANK : RANK + 2]), {"group": GROUP, "num_classes": CLASSES}
    inputs = [
        torch.randn(TOKENS, FEATURES),
        torch.randn(bounds[-1], FEATURES),
        torch.randn(bounds[-1]),
    ]
    hidden, weight = torch.randn(TOKENS, 5), torch.randn(bounds[-1], 5)
    options = reference.distillation_options(names, TOKENS) | {"reduction": reduction}
    if "beta" not in names and reduction == "sum":
        options["beta"] = 1
    check(
        own,
        lambda x, w, b: st.linear_distillation_loss(
            x, w, hidden, weight[own], linear_bias=b, memory_budget=BUDGET, **options, **shared
        ),
        lambda *layer: reference.distillation(
            linear(*layer)[:, :CLASSES],
            linear(hidden.double(), weight[:CLASSES].double()),
            **options,
        ),
        inputs,
        [None, 0, 0],
        f"distillation, {options}",
    )
    index = reference.index_for(TOKENS, CLASSES)
    seen = {name: options[name] for name in ("softcap", "temperature") if name in options}
    check(
        own,
        lambda x, w, b: st.gather_logprobs(
            x, index, linear_weight=w, linear_bias=b, memory_budget=BUDGET, **seen, **shared
        ),
        lambda *layer: reference.gather_logprobs(linear(*layer)[:, :CLASSES], index, **seen),
        inputs,
        [None, 0, 0],
        f"gather, {seen}",
    )
    check(
        own,
        lambda x: st.gather_logprobs(x, index, **seen, **shared),
        lambda x: reference.gather_logprobs(x[:, :CLASSES], index, **seen),
        [linear(*inputs)],
        [1],
        f"gather of logits, {seen}",
    )


def check_faults():
    """Only the last rank has each fault. The next call shows that the ranks are still in step."""
    is_last = RANK == RANKS - 1
    good = {"input": torch.ones(3, 2), "linear_weight": torch.ones(5, 2), "target": torch.arange(3)}
    for change, error, message in [
        ({"target": torch.tensor([0, 99, 2])}, ValueError, f"rank {RANKS - 1} has another target"),
        ({"target": torch.tensor([1, 0, 2])}, ValueError, "must be given the same tokens"),
        ({"z_loss": 0.1}, ValueError, "other options than rank 0"),
        ({"softcap": -1}, ValueError if is_last else RuntimeError, "softcap is -1|has refused"),
        ({"weight": torch.ones(2)}, ValueError, "other options than rank 0"),
    ]:
        with pytest.raises(error, match=message):
            st.linear_cross_entropy(**good | (change if is_last else {}), group=GROUP)
        loss = st.linear_cross_entropy(**good, group=GROUP)
        assert loss.item() == pytest.approx(math.log(5 * RANKS))
    with pytest.raises(IndexError, match=rf"\[1\] is 99, but there are {5 * RANKS} classes"):
        st.linear_cross_entropy(**good | {"target": torch.tensor([0, 99, 2])}, group=GROUP)


torch.manual_seed(0)
layouts = itertools.cycle(LAYOUTS)
for reduction in ("none", "sum", "mean", None):
    for names in reference.pairs(list(reference.OPTIONS) if reduction else reference.TOKEN_OPTIONS):
        check_options(names, reduction, next(layouts))
reductions = itertools.cycle(["none", "sum", "mean", "sum"])
for names in reference.pairs(list(reference.DISTILLATION_OPTIONS)):
    check_distillation(names, next(reductions), next(layouts))
check_special_rows()
check_dtensors()
check_traffic()
check_faults()
print(f"rank {RANK} passed")
dist.destroy_process_group()
