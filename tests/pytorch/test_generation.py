"""Sampling in softlane.torch, and inside transformers' `generate`."""

import importlib
import math

import pytest


@pytest.fixture
def module(st, transformers):  # noqa: ARG001 - it needs both
    return importlib.import_module("softlane.transformers")


@pytest.fixture
def model(module, transformers):  # noqa: ARG001 - it sets the seed
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def test_gradients_generators_and_compile(st, torch, place):
    x = torch.randn(3, 50, dtype=torch.float64, device=place, requires_grad=True)
    found, expected = st.top_logprobs(x, 4, temperature=0.5), (x / 0.5).log_softmax(-1).topk(4)
    torch.testing.assert_close(tuple(found), tuple(expected))
    torch.testing.assert_close(*(torch.autograd.grad(y.values.sum(), x) for y in (found, expected)))
    plain = st.top_logprobs(x.detach().float(), 4, temperature=0.5)
    torch.testing.assert_close(tuple(plain), (expected.values.float(), expected.indices))
    kept = st.filter_logits(x, top_k=4, temperature=0.5)
    (grad,) = torch.autograd.grad(kept.sum(), x)
    torch.testing.assert_close(grad, torch.zeros_like(x).scatter(-1, expected.indices, 2))

    draws = [st.sample(x, generator=torch.Generator(place).manual_seed(s)).token for s in (1, 1, 2)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()
    compiled = torch.compile(
        lambda x: st.sample(x, top_p=0.8, seed=3), fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(tuple(compiled(x)), tuple(st.sample(x, top_p=0.8, seed=3)))


@pytest.mark.slow
def test_real_logits_keep_what_transformers_keeps(st, torch, transformers, pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained).float()
    with torch.no_grad():
        x = model(**tokenizer("Once upon a time, 2 + 2 was", return_tensors="pt")).logits[0]
    for logits in (x, x.bfloat16()):
        for k, p, least in [
            (50, 1.0, 0.0),
            (49152, 0.9, 0.0),
            (49152, 1.0, 0.05),
            (900, 0.99, 1e-3),
        ]:
            theirs = logits.double()
            for warper in (
                transformers.TemperatureLogitsWarper(0.8), transformers.TopKLogitsWarper(k),
                transformers.TopPLogitsWarper(p), transformers.MinPLogitsWarper(least),
            ):  # fmt: skip
                theirs = warper(None, theirs)
            own = st.filter_logits(logits, temperature=0.8, top_k=k, top_p=p, min_p=least)
            # transformers may cut between equal logits.
            threshold = logits.where(theirs != -math.inf, math.inf).amin(-1, keepdim=True)
            assert torch.equal(own != -math.inf, logits >= threshold)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.5},
        {"top_k": 9, "min_p": 0.2, "num_return_sequences": 3},
        {"top_k": 30, "typical_p": 0.5, "renormalize_logits": True},
    ],
)
def test_generate_draws_from_the_stock_scores(module, model, torch, options):
    prompt = torch.randint(1, 300, (2, 3))
    options = options | {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    module.patch(model, loss=False, sampling=True)
    runs, before = [], module.call_counts()
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(model.generate(prompt, max_new_tokens=6, **options))
    assert module.call_counts() == (before.softlane + 18, before.pytorch)
    assert runs[0].sequences.tolist() == runs[1].sequences.tolist() != runs[2].sequences.tolist()
    module.unpatch(model)
    tokens, options = runs[0].sequences, options | {"num_return_sequences": 1}
    for step, scores in enumerate(runs[0].scores):
        stock = model.generate(tokens[:, : 3 + step], max_new_tokens=1, **options).scores[0]
        assert type(scores) is torch.Tensor
        torch.testing.assert_close(scores, stock, rtol=1e-4, atol=1e-4)
        assert scores.gather(1, tokens[:, 3 + step, None]).isfinite().all()


def test_generate_has_the_distribution(module, model, torch, stats):
    prompt = torch.tensor([[5]])
    logits, classes = (model(prompt).logits[0, 0].detach().double() / 2).topk(8)
    tokens = module.patch(model, sampling=True).generate(
        prompt,
        do_sample=True,
        top_k=8,
        temperature=2.0,
        max_new_tokens=1,
        num_return_sequences=4000,
    )
    counts = tokens[:, 1].bincount(minlength=300)[classes]
    assert stats.chisquare(counts, 4000 * logits.softmax(0)).pvalue > 1e-3


def test_streamers_and_stopping_criteria(module, model, torch):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    tokens = module.patch(model, sampling=True).generate(
        torch.tensor([[5]]), do_sample=True, max_new_tokens=9, streamer=(streamer := Streamer()),
        stopping_criteria=[lambda ids, _scores, **_: torch.tensor([ids.shape[1] == 4])],
    )  # fmt: skip
    assert (streamer, tokens.shape) == ([*tokens[0].tolist(), "end"], (1, 4))


def test_what_is_not_fused_runs_as_before(module, model, torch):
    def generated(**options):
        torch.manual_seed(0)
        return model.generate(torch.tensor([[5]]), max_new_tokens=5, **options).tolist()

    expected = generated(do_sample=True), generated(), generated(do_sample=True, num_beams=2)
    module.patch(model)
    assert generated(do_sample=True) == expected[0]
    module.patch(model, sampling=True)
    before = module.call_counts()
    with pytest.warns(UserWarning, match="beam search"):
        assert (generated(), generated(do_sample=True, num_beams=2)) == expected[1:]
    assert module.call_counts() == (before.softlane, before.pytorch + 1)


def scores_of(model, torch, **options):
    options |= {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(torch.tensor([[5]]), **options).scores)


def test_a_filter_may_change_between_steps(module, model, torch, transformers):
    warper = transformers.TopKLogitsWarper(1)

    def widen(_tokens, scores):
        warper.top_k += 1
        return scores

    processors = transformers.LogitsProcessorList([widen, warper])
    scores = scores_of(
        module.patch(model, sampling=True), torch, max_new_tokens=3, logits_processor=processors
    )
    assert scores.isfinite().sum(-1).flatten().tolist() == [2, 3, 4]


@pytest.mark.parametrize("temperature", [1e-38, math.inf])
def test_any_temperature_that_transformers_takes(module, model, torch, temperature):
    model.lm_head.weight.data *= 0.01
    options = {"max_new_tokens": 1, "temperature": temperature}
    expected = scores_of(model, torch, **options)
    torch.testing.assert_close(
        scores_of(module.patch(model, sampling=True), torch, **options), expected
    )


def test_generate_is_followed_into_a_wrapped_language_model(module, torch, transformers):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Blip2Config(
        vision_config=sizes | {"intermediate_size": 8, "image_size": 4, "patch_size": 2},
        qformer_config=sizes | {"intermediate_size": 8},
        text_config=sizes | {"model_type": "opt", "vocab_size": 50, "ffn_dim": 8},
        num_query_tokens=2,
        image_token_index=49,
    )
    model = module.patch(transformers.Blip2ForConditionalGeneration(config).eval(), sampling=True)
    before = module.call_counts()
    model.generate(torch.ones(1, 3, 4, 4), do_sample=True, min_new_tokens=3, max_new_tokens=3)
    assert module.call_counts() == (before.softlane + 3, before.pytorch)
    assert type(module.unpatch(model).language_model) is transformers.OPTForCausalLM
