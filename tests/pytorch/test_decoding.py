"""Penalties, masks and DecodingHead in softlane.torch, and screening inside `generate`."""

import copy
import importlib
import io
import math

import pytest

pytestmark = pytest.mark.usefixtures("st")


def test_penalties_equal_transformers_processors(st, torch, transformers, place):
    x, history = 3 * torch.randn(3, 90, device=place), torch.randint(90, (3, 40), device=place)
    bias = transformers.SequenceBiasLogitsProcessor([[[4], -2.0], [[history[0, 0].item()], 9.0]])
    suppress = transformers.SuppressTokensLogitsProcessor([0, 7], place)
    processors = transformers.LogitsProcessorList(
        [bias, transformers.RepetitionPenaltyLogitsProcessor(1.3), suppress]
    )
    added = suppress(history, bias(history, torch.zeros_like(x)))
    options = {"history": history, "repetition_penalty": 1.3, "logit_bias": added}
    assert torch.equal(st.filter_logits(x, **options), processors(history, x))
    assert torch.equal(
        st.sample(x, temperature=0, **options).token, processors(history, x).argmax(-1)
    )


def test_a_bitmask_is_xgrammars(st, torch, xgrammar):
    x, bitmask = torch.randn(3, 90), torch.randint(-(2**31), 2**31, (3, 3), dtype=torch.int32)
    expected = x.clone()
    xgrammar.apply_token_bitmask_inplace(expected, bitmask)
    assert torch.equal(st.filter_logits(x, bitmask=bitmask), expected)


def test_penalties_have_gradients_and_go_through_transforms(st, torch, place):
    x = torch.randn(2, 3, 9, dtype=torch.float64, device=place, requires_grad=True)
    bias, history = (
        torch.randn_like(x[0, 0], requires_grad=True),
        torch.randint(-1, 9, (2, 1, 4), device=place),
    )

    def penalized(x, bias, history=history):
        return st.filter_logits(
            x,
            temperature=0.5,
            logit_bias=bias,
            history=history,
            repetition_penalty=2.0,
            frequency_penalty=0.3,
        )

    assert torch.autograd.gradcheck(penalized, (x, bias))
    with torch.no_grad():
        expected = penalized(x, bias)
        assert torch.equal(torch.vmap(penalized, (0, None, 0))(x, bias, history[:, 0]), expected)
        assert torch.equal(
            torch.compile(penalized, fullgraph=True, backend="eager")(x, bias), expected
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_a_head_gives_what_its_logits_give(st, torch, place, dtype):
    weight, bias, hidden = (
        torch.randn(shape, device=place).to(getattr(torch, dtype))
        for shape in ((8200, 128), 8200, (2, 1, 128))
    )
    head = st.DecodingHead(weight.requires_grad_(), bias, scale=0.5, softcap=30.0)
    exact = (
        30
        * (torch.nn.functional.linear(hidden.double(), weight.double(), bias.double()) / 60).tanh()
    )
    weight.data.zero_()
    logits = head.logits(hidden)
    torch.testing.assert_close(logits, exact.to(logits.dtype), rtol=1e-5, atol=1e-4)
    assert all(map(torch.equal, head.top_logits(hidden, 5), logits.topk(5)))
    options = {
        "top_k": 50,
        "history": logits.topk(3).indices,
        "presence_penalty": [[9], [0]],
        "seed": 1,
    }
    torch.testing.assert_close(head.sample(hidden, **options), st.sample(logits, **options))
    assert head.statistics()[:2] == ((2, 0) if place == "cpu" and dtype != "float64" else (0, 2))
    with pytest.raises(ValueError, match="top_logits: k is -1"):
        head.top_logits(hidden, -1)
    with pytest.raises(TypeError, match="topk is no option"):
        head.sample(hidden, topk=3)


@pytest.fixture
def module(transformers):  # noqa: ARG001 - it needs that
    return importlib.import_module("softlane.transformers")


@pytest.fixture
def screened(module):
    """Returns the steps that a model's layer has screened."""

    def count(model):
        kept = module._decoding._heads.get(model.get_output_embeddings())
        return 0 if kept is None else kept[1].statistics().screened_calls

    return count


def wide_model(transformers, kind="llama", **options):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=70000, hidden_size=64, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, head_dim=32, initializer_range=0.3,
        pad_token_id=0, bos_token_id=None, eos_token_id=1, tie_word_embeddings=False, **options,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens_of(model, torch, **options):
    torch.manual_seed(0)
    return model.generate(torch.tensor([[5, 6], [7, 8]]), max_new_tokens=14, **options).tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 8.0}), ("cohere", {})],
)
def test_greedy_decoding_gives_the_stock_tokens(
    module, torch, transformers, screened, kind, options, dtype
):
    model = wide_model(transformers, kind, **options).to(
        torch.bfloat16 if dtype == "bfloat16" else torch.float32
    )
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        expected = tokens_of(model, torch)
        assert tokens_of(module.patch(model, loss=False, sampling=True), torch) == expected
    assert screened(model) == 10


def test_the_fused_processors_give_the_stock_tokens(module, torch, transformers, screened):
    model = wide_model(transformers)
    plain = tokens_of(model, torch)[0]
    settings = [
        {
            "repetition_penalty": 0.2,
            "sequence_bias": [[[plain[1]], 3.0]],
            "no_repeat_ngram_size": 2,
        },
        {"suppress_tokens": [plain[9], 70001], "begin_suppress_tokens": [plain[2]]},
        {"suppress_tokens": [plain[9]], "sequence_bias": [[[plain[7], 99], 50.0]]},
        {"eos_token_id": plain[8], "min_new_tokens": 9},
        {"eos_token_id": plain[8], "min_length": 9},
        {"bad_words_ids": [plain[8:10]]},
    ]
    expected = [tokens_of(model, torch, **options) for options in settings]
    module.patch(model, sampling=True)
    for options, tokens in zip(settings, expected, strict=True):
        before = screened(model)
        assert tokens_of(model, torch, **options) == tokens != plain
        assert screened(model) >= before + 10


def test_screening_changes_no_draw_and_is_left_out_where_it_cannot_help(
    module, torch, transformers, screened
):
    model = module.patch(wide_model(transformers), sampling=True)
    drawing = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.2}
    expected = tokens_of(model, torch, logits_processor=[lambda _ids, scores: scores], **drawing)
    tokens_of(model, torch, do_sample=True, top_k=0, top_p=0.9)
    tokens_of(model, torch, num_beams=2)
    output = model.generate(
        torch.tensor([[5]]), max_new_tokens=14, output_logits=True, return_dict_in_generate=True
    )
    assert ({type(x) for x in output.logits}, screened(model)) == ({torch.Tensor}, 0)
    assert (tokens_of(model, torch, **drawing), screened(model)) == (expected, 10)


def test_logits_that_a_head_cannot_stand_for_are_made(module, torch, transformers, screened):
    model = wide_model(transformers)
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits.flip(-1))
    expected = tokens_of(model, torch)
    with pytest.warns(UserWarning, match="output layer in decoding"):
        assert tokens_of(module.patch(model, sampling=True), torch) == expected
    assert screened(model) == 0


def test_greedy_decoding_takes_nan_as_stock_does(module, torch, transformers):
    model = wide_model(transformers)
    model.lm_head.weight.data[77, 3] = math.nan
    expected = tokens_of(model, torch)
    assert tokens_of(module.patch(model, sampling=True), torch) == expected


@pytest.mark.parametrize("change", ["state", "data", "one value", "memory", "merging", "dtype"])
def test_a_stale_copy_never_gives_a_token(module, torch, transformers, screened, request, change):
    model = module.patch(wide_model(transformers), sampling=True)
    old, weight = tokens_of(model, torch), model.lm_head.weight
    if change == "state":
        model.load_state_dict({"lm_head.weight": torch.randn_like(weight)}, strict=False)
    elif change == "data":
        weight.data += torch.randn_like(weight)
    elif change == "one value":
        weight.data[41234, 17] = 80.0
    elif change == "memory":
        weight.data = weight.data.flip(0)
    elif change == "merging":
        peft = request.getfixturevalue("peft")
        config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_alpha=64)
        model = peft.get_peft_model(model, config).merge_and_unload()
    else:
        model.bfloat16()
    expected = tokens_of(module.unpatch(copy.deepcopy(model)), torch)
    assert tokens_of(model, torch) == expected
    assert (expected != old, screened(model)) == (True, 23) or change == "dtype"


def test_the_copy_is_not_saved_and_unpatch_frees_it(module, torch, transformers, screened):
    model, files = (
        module.patch(wide_model(transformers), sampling=True),
        [io.BytesIO(), io.BytesIO()],
    )
    torch.save(model, files[0])
    expected = tokens_of(model, torch)
    torch.save(model, files[1])
    assert files[1].tell() < files[0].tell() + 10000
    loaded = torch.load(io.BytesIO(files[1].getvalue()), weights_only=False)
    assert (screened(loaded), tokens_of(loaded, torch)) == (0, expected)
    assert screened(model) > 0 == screened(module.unpatch(model))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("distilbert/distilgpt2", "CausalLM"),
        ("google/flan-t5-small", "Seq2SeqLM"),
        ("openai/whisper-tiny", "SpeechSeq2Seq"),
    ],
)
@pytest.mark.usefixtures("pretrained")
def test_real_models_give_their_stock_tokens(
    module, torch, transformers, screened, name, kind, dtype
):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        name, dtype=getattr(torch, dtype)
    )
    options = {
        "do_sample": False,
        "min_new_tokens": 20,
        "max_new_tokens": 20,
        "repetition_penalty": 1.1,
    }
    if kind == "SpeechSeq2Seq":
        options |= {"input_features": torch.randn(1, 80, 3000).to(model.dtype), "language": "en"}
    else:
        options |= transformers.AutoTokenizer.from_pretrained(name)(
            "Tell a story about a cat:", return_tensors="pt"
        )
    expected = model.generate(**options)
    assert torch.equal(module.patch(model, sampling=True).generate(**options), expected)
    assert screened(model) >= 12


@pytest.mark.slow
def test_a_pipeline_is_screened(module, transformers, screened, pretrained):
    pipeline = transformers.pipeline("text-generation", pretrained, device="cpu")
    options = {"do_sample": False, "min_new_tokens": 16, "max_new_tokens": 16}
    expected = pipeline("Once upon a time", **options)
    module.patch(pipeline.model, sampling=True)
    assert (pipeline("Once upon a time", **options), screened(pipeline.model)) == (expected, 12)
