"""A model's output layer as one weight and one bias, also where PEFT has wrapped it."""

from typing import Any

import torch
from torch import Tensor

from softlane.torch import _compat
from softlane.torch.head import Layer, autocast_type


def _is_peft(module: Any, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("peft.")


def _parts(head: Any) -> tuple[Any, list[str]]:
    """Returns the Linear that is in use, and the names of the LoRA adapters that add to it."""
    if _is_peft(head, "ModulesToSaveWrapper"):
        names = [name for name in head.active_adapters if name in head.modules_to_save]
        is_own = names and not head.disable_adapters
        return head.modules_to_save[names[0]] if is_own else head.original_module, []
    if _is_peft(head, "Linear") and hasattr(head, "lora_A"):
        is_off = head.disable_adapters or head.merged
        return head.base_layer, [n for n in head.active_adapters if n in head.lora_A and not is_off]
    return head, []


def obstacle(head: Any, own_hook: Any) -> str | None:
    """Returns why the layer's logits cannot be made from its weights, if so."""
    linear, adapters = _parts(head)
    if type(linear) is not torch.nn.Linear or "forward" in vars(linear) or "forward" in vars(head):
        return f"its output layer is a {type(head).__name__}, or is wrapped, and not a plain Linear"
    if type(linear.weight) not in (Tensor, torch.nn.Parameter) or linear.weight.is_meta:
        return "its output layer's weight is quantized, sharded or not in memory"
    for name in adapters:
        # PEFT before 0.16 has no variant but DoRA.
        is_variant = head.use_dora.get(name) or name in getattr(head, "lora_variant", ())
        if is_variant or head.lora_B[name].bias is not None:
            return "its output layer has a variant of LoRA"
    for module in (head, linear):
        for hook in _compat.forward_hooks(module):
            if hook is not own_hook:
                return "its output layer has hooks, which would see no logits"
    return None


def operands(model: Any, hidden: Tensor) -> Layer:
    """Returns the layer that gives the model's logits from these hidden states."""
    head = model.get_output_embeddings()
    linear, adapters = _parts(head)
    bias, further = linear.bias, further_bias(model)
    if further is not None:
        bias = further.to(linear.weight) if bias is None else bias + further.to(bias)
    dtype = autocast_type(hidden)
    if not adapters:
        return Layer(hidden, linear.weight, bias, dtype=dtype)
    states, weights = [], []
    for name in adapters:
        down = head.lora_A[name]
        dropped = head.lora_dropout[name](hidden.to(down.weight.dtype))
        states.append((down(dropped) * head.scaling[name]).to(hidden.dtype))
        weights.append(head.lora_B[name].weight.to(linear.weight.dtype))
    return Layer(hidden, linear.weight, bias, torch.cat(states, -1), torch.cat(weights, -1), dtype)


def further_bias(model: Any) -> Tensor | None:
    """Returns what BART and its relatives add to their output layer's logits."""
    bias = getattr(model, "final_logits_bias", None)
    return None if bias is None else bias.flatten()


def logit_options(model: Any) -> dict[str, Any]:
    """Returns what the configuration says happens to the logits. The trial checks that."""
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    divisor, factor = (getattr(config, key, None) or 1 for key in ("logits_scaling", "logit_scale"))
    cap = getattr(config, "final_logit_softcapping", None) or getattr(
        config, "logits_soft_cap", None
    )
    return {"softcap": cap, "temperature": divisor / factor}
