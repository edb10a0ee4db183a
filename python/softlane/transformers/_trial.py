"""Runs a model on four tokens, to find out whether the fused head gives its loss."""

from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutput

from softlane.transformers import _head, _layer
from softlane.transformers._counts import counts


class _Probe:
    """Feeds known logits through the rest of a model, and records what its loss is given."""

    head = model = None

    def __init__(self) -> None:
        self.known: list[Tensor] = []
        self.seen: list[tuple[Tensor, Tensor]] = []
        self.is_watched = False

    def replace_logits(self, _head_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
        self.known.append(torch.linspace(-100, 100, logits.numel()).view(logits.shape).to(logits))
        return self.known[-1].clone().as_subclass(_head.Watched)

    def loss_function(
        self, logits: Tensor, labels: Any, *_arguments: Any, **options: Any
    ) -> Tensor:
        given: Any = options.get("shift_labels") if labels is None else labels
        self.seen.append((logits.as_subclass(Tensor), given))
        return given.new_zeros((), dtype=torch.float32)

    def cross_entropy(self, logits: Tensor, target: Tensor, **_options: Any) -> Tensor:
        self.is_watched = True
        return self.loss_function(logits, target)

    def run(self, model: Any, inputs: dict[str, Any]) -> None:
        own_loss, outer = vars(model).get("_loss_function"), _head.running.call
        if model.loss_function is ForCausalLMLoss:
            model.loss_function = self.loss_function
        _head.running.call = self
        try:
            with model.get_output_embeddings().register_forward_hook(self.replace_logits):
                model(**inputs)
        finally:
            _head.running.call = outer
            vars(model).pop("_loss_function", None)
            if own_loss is not None:
                model.loss_function = own_loss

    def obstacle(self, model: Any, tokens: Tensor) -> str | None:
        """Returns what was unexpected."""
        if not (
            len(self.seen) == len(self.known) == 1
            and torch.equal(self.seen[0][1].flatten(), tokens.flatten())
        ):
            return "it does not pass its output layer's logits and its labels to a cross-entropy"
        options, expected = _layer.logit_options(model), self.known[0].float()
        if (bias := _layer.further_bias(model)) is not None:
            expected = expected + bias
        if options["softcap"]:
            expected = options["softcap"] * (expected / options["softcap"]).tanh()
        margin = 8 * max(torch.finfo(self.known[0].dtype).eps, 1e-6)
        found, expected = self.seen[0][0].float().flatten(), expected / options["temperature"]
        if len(found) != expected.numel() or not found.allclose(expected.flatten(), margin, margin):
            return "it changes its logits in a way that softlane does not know"
        return None


def try_class(model: Any, patched: Any) -> str:
    """Gives the model the class `patched`. Returns why it must not keep it, or an empty string."""
    forward = vars(model).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(model).forward:
        return "its forward has been wrapped already; patch the model before anything else does"
    if obstacle := _head.obstacle(model):
        return obstacle
    embeddings = model.get_input_embeddings().weight
    tokens = torch.arange(4, device=embeddings.device)[None] % 2
    inputs = {"labels": tokens, "input_ids": tokens}
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        # A speech model's encoder takes nothing shorter than half a minute.
        states = embeddings.new_ones(1, 4, model.config.hidden_size)
        inputs = {"labels": tokens, "encoder_outputs": BaseModelOutput(last_hidden_state=states)}
    probe = _Probe()
    probe.run(model, inputs)
    if obstacle := probe.obstacle(model, tokens):
        return obstacle
    expected, before = model(**inputs)[0].float(), dict(counts)
    vars(model).pop("forward", None)
    model.__class__ = patched
    if probe.is_watched:
        model._softlane_watches = True
    found = model(**inputs)[0].float()
    counts.update(before)
    is_same = found.allclose(expected, 2e-2, 2e-2)
    return "" if is_same else "its loss depends on its logits in more ways than one"
