import copy
import math
import subprocess
import sys
import warnings

import pytest


def test_each_way_to_call_runs_softlane_until_it_is_disabled(torch, st):
    nn, x, labels = torch.nn, torch.tensor([[30.0, 0]], requires_grad=True), torch.tensor([0])
    softmax, log_softmax, cross_entropy = (
        nn.functional.softmax,
        nn.functional.log_softmax,
        nn.functional.cross_entropy,
    )
    method, modules = x.softmax, (nn.Softmax(1), nn.CrossEntropyLoss())

    def taken():
        before = st.call_counts().softlane
        softmax(x, 1), log_softmax(x, 1), method(1), torch.softmax(x, 1), modules[0](x)
        return [
            cross_entropy(x, labels) > 0,
            modules[1](x, labels) > 0,
            st.call_counts().softlane - before,
        ]

    assert taken() == [False, False, 0]
    with st.enable():
        with st.enable():
            assert taken() == [True, True, 7]
        assert taken() == [True, True, 7]
    assert taken() == [False, False, 0]
    st.enable()
    loss = cross_entropy(x, labels) + softmax(x, 1)[0, 0]
    st.disable()
    loss.backward()
    assert taken() == [False, False, 0]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_what_softlane_does_not_take_is_counted_for_pytorch(torch, st, place):
    x = torch.zeros(2, 4, device=place)
    with st.enable():
        before = st.call_counts()
        results = torch.nested.nested_tensor([x]).softmax(-1)[0], x.softmax(1)
    assert [result.max() for result in results] == [0.25, 0.25]
    change = [new - old for new, old in zip(st.call_counts(), before, strict=True)]
    assert change == ([1, 1] if place == "cpu" else [0, 2])


def test_a_small_language_model_trains_alike(torch, st, place):
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix, self.head = (
                nn.Embedding(300, 32),
                nn.Linear(32, 96),
                nn.Linear(32, 300),
            )

        def forward(self, tokens):
            x = self.embed(tokens[:, :-1])
            q, k, v = self.mix(x).chunk(3, -1)
            future = torch.ones(16, 16, dtype=torch.bool, device=place).triu(1)
            x = x + (q @ k.mT / 6).masked_fill(future, -torch.inf).softmax(-1) @ v
            return nn.functional.cross_entropy(self.head(x).transpose(1, 2), tokens[:, 1:])

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(20):
            optimizer.zero_grad()
            loss = model(tokens)
            loss.backward()
            optimizer.step()
            yield loss.item()

    model, tokens = Model().to(place), torch.randint(300, (4, 17), device=place)
    expected = list(losses(copy.deepcopy(model)))
    with st.enable(cuda=place == "cuda"):
        before = st.call_counts().softlane
        assert list(losses(model)) == pytest.approx(expected, abs=1e-4, rel=0)
    assert (st.call_counts().softlane - before, expected[-1] < expected[0] / 2) == (40, True)


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_a_script_runs_with_its_arguments_threads_and_workers(tmp_path):
    (tmp_path / "beside.py").write_text("LOGITS = [30.0, 0.0]")
    (tmp_path / "train.py").write_text("""
import os, sys, torch
from beside import LOGITS

def is_exact(_=None):
    return bool(torch.tensor(LOGITS).repeat(99999, 1).log_softmax(1)[-1, 0] < 0)

def new_threads(count):
    before = len(os.listdir("/proc/self/task"))
    torch.set_num_threads(count)
    torch.ones(999999).exp()
    theirs = len(os.listdir("/proc/self/task"))
    is_exact()
    return theirs > before, len(os.listdir("/proc/self/task")) - theirs

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=is_exact, timeout=60)
    print(sys.argv[1:], new_threads(1)[1], new_threads(7), list(loader))
""")
    command = [
        sys.executable,
        "-m",
        "softlane.torch",
        "--counts",
        tmp_path / "train.py",
        "--counts",
        "-m",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert done.stdout == "['--counts', '-m'] 0 (True, 0) [True, True]\n", done.stderr
    assert done.stderr == "CallCounts(softlane=2, pytorch=0)\n"


def test_large_results_can_be_resized_and_cloned_lazily(torch, st):
    x, labels = torch.randn(512, 1000, requires_grad=True), torch.randint(1000, (512,))
    twice = torch.cat([x, x]).detach()
    expected = twice.softmax(-1)
    assert st._compat.CAN_CACHE_RESULTS
    with st.enable():
        for result in (x.detach().softmax(-1), st.softmax(x.detach(), -1)):
            torch.testing.assert_close(result._lazy_clone().mul_(2), 2 * expected[:512])
            torch.testing.assert_close(result.resize_(1024, 1000)[:512], expected[:512])
            torch.testing.assert_close(torch.softmax(twice, -1, out=result), expected)
        torch.nn.functional.cross_entropy(x, labels).backward()
    x.grad.untyped_storage().resize_(0)
    assert x.grad.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("name", ["_softmax", "_log_softmax"])
def test_bad_calls_get_pytorchs_own_errors(torch, st, name):
    forward, backward = getattr(torch, name), getattr(torch, f"{name}_backward_data")
    x = torch.ones(2, 3)

    def errors():
        for call in (
            lambda: forward(x.long(), 1, False),
            lambda: forward(x, 2, False),
            lambda: backward(x.long(), x.long(), 1, torch.int64),
            lambda: backward(x, x, -3, x.dtype),
        ):
            with pytest.raises((NotImplementedError, IndexError)) as raised:
                call()
            yield raised.type, str(raised.value)

    expected = list(errors())
    with st.enable():
        assert list(errors()) == expected


def test_the_loss_is_float32_where_autocast_does_not_cast_for_it(torch, st):
    """A GPU's autocast has no entry for the loss, only for the steps that PyTorch makes of it."""
    x, labels = torch.zeros(8192, 4096, dtype=torch.float16), torch.zeros(8192, dtype=torch.int64)
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("cross_entropy_loss", torch.library.fallthrough_kernel, "AutocastCPU")
    try:
        with st.enable(), torch.autocast("cpu", torch.float16):
            loss = torch.nn.functional.cross_entropy(x, labels, reduction="sum")
    finally:
        library._destroy()
    torch.testing.assert_close(loss, torch.tensor(8192 * math.log(4096)))


@pytest.mark.slow
@pytest.mark.usefixtures("st")
def test_a_loss_that_is_compiled_after_disable_has_its_gradient(run_python):
    run_python("""
import torch, softlane.torch
def gradient(prepare):
    torch.compiler.reset()
    x = torch.ones(3, 5, requires_grad=True)
    prepare(lambda x: torch.nn.functional.cross_entropy(x, torch.arange(3)))(x).backward()
    return x.grad
compile = lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)
with softlane.torch.enable():
    gradient(compile)
torch.testing.assert_close(gradient(compile), (0.2 - torch.eye(3, 5)) / 3)
""")
