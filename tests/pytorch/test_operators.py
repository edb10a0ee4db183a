"""Every operator of `torch.ops.softlane` passes `torch.library.opcheck`."""

import importlib

import pytest

LOSS = -100, "mean", 0.1, None, 5.0, 2.0, 0.0
SCORES = -100, "none", 0.0, -1, None, 1.0, 0.0
PICKS = -1, *SCORES[1:]
DISTILLATION = 0.5, 2.0, None, None, "mean", 1.0, 1.0


def calls_on_logits(torch, place):
    ops = torch.ops.softlane
    x = torch.randn(2, 5, 3, 4, device=place).to(memory_format=torch.channels_last)
    tracked, one = x.clone().requires_grad_(), x.new_ones(())
    labels, weight = torch.randint(5, (2, 3, 4), device=place), torch.rand(5, device=place)
    old, new = (labels, weight, 1, "mean", 0.1), (labels, weight, None)
    statistics = ops.loss(x, *new, x.dtype, *LOSS)[1]
    summary = ops.distillation(x, -x, None, *DISTILLATION)[1]
    large = torch.randn(1, 300, 1000, device=place).transpose(1, 2)
    return [
        ("scaled_softmax", tracked, x > 0, [1], x.dtype, False, 0.5, False),
        ("scaled_softmax_backward", x, x.softmax(1), [1], x.dtype, False, 0.5),
        ("scaled_logsumexp", tracked, -x, [1], False, x.dtype, 0.5),
        ("loss", tracked, *new, x.dtype, *LOSS),
        ("loss_backward", x, *new, statistics, None, one, None, *LOSS),
        ("token_logprobs", tracked, x.argmin(-1), None, None, x.dtype, *SCORES),
        ("distillation", tracked, -x, None, *DISTILLATION),
        ("distillation_backward", x, -x, None, summary, one, *DISTILLATION),
        ("sample_tokens", x, [None] * 6, 0.5, 2, 1.0, 0.0, 7, 0),
        ("filtered_logits", x, 1, [None] * 4, 0.5, 2, 1.0, 0.0),
        ("best_logprobs", x, 2, [one], 1.0),
        ("softmax", tracked, [1], x.dtype, False),
        ("softmax", x.bfloat16().requires_grad_(), [-1], x.dtype, True),
        ("softmax", large, [1], x.dtype, False),
        ("softmax_backward", x, x.softmax(1), [1], x.dtype, False),
        ("logsumexp", tracked, [0, -1], True, x.dtype),
        ("cross_entropy", tracked, *old, x.dtype),
        ("cross_entropy", tracked, x.softmax(1).requires_grad_(), None, -100, "none", 0.0, x.dtype),
        ("cross_entropy_backward", one, ops.cross_entropy(x, *old, x.dtype)[1], x, *old),
    ]


def calls_of_heads(torch, place, group):
    shapes = (6, 4), (5, 4), (5,), (6, 2), (5, 2)
    plain = [torch.randn(shape, device=place) for shape in shapes]
    tracked = [x.clone().requires_grad_() for x in plain]
    labels, index = torch.randint(5, (6,), device=place), torch.randint(5, (6, 2), device=place)
    ones, nothing, everything = torch.ones(6, device=place), [False] * 5, [True] * 5
    teacher = -plain[0], plain[1], None
    calls = [("sum_over_ranks", plain[0].cpu(), group)]
    for name, task, upstream in [
        ("linear_loss", (labels, None, None, *LOSS[:3], -1, *LOSS[4:]), (ones[0], None)),
        ("linear_scores", (labels, *SCORES, True), (ones, ones)),
        ("linear_picks", (index, *PICKS), (index.float(), None)),
        ("linear_divergence", (*teacher, None, None, *DISTILLATION), (ones[0], None)),
    ]:
        early = nothing if upstream[0].ndim else everything
        calls.append((name, *tracked, None, *task, 300, None, None, None, None, early))
        calls.append((name, *plain, torch.bfloat16, *task, None, None, None, *upstream, everything))

    def old(layer, op, config):
        return (
            *layer[:3],
            labels,
            None,
            None,
            op,
            torch.float32,
            300,
            None,
            None,
            [True] * 3,
            *config,
        )

    scoring, gathering = old(plain, "token_logprobs", SCORES), old(plain, "gather_logprobs", PICKS)
    distilling = *teacher, ones, None, torch.float32, torch.float32, 300, None, None, [True] * 3
    return [
        *calls,
        ("head_loss", *old(tracked, "token_logprobs", SCORES)),
        ("head_loss_backward", labels, ones, ones, ones, ones, *scoring),
        ("gather_logprobs", index, *old(tracked, "gather_logprobs", PICKS)),
        ("gather_logprobs_backward", labels, ones, index.float(), index, *gathering),
        ("head_distillation", *tracked[:3], *distilling, *DISTILLATION),
    ]


@pytest.mark.usefixtures("st")
@pytest.mark.slow
def test_every_operator_passes_opcheck(torch, place, request):
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    calls = calls_on_logits(torch, place) + calls_of_heads(
        torch, place, dist.group.WORLD.group_name
    )
    defined = importlib.import_module("softlane.torch._library").library._op_defs
    assert {f"softlane::{name}" for name, *_ in calls} == defined
    for name, *arguments in calls:
        outcome = torch.library.opcheck(getattr(torch.ops.softlane, name).default, arguments)
        assert set(outcome.values()) == {"SUCCESS"}, name
