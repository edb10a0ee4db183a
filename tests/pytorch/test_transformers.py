"""softlane.transformers, on small models with random weights."""

import copy
import importlib
import inspect
import io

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
            assert (output.logits is None) == (model is patched)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(output.loss.item())
    assert losses[10:] == pytest.approx(losses[:10], abs=1e-4)
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=1e-4)


def test_all_else_is_unchanged(patch, torch, transformers):
    model = model_of(transformers, "gemma2").eval()
    tokens = torch.randint(211, (2, 5))

    def behaviour(model):
        shifted = model(tokens, labels=tokens, shift_labels=tokens.flip(1), return_dict=False)[0]
        generated = model.generate(tokens, max_new_tokens=4, do_sample=False)
        return model(tokens).logits, generated, shifted, model.state_dict()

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
        assert own(tokens, labels=tokens).logits is None


def test_a_later_change_of_the_output_layer_is_followed(patch, torch, transformers):
    model = patch(model_of(transformers, "llama"))
    model.resize_token_embeddings(220, mean_resizing=False)
    tokens = torch.randint(220, (2, 5))
    fused = model(tokens, labels=tokens)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="its output layer has hooks"):
        unfused = model(tokens, labels=tokens)
    assert (fused.logits, unfused.logits.shape) == (None, (2, 5, 220))
    torch.testing.assert_close(fused.loss, unfused.loss)


def test_what_cannot_be_patched_is_refused(patch, torch, transformers):
    def llama(change):
        """With `change(logits, loss_function, labels)` as its loss."""

        class Changed(transformers.LlamaForCausalLM):
            def forward(self, input_ids, labels=None):
                logits = self.lm_head(self.model(input_ids).last_hidden_state)
                return change(logits, lambda x: self.loss_function(x, labels, 211)), logits

        return Changed(transformers.LlamaConfig(**SIZES))

    wrapped, custom = model_of(transformers, "llama"), model_of(transformers, "llama")
    wrapped.lm_head = torch.nn.Sequential(wrapped.lm_head)
    custom.loss_function = lambda *_: 0
    for model, reason in [
        (wrapped, "its output layer is a Sequential"),
        (custom, "its loss is not that of a causal language model"),
        (model_of(transformers, "bert", "AutoModelForMaskedLM"), "its loss|it does not pass"),
        (model_of(transformers, "llama", "AutoModel"), "not a causal language model that takes"),
        (llama(lambda x, loss: loss(x.clamp(max=50))), "it changes its logits in a way"),
        (llama(lambda x, _: x.sum()), "it does not pass its output layer's logits"),
        (llama(lambda x, loss: loss(x) + x.logsumexp(-1).sum()), "in more ways than one"),
    ]:
        kind = type(model)
        with pytest.raises(
            ValueError, match=f"cannot fuse the loss of {kind.__name__}: .*({reason})"
        ):
            patch(model)
        assert type(model) is kind
    with pytest.raises(TypeError, match="model is a Linear, but must be a PreTrainedModel"):
        patch(torch.nn.Linear(2, 2))
