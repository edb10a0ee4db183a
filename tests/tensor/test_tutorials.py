"""Programs for PyTorch print the same with only their imports changed."""

import io
import math
import re
from pathlib import Path

import numpy as np
import pytest

import softlane as sl


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", ["tensors", "autograd", "training"])
def test_a_program_prints_what_it_does_in_pytorch(name, capsys):
    program = (Path(__file__).with_name("tutorials") / f"{name}.py").read_text()
    exec(program, {"__name__": name})
    expected = capsys.readouterr().out
    changed = re.sub(r"(?m)^import torch$", "import softlane as torch", program)
    exec(re.sub(r"(?m)^(import|from) torch", r"\1 softlane", changed), {"__name__": name})
    assert capsys.readouterr().out.replace("softlane.", "torch.") == expected


def round_trip(value):
    sl.save(value, file := io.BytesIO())
    return sl.load(io.BytesIO(file.getvalue()))


def test_a_checkpoint_keeps_its_structure():
    pytest.importorskip("safetensors")
    one, two = sl.ones(2), sl.arange(3)
    plain = {3: [1, 2.5, None, True], "é": ("a", {"tensor": math.inf}), "big": 2**70, "none": {}}
    loaded = round_trip({"a": {"b": one}, "a.b": two, "plain": plain})
    assert (loaded["a"]["b"].tolist(), loaded["a.b"].tolist()) == ([1, 1], [0, 1, 2])
    assert loaded["plain"] == plain
    assert round_trip(two).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match=r"obj\['a'\]\[0\] is of type object, but must be a Tensor"):
        round_trip({"a": [object()]})


def test_an_optimizer_refuses_the_state_of_another(device):
    weight = sl.ones(2, device=device, requires_grad=True)
    own, other = (sl.optim.SGD([w], 0.5, 0.5) for w in (weight, sl.ones(3, requires_grad=True)))
    weight.sum().backward()
    own.step()
    with pytest.raises(ValueError, match=r"momentum_buffer has shape \(2,\), but must have"):
        other.load_state_dict(own.state_dict())
    resumed = sl.optim.SGD([weight], 9)
    resumed.load_state_dict(own.state_dict())
    resumed.step()
    assert weight.tolist() == [-0.25, -0.25]


def test_draws_have_their_distributions(device, stats):
    sl.manual_seed(0)
    weights = sl.tensor([[1.0, 0.0, 3.0, 4.0]] * 400, device=device)
    for replacement, second in [(True, [1, 3, 4]), (False, [3 / 5 + 1, 3 / 7 + 3, 4 / 7 + 12 / 5])]:
        counts = np.bincount(weights.multinomial(2, replacement)[:, 1].cpu().numpy(), minlength=4)
        assert counts[1] == 0
        assert stats.chisquare(counts[[0, 2, 3]], np.array(second) * 50).pvalue > 1e-3
    dropped = sl.nn.Dropout(0.75)(sl.ones(2000, device=device))
    assert set(dropped.tolist()) == {0, 4}
    assert stats.binomtest(int((dropped == 0).sum()), 2000, 0.75).pvalue > 1e-3
    order = sl.randperm(300, device=device).tolist()
    assert sorted(order) == list(range(300))
    assert stats.spearmanr(order, range(300)).pvalue > 1e-3


def test_topk_orders_what_is_not_finite(device):
    x = sl.tensor([0, math.inf, -math.inf, math.nan, 5], device=device)
    assert x.topk(5).indices.tolist() == [3, 1, 4, 0, 2]
    assert x.topk(2, largest=False).values.tolist() == [-math.inf, 0]


def test_the_distillation_loss_has_a_gradient(device):
    student = sl.tensor([[1.0, 2.0, 5.0]], device=device).log().requires_grad_()
    loss = sl.distillation_loss(student, sl.tensor([[0, 0, -math.inf]], device=device))
    (8 * loss).backward()
    assert loss.item() == pytest.approx(math.log(8) / 2)
    assert student.grad.tolist()[0] == pytest.approx([-3, -2, 5])


def test_a_row_that_cannot_be_sampled_is_reported(device):
    logits = sl.tensor([[0, -math.inf], [math.nan, 0]], device=device)

    def draw():
        tokens = sl.sample(logits).token
        sl.cuda.check_errors()
        return tokens

    with pytest.raises(ValueError, match=r"sample.*: logits has NaN.* in row 1"):
        draw()
    logits[1, 0] = -math.inf
    assert draw().tolist() == [0, 1]
