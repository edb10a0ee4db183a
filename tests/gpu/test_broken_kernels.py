"""A kernel is broken on purpose, in a process of its own, and the self-check keeps work from it."""

import textwrap

import pytest

# PyTorch has no tensors on the test runtime, so those on the CPU are said to be on cuda:0.
START = """
import importlib.util, sys, warnings
spec = importlib.util.spec_from_file_location("softlane._native", {path!r})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
import ctypes
ctypes.CDLL({path!r}).test_break_kernels({kernel!r})
import softlane as sl
"""
WITH_TORCH = """
import torch, transformers, softlane.torch as st, softlane.transformers
from softlane.torch import _arguments
from torch.utils._python_dispatch import TorchDispatchMode
_arguments.runs_on.__code__ = (lambda x, family: works_on_gpu(0, family)).__code__

def used(call):
    names = set()
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.namespace)
            return op(*args, **(kwargs or {}))
    with Watch():
        call()
    return "softlane" if "softlane" in names else "pytorch"

warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: print("warning:", str(message)[:50])
torch.manual_seed(0)
x, labels = torch.randn(4, 16), torch.arange(4)
config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=64, pad_token_id=0)
model = transformers.GPT2LMHeadModel(config).eval()
"""


@pytest.fixture
def with_broken(request, run_python):
    def run(kernel, code, prelude=""):
        start = START.format(path=request.config.getoption("--test-runtime"), kernel=kernel)
        return run_python(start + prelude + textwrap.dedent(code)).splitlines()

    return run


def test_the_array_functions_raise_and_show_config_says_why(with_broken):
    code = """
        x = sl.zeros(1, 4, device="cuda:0")
        try:
            sl.sample(x)
        except RuntimeError as error:
            print(error)
        failed = [name for name, why in sl.cuda.self_check(0).items() if why]
        print(sl.softmax(x, 1).tolist(), failed)
        sl.show_config()
    """
    error, others, *config = with_broken(b"6SelectI", code)
    assert error.startswith("sampling: these kernels have failed their self-check on cuda:0")
    assert others == "[[0.25, 0.25, 0.25, 0.25]] ['sampling']"
    assert any("sampling FAILED on cuda:0: for bfloat16" in line for line in config)


@pytest.mark.usefixtures("torch", "transformers")
def test_a_broken_loss_is_left_to_pytorch_with_one_warning(with_broken):
    code = """
        for _ in range(2):
            print(used(lambda: st.cross_entropy(x, labels)), used(lambda: st.softmax(x, 1)))
        exact = torch.nn.functional.cross_entropy(x @ x.T, labels)
        torch.testing.assert_close(st.linear_cross_entropy(x, x, labels), exact)
        ids = torch.randint(64, (2, 40))
        stock = model(ids, labels=ids).loss
        warnings.simplefilter("ignore")
        print(softlane.transformers.patch(model)(ids, labels=ids).loss.equal(stock))
        print(softlane.transformers.call_counts())
    """
    assert with_broken(b"CrossEntropy", code, WITH_TORCH) == [
        "warning: softlane does not use its loss kernels on cuda:0, ",
        "pytorch softlane",
        "pytorch softlane",
        "warning: softlane does not use its head kernels on cuda:0, ",
        "True",
        "CallCounts(softlane=0, pytorch=1)",
    ]


@pytest.mark.usefixtures("torch", "transformers")
def test_broken_sampling_leaves_generate_stock_and_the_functions_right(with_broken):
    code = """
        def generate():
            torch.manual_seed(1)
            return model.generate(labels[None] + 1, do_sample=True, max_new_tokens=9)
        warnings.simplefilter("ignore")
        stock = generate()
        softlane.transformers.patch(model, sampling=True)
        print(generate().equal(stock))
        print(st.sample(x, temperature=0).token.equal(x.argmax(1)))
        print(st.DecodingHead(x).top_logits(x, 1).indices[:, 0].equal((x @ x.T).argmax(1)))
    """
    assert with_broken(b"6SelectI", code, WITH_TORCH) == ["True"] * 3


@pytest.mark.usefixtures("torch", "transformers")
def test_broken_distillation_is_left_to_pytorch_and_to_trl(with_broken, needs):
    needs("trl", "1")
    code = """
        warnings.simplefilter("ignore")
        exact = torch.nn.functional.kl_div(x.log_softmax(1), (-x).softmax(1), reduction="batchmean")
        torch.testing.assert_close(st.distillation_loss(x, -x), exact)
        module = sys.modules["trl.trainer.distillation_trainer"]
        losses = module.ChunkedDivergenceFunction.apply(
            x, x, None, -x, x, None, 0.0, 1.0, 1.0, None, 1.0, None
        )[0]
        torch.testing.assert_close(losses.mean(), st.distillation_loss(x @ x.T, -x @ x.T))
        print(softlane.trl.call_counts())
    """
    prelude = "import softlane.trl; softlane.trl.enable()" + WITH_TORCH
    assert with_broken(b"7DistillI", code, prelude) == ["CallCounts(softlane=0, pytorch=1)"]
