"""The examples run on whichever device there is, and print what PyTorch prints for their values."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import softlane as sl

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "tensors"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")


def source_of(name):
    text = (FOLDER / name).read_text()
    if name.endswith(".py"):
        return text
    return "\n".join(
        "".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"
    )


@pytest.fixture
def plots(pyplot, monkeypatch):
    shown = []
    pyplot.switch_backend("agg")
    monkeypatch.setattr(
        pyplot, "show", lambda: (shown.append(pyplot.gca().get_lines()), pyplot.close())
    )
    return shown


@pytest.fixture
def torch_with_the_same_draws(torch, monkeypatch):
    def reset_parameters(layer):
        own = sl.nn.Linear(layer.in_features, layer.out_features)
        layer.load_state_dict({k: torch.from_dlpack(v) for k, v in own.state_dict().items()})

    monkeypatch.setattr(torch, "manual_seed", sl.manual_seed)
    monkeypatch.setattr(torch, "randn", lambda *shape: torch.from_dlpack(sl.randn(*shape)))
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", reset_parameters)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.usefixtures("torch_with_the_same_draws")
@pytest.mark.parametrize(
    "name", ["softmax_layer.py", "small_model.py", "tour.py", "temperature.ipynb"]
)
def test_an_example_prints_what_pytorch_prints(name, capsys, request):
    plots = request.getfixturevalue("plots") if name.endswith("ipynb") else None
    exec(source_of(name), {})
    own = capsys.readouterr().out
    exec(source_of(name).replace("softlane", "torch"), {})
    theirs = capsys.readouterr().out

    if sl.cuda.is_available():
        assert "device='cuda:0'" in own or (name == "tour.py" and sl.cuda.device_count() == 1)
        if name == "small_model.py":
            own, _, error = own.partition("Error: ")
            assert (
                error == "linear: input is on cpu, but weight is on cuda:0; "
                "move input with .to('cuda:0')\n"
            )
        own = re.sub(r",\s+device='cuda:0'", "", own).replace("cuda:0", "cpu")
    words = [re.sub(r"\s", "", NUMBER.sub("#", text)) for text in (own, theirs)]
    assert words[0].replace("softlane", "torch") == words[1]
    numbers = [list(map(float, NUMBER.findall(text))) for text in (own, theirs)]
    assert numbers[0] == pytest.approx(numbers[1], abs=1.01e-4)
    if name.endswith("ipynb"):
        for own_line, their_line in zip(*plots, strict=True):
            assert own_line.get_xydata() == pytest.approx(their_line.get_xydata(), abs=1e-5)
        assert len(plots[0]) == 3


@pytest.mark.usefixtures("sklearn")
@pytest.mark.parametrize("flags", [[], ["--autocast"]], ids=["float32", "autocast"])
def test_a_network_learns_the_digits(flags, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train_digits.py", *flags])
    runpy.run_path(str(FOLDER / "train_digits.py"))
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 96
