"""softlane.transformers, on small models with random weights."""

import copy
import importlib
import inspect
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

SIZES = {
    "vocab_size": 211,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
}
MODELS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"output_router_logits": True, "num_local_experts": 2, "router_aux_loss_coef": 1.0},
}


@pytest.fixture
def patch(st, transformers):  # noqa: ARG001 - it needs both
    return importlib.import_module("softlane.transformers").patch


def is_unmade(logits):
    return type(logits).__name__ == "Deferred" and logits.node.real is None


def model_of(transformers, kind, auto="AutoModelForCausalLM"):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS.get(kind, {}))
    return getattr(transformers, auto).from_config(config)


@pytest.mark.parametrize("kind", MODELS)
def test_training_follows_the_unpatched_model(patch, torch, transformers, place, kind):
    original = model_of(transformers, kind).to(place)
    patched = patch(copy.deepcopy(original))
    assert patched.training
    batches = torch.randint(211, (10, 2, 12), device=place)
    losses = []
    for model in (original, patched):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step, tokens in enumerate(batches):
            options = {"num_items_in_batch": 30} if step % 2 else {}
            output = model(tokens, labels=tokens.where(tokens > 40, -100), **options)
            assert is_unmade(output.logits) == (model is patched)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(output.loss.item())
    assert losses[10:] == pytest.approx(losses[:10], abs=1e-4)
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=1e-4)


SEQUENCES = {
    "vocab_size": 211, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "pad_token_id": 0, "decoder_start_token_id": 1,
}  # fmt: skip
OTHER_MODELS = {
    "t5": ("AutoModelForSeq2SeqLM", SEQUENCES | {"num_layers": 1, "d_ff": 16, "d_kv": 4}),
    "bart": ("AutoModelForSeq2SeqLM", SEQUENCES),
    "whisper": ("AutoModelForSpeechSeq2Seq", SEQUENCES | {"max_source_positions": 3}),
    "bert": ("AutoModelForMaskedLM", SIZES),
    "modernbert": ("AutoModelForMaskedLM", SIZES | {"pad_token_id": 0}),
}


def assert_same_step(torch, original, patched, is_fused=True, **inputs):
    outputs = [model(**inputs) for model in (original, patched)]
    assert is_unmade(outputs[1].logits) == is_fused
    torch.testing.assert_close(outputs[1].loss, outputs[0].loss)
    for output in outputs:
        output.loss.backward()
    grads = [[p.grad for p in model.parameters()] for model in (original, patched)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(outputs[1].logits + 0, outputs[0].logits)


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_models_that_call_the_cross_entropy_themselves(patch, torch, transformers, kind):
    auto, sizes = OTHER_MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    original = getattr(transformers, auto).from_config(config).eval()
    if kind == "bart":
        original.final_logits_bias.normal_()
    tokens = torch.randint(2, 211, (2, 7))
    given = (
        {"input_features": torch.randn(2, 80, 6)} if kind == "whisper" else {"input_ids": tokens}
    )
    patched = patch(copy.deepcopy(original))
    assert_same_step(torch, original, patched, labels=tokens.where(tokens > 99, -100), **given)


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize("head", ["modules_to_save", "target_modules"])
def test_heads_that_peft_wraps(patch, torch, transformers, peft, head, patches_first):
    options = {"target_modules": ["q_proj"], "init_lora_weights": False} | {head: ["lm_head"]}
    models = []
    for is_patched in (False, True):
        torch.manual_seed(0)
        model = model_of(transformers, "llama")
        model = patch(model) if is_patched and patches_first else model
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        models.append(patch(model) if is_patched else model)
    tokens = torch.randint(211, (2, 7))
    assert_same_step(torch, *models, input_ids=tokens, labels=tokens)
    with models[0].disable_adapter(), models[1].disable_adapter():
        torch.testing.assert_close(*(model(tokens, labels=tokens).loss for model in models))


def test_pefts_cpt_gets_its_logits(patch, torch, transformers, peft):
    config = peft.CPTConfig(
        task_type="CAUSAL_LM", cpt_token_ids=[5, 6], cpt_mask=[1, 1], cpt_tokens_type_mask=[3, 4]
    )
    model = peft.get_peft_model(model_of(transformers, "llama"), config)
    tokens = torch.randint(211, (1, 4))
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    expected = model(**inputs, input_type_mask=torch.tensor([[1, 2, 4, 4]])).loss
    found = patch(model)(**inputs, input_type_mask=torch.tensor([[1, 2, 4, 4]])).loss
    torch.testing.assert_close(found, expected)


def test_every_field_keeps_its_place(patch, torch, transformers):
    model, tokens = model_of(transformers, "mixtral").eval(), torch.randint(211, (2, 5))
    expected = model(tokens, labels=tokens, return_dict=False, use_cache=False)
    found = patch(model)(tokens, labels=tokens, return_dict=False, use_cache=False)
    torch.testing.assert_close((*found[:2], found[2] + 0, *found[3:]), expected)


@pytest.mark.usefixtures("peft")
def test_the_patch_outlasts_accelerate_until_unpatch(patch, torch, transformers):
    accelerate = importlib.import_module("accelerate")
    module = importlib.import_module("softlane.transformers")
    model, tokens = patch(model_of(transformers, "llama"), sampling=True), torch.ones(1, 4).long()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False)
    accelerate.state.AcceleratorState._reset_state(True)
    assert is_unmade(model(tokens, labels=tokens).logits)
    assert type(module.unpatch(model)) is transformers.LlamaForCausalLM
    assert type(model(tokens, labels=tokens).logits) is torch.Tensor
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.slow
def test_a_patched_model_compiles_whole(patch, torch, transformers):
    original, tokens = model_of(transformers, "llama"), torch.randint(211, (2, 5))
    compiled = torch.compile(patch(copy.deepcopy(original)), fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    assert_same_step(torch, original, compiled, False, **inputs)
    patched = patch(copy.deepcopy(original))
    patched.model.compile(fullgraph=True, backend="aot_eager")
    original.zero_grad()
    assert_same_step(torch, original, patched, **inputs)


def test_all_else_is_unchanged(patch, torch, transformers):
    model = model_of(transformers, "gemma2").eval()
    tokens = torch.randint(211, (2, 5))

    def behaviour(model):
        shifted = model(tokens, labels=tokens, shift_labels=tokens.flip(1), return_dict=False)[0]
        generated = model.generate(tokens, max_new_tokens=4, do_sample=False)
        return model(tokens).logits + 0, generated, shifted, model.state_dict()

    expected, signature = behaviour(model), inspect.signature(model.forward)
    assert patch(patch(model)) is model
    assert (type(model).__name__, inspect.signature(model.forward)) == (
        "Gemma2ForCausalLM",
        signature,
    )
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for own in (model, copy.deepcopy(model), loaded):
        torch.testing.assert_close(behaviour(own), expected)
        assert is_unmade(own(tokens, labels=tokens).logits)


def test_a_later_change_of_the_output_layer_is_followed(patch, torch, transformers):
    model = patch(model_of(transformers, "llama"))
    model.resize_token_embeddings(220, mean_resizing=False)
    tokens = torch.randint(220, (2, 5))
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 220))
    assert is_unmade(model(tokens, labels=tokens).logits)


def test_what_cannot_be_fused_runs_as_before_and_says_so(patch, torch, transformers):
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    counts = importlib.import_module("softlane.transformers").call_counts
    odd, hooked = model_of(transformers, "llama"), model_of(transformers, "llama")
    odd.lm_head = Scaled(32, 211)
    hooked.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits.clamp(max=0.5))
    tokens = torch.randint(211, (2, 5))
    for model, reason in ((odd, "does not come from a Linear"), (hooked, "go through clamp")):
        patched, before = patch(copy.deepcopy(model)), counts()
        with pytest.warns(UserWarning, match=reason) as given:  # noqa: PT031
            assert_same_step(torch, model, patched, False, input_ids=tokens, labels=tokens)
            patched(tokens, labels=tokens)
        assert (len(given), counts()) == (1, (before.softlane, before.pytorch + 2))
    with pytest.raises(TypeError, match="model is a Linear, but must be a PreTrainedModel"):
        patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("is_training", [False, True])
def test_a_subclasss_own_term_counts(patch, torch, transformers, is_training):
    class WithTerm(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            size = 0.1 if self.training else 1e-3
            output.loss = output.loss + size * output.logits.logsumexp(-1).square().mean()
            return output

    model, tokens = (
        WithTerm(transformers.LlamaConfig(**SIZES)).train(is_training),
        torch.randint(211, (2, 5)),
    )
    assert_same_step(
        torch, model, patch(copy.deepcopy(model)), False, input_ids=tokens, labels=tokens
    )


def test_a_later_change_of_the_loss_type_is_followed(patch, torch, transformers):
    model, tokens = model_of(transformers, "llama"), torch.randint(211, (2, 5))
    patched = patch(copy.deepcopy(model))
    model.loss_type = patched.loss_type = "ForMaskedLM"
    assert_same_step(torch, model, patched, input_ids=tokens, labels=tokens)


def test_a_multiplier_near_one_counts_in_bfloat16(patch, torch, transformers, needs):
    needs("transformers", "5")
    sizes = SIZES | {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "initializer_range": 1.0,
    }
    config = transformers.AutoConfig.for_model("falcon_h1", **sizes, lm_head_multiplier=0.96)
    model, tokens = (
        transformers.AutoModelForCausalLM.from_config(config).bfloat16(),
        torch.randint(211, (2, 9)),
    )
    expected, found = model(tokens, labels=tokens), patch(model)(tokens, labels=tokens)
    assert is_unmade(found.logits)
    torch.testing.assert_close(found.loss, expected.loss, rtol=5e-3, atol=0)


def test_big_bird_stays_sparse(patch, transformers):
    model = patch(model_of(transformers, "big_bird", "AutoModelForMaskedLM"))
    assert model.bert.attention_type == "block_sparse"


def test_trainable_tokens_with_tied_weights(patch, torch, transformers, peft):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4]}
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(**options))
    tokens = torch.randint(9, (2, 5))
    with pytest.warns(UserWarning, match="cannot fuse"):
        assert_same_step(
            torch, model, patch(copy.deepcopy(model)), False, input_ids=tokens, labels=tokens
        )


def test_the_patched_class_serves_as_the_stock_one(patch, torch, transformers):
    auto, sizes = OTHER_MODELS["t5"]
    config = transformers.AutoConfig.for_model("t5", **sizes)
    stock = getattr(transformers, auto).from_config(config).eval()
    kind = pickle.loads(pickle.dumps(type(patch(copy.deepcopy(stock)))))
    fresh, tokens = kind(config).eval(), torch.randint(2, 211, (2, 7))
    fresh.load_state_dict(stock.state_dict())
    assert_same_step(torch, stock, fresh, input_ids=tokens, labels=tokens)


@pytest.mark.slow
def test_a_dozen_architectures_are_fused_and_equal_stock(needs):
    needs("transformers", "5.27")
    kinds = (
        "phi cohere cohere2_vision esm falcon_h1 hyperclovax minicpm3 t5gemma gemma3 roberta "
        "qwen3_moe marian"
    )
    script = Path(__file__).parents[2] / "scripts" / "sweep_models.py"
    done = subprocess.run(
        [sys.executable, script, *kinds.split()], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    fused = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("fused ")}
    assert fused == set(kinds.split())
