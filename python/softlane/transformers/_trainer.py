"""Tells a patched model what Trainer needs of it. For any other model, Trainer runs as before.

The model alone cannot tell training from prediction, and Trainer keeps the labels from it when it
smooths them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from softlane.transformers import _head
from softlane.transformers._counts import count_unfused


def _patched_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner if getattr(type(inner), "_softlane_choices", (None, False))[1] else None


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before, own[name] = {name: own[name]} if name in own else {}, value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _prediction_step(stock: Any) -> Any:
    @functools.wraps(stock)
    def step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **options: Any
    ) -> Any:
        call = functools.partial(stock, self, model, inputs, prediction_loss_only, *rest, **options)
        if (inner := _patched_model(self)) is None:
            return call()
        if prediction_loss_only:
            with _setting(self, "_softlane_drops_outputs", True):
                return call()
        with _setting(inner, "_softlane_request", "Trainer needs its logits for predictions"):
            return call()

    return step


def _smoothing_obstacle(trainer: Any, model: Any, returns_outputs: bool) -> str | None:
    if trainer.compute_loss_func is not None:
        return "Trainer's compute_loss_func takes the logits"
    if returns_outputs and not getattr(trainer, "_softlane_drops_outputs", False):
        request: str | None = getattr(model, "_softlane_request", None)
        return request or "compute_loss is asked for the logits too"
    if type(trainer.label_smoother) is not LabelSmoother or trainer.args.n_gpu > 1:
        return "its labels are smoothed under DataParallel, or by a class of its own"
    return _head.obstacle(model)


def _returned_loss(outputs: Any, *_arguments: Any, **_options: Any) -> Any:
    return outputs["logits"] if isinstance(outputs, dict) else outputs[0]


def _compute_loss(stock: Any) -> Any:
    @functools.wraps(stock)
    def compute(
        self: Any,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        call = functools.partial(stock, self, model, inputs, return_outputs, num_items_in_batch)
        smoother = self.label_smoother
        keeps_labels = smoother is not None or self.compute_loss_func is not None
        if not (keeps_labels and "labels" in inputs) or (inner := _patched_model(self)) is None:
            return call()
        if reason := _smoothing_obstacle(self, inner, return_outputs):
            count_unfused(inner, "loss", reason)
            return call()
        shifts = type(inner).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        request = _head.Smoothing(
            inputs["labels"], smoother.epsilon, smoother.ignore_index, shifts, num_items_in_batch
        )
        with (
            _setting(inner, "_softlane_request", request),
            _setting(self, "label_smoother", _returned_loss),
        ):
            return call()

    return compute


@functools.cache
def install() -> None:
    """Wraps Trainer's methods, once."""
    transformers.Trainer.compute_loss = _compute_loss(transformers.Trainer.compute_loss)
    for trainer in (transformers.Trainer, transformers.Seq2SeqTrainer):
        trainer.prediction_step = _prediction_step(trainer.prediction_step)
