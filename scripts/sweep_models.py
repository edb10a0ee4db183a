"""Compares each language model of transformers, built small, with and without `patch`.

The arguments are the model types to take, if not all. It fails if a patched model has another loss,
other gradients or other logits, or if under 97% of those with a plain output layer are fused.
"""

import collections
import copy
import dataclasses
import inspect
import signal
import sys
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from softlane.transformers import call_counts, patch

TASKS = "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"
CLASSES = 211
MOST_PARAMETERS = 20_000_000
MOST_SECONDS = 20
_SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input decoder_vocab_size "
    "src_vocab_size tgt_vocab_size",
    32: "hidden_size d_model n_embd embedding_size emb_dim dim embed_dim word_embed_proj_dim "
    "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "hidden_dim shared_expert_intermediate_size mamba_d_ssm cross_attention_hidden_size",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size",
    4: "num_experts num_local_experts n_routed_experts mamba_n_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_attention_heads n_head n_heads num_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    1: "n_group topk_group bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def shrunk(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for a small configuration of this class, from a large one's values."""
    fields = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set(values)
    )
    small: dict[str, Any] = {
        name: SIZES[name] for name in values if name in SIZES and name in fields
    }
    if "mrope_section" in (values.get("rope_parameters") or ()) or "vl_text" in str(
        values.get("model_type")
    ):
        small["rope_parameters"] = (values.get("rope_parameters") or {}) | {
            "mrope_section": [2, 3, 3]
        }
    for name, value in values.items():
        if isinstance(value, dict) and name in getattr(kind, "sub_configs", ()):
            own = transformers.CONFIG_MAPPING.get(value.get("model_type"), kind.sub_configs[name])
            small[name] = shrunk(own, value) | {"model_type": value["model_type"]}
    return small


def small_model(model_type: str, name: str) -> Any:
    """Returns a model in evaluation mode, with weights of a size that a wrong scale would show."""
    kind = getattr(transformers, name)
    config = kind.config_class or transformers.CONFIG_MAPPING[model_type]
    config = config(**shrunk(config, config().to_dict()))
    for own in (config, config.get_text_config()):
        own.use_cache = False
        own.decoder_start_token_id = 1
    with torch.device("meta"):
        if sum(p.numel() for p in kind(copy.deepcopy(config)).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is still large")
    model = kind(config).eval()
    head = model.get_output_embeddings()
    for parameter in head.parameters() if isinstance(head, torch.nn.Module) else ():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def step(model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the loss, the gradients, the logits, and whether the loss has run without those."""
    torch.manual_seed(0)
    before, output = call_counts(), model(**inputs)
    output.loss.backward()
    is_made = getattr(getattr(output.logits, "node", None), "real", True) is not None
    is_fused = call_counts().softlane > before.softlane and not is_made
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output.loss, gradients, output.logits + 0, is_fused


def compare(model_type: str, name: str) -> tuple[str, str]:
    """Returns "skipped", "differs", "fused", "unfused" or "no Linear", and what there is to say."""
    torch.manual_seed(0)
    tokens = torch.randint(3, 30, (2, 8))
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    signal.alarm(MOST_SECONDS)
    try:
        model = small_model(model_type, name)
        if (
            "input_features" in inspect.signature(model.forward).parameters
            and model.config.is_encoder_decoder
        ):
            states = transformers.modeling_outputs.BaseModelOutput(torch.randn(2, 8, 32))
            inputs = {"encoder_outputs": states, "labels": tokens}
        elif model_type == "blip-2":
            inputs["pixel_values"] = torch.randn(2, 3, 224, 224)
            model.config.image_token_index = 31
        other, expected = copy.deepcopy(model), step(model, inputs)
        if not all(x.isfinite().all() for x in (expected[0], *expected[1].values())):
            raise ValueError("its own results are not finite")
    except Exception as error:
        return "skipped", str(error)
    finally:
        signal.alarm(0)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        try:
            found = step(patch(other), inputs)
            torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0)
            size = max(float(x.abs().max()) for x in expected[1].values() if x.numel())
            torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=1e-4 * size)
            torch.testing.assert_close(found[2], expected[2])
        except Exception as error:
            return "differs", str(error)
    if found[3]:
        return "fused", ""
    is_plain = type(model.get_output_embeddings()) is torch.nn.Linear
    reasons = [str(w.message).partition(": ")[2] for w in given if "softlane" in str(w.message)]
    return "unfused" if is_plain else "no Linear", " ".join(
        reasons
    ) or "its logits are read after their loss"


def _give_up(*_arguments: Any) -> None:
    raise TimeoutError("it takes too long")


def main() -> None:
    """Prints a line for each class."""
    signal.signal(signal.SIGALRM, _give_up)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    models = {
        name: model_type
        for task in TASKS
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
        if model_type in (sys.argv[1:] or [model_type])
    }
    outcomes: collections.Counter[str] = collections.Counter()
    for name, model_type in models.items():
        outcome, note = compare(model_type, name)
        outcomes[outcome] += 1
        print(f"{outcome:9} {model_type:28} {name} {' '.join(note.split())[:150]}", flush=True)
    share = outcomes["fused"] / max(outcomes["fused"] + outcomes["unfused"], 1)
    print(f"{dict(outcomes)}; {share:.1%} of those with a plain output layer are fused")
    sys.exit(outcomes["differs"] > 0 or share < 0.97)


if __name__ == "__main__":
    main()
