"""softlane for Hugging Face models: a fused loss head, and sampling in `generate`.

A patched model gets a subclass of its own class. Unlike a method that is set on the model, a class
serves its copies and replicas too.
"""

import functools
import inspect
import warnings
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from softlane.transformers import _generation, _head, _trainer, _trial
from softlane.transformers._counts import call_counts
from softlane.transformers._head import _withhold_tokens

__all__ = ["call_counts", "patch", "unpatch"]

_Model = TypeVar("_Model")


@functools.cache
def _patched_class(base: Any, loss: bool, sampling: bool) -> Any:
    choices = base, loss, sampling
    members = {
        "__reduce_ex__": lambda self, _protocol: (_new_patched, choices, self.__getstate__()),
        "__module__": base.__module__,
        "_softlane_choices": choices,
    }
    if loss:
        members |= _head.members_for(base)
        _trainer.install()
    if sampling:
        members |= _generation.members_for(base)
    return type(base.__name__, (base,), members)


def _new_patched(base: Any, loss: bool = True, sampling: bool = False) -> Any:
    """Pickles of patched models name this function and `_withhold_tokens`, in this module."""
    return object.__new__(_patched_class(base, loss, sampling))


_withhold_tokens.__module__ = __name__


def _inner(op: str, model: Any) -> Any:
    """Returns the model itself, or the one that a PEFT model wraps."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(f"{op}: model is a {type(model).__name__}, but must be a PreTrainedModel")
    return inner


def _choices(model: Any) -> Any:
    return getattr(type(model), "_softlane_choices", (type(model), False, False))


def _fuse_loss(model: Any) -> None:
    """Gives the model the fused head, or raises ValueError and leaves it as it was."""
    own, (base, _, sampling) = type(model), _choices(model)
    modes = {module: module.training for module in model.modules()}
    obstacle, cause = "its trial was interrupted", None
    try:
        if "labels" not in inspect.signature(base.forward).parameters:
            obstacle = "it is not a language model that takes labels"
        else:
            with torch.no_grad():
                obstacle = _trial.try_class(model.eval(), _patched_class(base, True, sampling))
    except Exception as error:
        obstacle, cause = f"a trial with four tokens failed ({error})", error
    finally:
        for module, mode in modes.items():
            module.training = mode
        if obstacle:
            model.__class__ = own
            _head.remove_from(model)
    if obstacle:
        raise ValueError(f"patch: cannot fuse the loss of {base.__name__}: {obstacle}") from cause


def patch(model: _Model, *, loss: bool = True, sampling: bool = False) -> _Model:
    """Makes the model use softlane, and returns it. A second call adds to the first.

    Args:
        loss: Whether to compute the loss with `softlane.torch.linear_cross_entropy`. Given labels,
            the model then returns no logits, unless `Trainer` needs them for predictions. To check
            that this is safe, the model is run on four tokens.
        sampling: Whether `generate` filters and draws with `softlane.torch.sample`.

    Raises:
        ValueError: The model cannot be patched, and is left as it was. With `sampling`, a loss that
            cannot be fused is only a warning.
    """
    inner = _inner("patch", model)
    if sampling and not hasattr(inner, "_sample"):
        raise ValueError(f"patch: sampling is True, but a {type(inner).__name__} cannot generate")
    if loss and not _choices(inner)[1]:
        try:
            _fuse_loss(inner)
        except ValueError as error:
            if not sampling:
                raise
            warnings.warn(f"{error}; only its sampling is patched", stacklevel=2)
    if sampling:
        inner.__class__ = _patched_class(*_choices(inner)[:2], True)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and returns the model. One that is not patched stays as it is."""
    inner = _inner("unpatch", model)
    inner.__class__ = _choices(inner)[0]
    _head.remove_from(inner)
    return model
