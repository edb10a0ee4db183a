"""What an installed wheel must do, on any system. It needs the extras onnx and transformers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import softlane as sl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def textbook_softmax(x):
    terms = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def logits(*shape):
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(4, 10), (300, 1001), (2, 150_000)])
def test_softmax_is_right_on_any_threads(shape):
    x = logits(*shape)
    sl.set_num_threads(3)
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(sl.softmax, [x] * 9):
            np.testing.assert_allclose(result, textbook_softmax(x), rtol=1e-6)


def test_a_bad_label_raises():
    with pytest.raises(IndexError, match="7"):
        sl.cross_entropy(logits(1, 3), [7])


def test_tensors_multiply_and_are_saved_over_a_file(tmp_path):
    for scale in (1, 2):
        sl.save({"w": scale * sl.ones(2, 3) @ sl.ones(3)}, tmp_path / "wéights")
    assert sl.load(tmp_path / "wéights")["w"].tolist() == [6, 6]


def test_onnx_runtime_loads_the_ops():
    onnx, runtime = __import__("onnx.parser"), __import__("onnxruntime")
    own = __import__("softlane.onnx").onnx
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[5, 99] x) => (float[5, 99] y) { y = Softmax(x) }"""
    model = own.convert(onnx.parser.parse_model(text))
    assert model.graph.node[0].domain != ""
    session = runtime.InferenceSession(
        model.SerializeToString(), own.register(runtime.SessionOptions())
    )
    x = logits(5, 99)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], textbook_softmax(x), rtol=1e-6)


def run(code):
    """In a process of its own, which a second OpenMP runtime or a foreign exception would end."""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=900)


@pytest.mark.parametrize("imports", ["softlane, torch", "torch, softlane"])
def test_enable_takes_pytorchs_ops_and_its_errors_are_exceptions(imports):
    run(f"""
import {imports}, pytest, softlane.torch
x, labels = torch.randn(300, 1000, requires_grad=True), torch.randint(1000, (300,))
def step():
    return x.softmax(1), torch.autograd.grad(torch.nn.functional.cross_entropy(x, labels), x)
expected = step()
with softlane.torch.enable():
    torch.testing.assert_close(step(), expected)
    with pytest.raises(RuntimeError):
        labels.softmax(0)
assert softlane.torch.call_counts().softlane == 2
""")


def test_a_real_model_is_fine_tuned_and_generates():
    run(f"""
import torch, transformers
from softlane.transformers import call_counts, patch
model = transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32)
text = "The lighthouse keeper counted the ships, and"
tokens = transformers.AutoTokenizer.from_pretrained("{MODEL}")(text, return_tensors="pt").input_ids
loss = model(tokens, labels=tokens).loss.item()
story = model.generate(tokens, max_new_tokens=8)

patch(model, sampling=True)
assert torch.equal(model.generate(tokens, max_new_tokens=8), story)
optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=1e-3), []
for _ in range(2):
    own = model(tokens, labels=tokens).loss
    own.backward()
    optimizer.step()
    losses.append(own.item())
assert abs(losses[0] - loss) < 1e-3 and losses[1] < losses[0], (loss, losses)
assert call_counts().softlane >= 2, call_counts()
""")
