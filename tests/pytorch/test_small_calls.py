"""Small calls on the CPU take a native route, which must give what the general one gives."""

import contextlib
import importlib

import pytest


def calls(torch, st, dtype):
    labels = torch.tensor([[0, 4, -100], [2, 2, 1]])
    weight, dense = torch.rand(5, dtype=dtype), torch.rand(2, 5, 3, dtype=dtype)
    return [
        lambda x: st.softmax(x, -1),
        lambda x: st.log_softmax(x, 1),
        lambda x: st.logsumexp(x, 1),
        lambda x: st.logsumexp(x, -1, True),
        lambda x: st.cross_entropy(x, labels, weight, label_smoothing=0.1),
        lambda x: st.cross_entropy(x, labels, reduction="none", ignore_index=-100),
        lambda x: st.cross_entropy(x, dense, reduction="sum"),
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layout", ["dense", "permuted", "padded"])
def test_results_and_gradients_have_the_general_routes_bits_and_strides(torch, st, dtype, layout):
    counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode
    dtype = getattr(torch, dtype)
    x = {
        "dense": torch.randn(2, 5, 3, dtype=dtype),
        "permuted": torch.randn(3, 2, 5, dtype=dtype).permute(1, 2, 0),
        "padded": torch.randn(2, 5, 4, dtype=dtype)[..., :3],
    }[layout].requires_grad_()
    watched, unwatched = lambda: counter(display=False), contextlib.nullcontext
    for call in calls(torch, st, dtype):
        found = []
        for forward, backward in ((watched, watched), (unwatched, watched), (unwatched, unwatched)):
            with forward():
                result = call(x)
                with torch.no_grad():
                    alone = call(x)
            with backward():
                upstream = torch.arange(1.0, result.numel() + 1).reshape(result.shape).to(dtype)
                found.append((result, alone, *torch.autograd.grad(result, x, upstream)))
        for other in found[1:]:
            torch.testing.assert_close(other, found[0], rtol=0, atol=0)
            assert other[0].stride() == other[1].stride() == found[0][0].stride()
        assert found[-1][2].stride() == torch.empty_like(x).stride()


def test_they_have_nodes_of_their_own(torch, st):
    if torch.__version__ < "2.14":
        pytest.skip("older releases cannot hand a native tensor to Python")
    x = torch.randn(2, 5, 3, requires_grad=True)
    names = {call(x).grad_fn.name() for call in calls(torch, st, x.dtype)}
    assert names == {f"Softlane{op}Backward" for op in ("Softmax", "Logsumexp", "CrossEntropy")}


def test_a_negated_view_is_not_read_as_its_memory(torch, st):
    x = torch.tensor([[1j, 3j]]).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(st.softmax(x, 1), torch.tensor([[-1.0, -3]]).softmax(1))


def test_under_enable_the_saved_copy_has_a_second_derivative(torch, st):
    labels = torch.tensor([1, 0, 2])
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def loss(x):
        logits = x * 2
        result = torch.nn.functional.cross_entropy(logits, labels)
        logits.zero_()
        return result

    with st.enable():
        assert torch.autograd.gradgradcheck(loss, x)
