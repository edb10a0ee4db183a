"""What only a real GPU can show."""

import pytest

import softlane as sl


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.skipif(sl.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.usefixtures("torch")
def test_a_process_may_use_only_its_second_gpu(run_python):
    code = """
        import softlane as sl, torch
        x = torch.zeros(2, device="cuda:1")
        print(sl.softmax(x).tolist(), sl.from_dlpack(x).tolist())
    """
    assert run_python(code) == "[0.5, 0.5] [0.0, 0.0]"


@pytest.mark.parametrize("classes", [128, 1024, 4096, 50257, 262144])
def test_half_precision_losses_with_the_card_full(torch, classes):
    x = (3 * torch.randn(40_000_000 // classes, classes, device="cuda")).bfloat16()
    labels = torch.randint(classes, x.shape[:1], device="cuda")
    exact = x.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, labels, reduction="none")
    loss, grad = sl.cross_entropy_with_grad(x, labels, reduction="none", dtype=torch.float32)
    torch.testing.assert_close(loss.double(), expected, rtol=2**-17 + 2**-21, atol=0)
    (wanted,) = torch.autograd.grad(expected.sum(), exact)
    torch.testing.assert_close(grad.double(), wanted, rtol=2**-7, atol=1e-37)


# The contract suite fills a card only with copies of one row.
@pytest.mark.parametrize(
    "shape", [(9999, 301), (9999, 3001), (999, 50257), (300, 262144), (300, 700001), (9, 99, 20000)]
)
def test_every_tier_with_the_card_full(torch, shape):
    x = 3 * torch.randn(shape, device="cuda")
    labels = torch.randint(shape[1], shape[:1] + shape[2:], device="cuda")
    exact = x.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, labels)
    loss, grad = sl.cross_entropy_with_grad(x, labels)
    for got, wanted, ulps in [
        (sl.softmax(x, 1), exact.softmax(1), 4),
        (loss, expected, 4),
        (grad, torch.autograd.grad(expected, exact)[0], 8),
    ]:
        torch.testing.assert_close(got.double(), wanted, rtol=ulps * 2**-23, atol=1e-37)
    assert torch.equal(sl.cross_entropy_with_grad(x, labels)[1], grad)


@pytest.mark.parametrize("shape", [(2**31 + 5, 2), (1, 2**32 + 5), (65537, 65537)])
def test_beyond_two_billion_rows_columns_and_elements(torch, shape):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB on the GPU")
    x = torch.full(shape, -torch.inf, dtype=torch.bfloat16, device="cuda")
    x[:, -2:] = 1
    sl.softmax(x, out=x)
    assert x[:, -2:].amin() == x.amax() == 0.5
    assert shape[1] == 2 or x[:, :-2].amax() == 0


def test_a_step_of_a_patched_model_is_replayed_from_a_graph(torch, transformers):
    import softlane.transformers  # noqa: PLC0415

    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).cuda()
    ids = torch.randint(1000, (2, 128), device="cuda")
    # transformers would look at the values of a mask of its own.
    mask = torch.ones(2, 1, 128, 128, dtype=torch.bool, device="cuda").tril()

    def step():
        loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
        return loss.detach(), torch.autograd.grad(loss, model.lm_head.weight)[0]

    softlane.transformers.patch(model)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    fused = softlane.transformers.call_counts().softlane
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    assert softlane.transformers.call_counts().softlane == fused + 1
    ids.random_(1000)
    graph.replay()
    softlane.transformers.unpatch(model)
    torch.testing.assert_close(found, step(), rtol=1e-4, atol=1e-6)


def test_a_result_too_large_for_the_device_is_a_memory_error(torch):
    x = torch.zeros(4, device="cuda")
    with pytest.raises(MemoryError):
        sl.softmax(x.expand(1 << 38, 4))
    assert sl.softmax(x).tolist() == [0.25] * 4
