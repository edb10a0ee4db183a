"""Makes TRL's trainers take their values for each token from softlane's fused heads.

All of them get those from two autograd Functions, and compute their own losses and metrics from
there. `enable()` replaces the two. They are private to TRL, so it first holds each to softlane's.
"""

import contextlib
import functools
import importlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
import trl
from torch import Tensor

from softlane._distillation import DistillationConfig
from softlane._loss import LossConfig
from softlane.torch import CallCounts, deferred, head
from softlane.torch._arguments import is_supported, runs_on
from softlane.transformers import _decoding, patch

__all__ = ["call_counts", "disable", "enable"]

_TESTED_WITH = "1.20"
_counts = {"softlane": 0, "pytorch": 0}
_warned: set[str] = set()
_devices: set[str] = set()
# The modules that may have an int8 copy of their weight from a trainer's generation.
_decoded: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _LeftToTrl(Exception):
    """Says why softlane does not take a call."""


def _count_left(reason: str) -> None:
    _counts["pytorch"] += 1
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"softlane leaves a step to TRL, as {reason}", stacklevel=1)


def _layer(hidden: Tensor, weight: Tensor, bias: Tensor | None, family: str = "head") -> head.Layer:
    if hidden.device.type not in _devices:
        raise _LeftToTrl(f"its tensors are on {hidden.device.type}; see enable(cuda=True)")
    if not (runs_on(hidden, "head") and runs_on(hidden, family)):
        raise _LeftToTrl(f"its kernels cannot be used on {hidden.device}")
    if not (is_supported(hidden, family) and is_supported(weight, family)) or hasattr(
        weight, "ds_id"
    ):
        raise _LeftToTrl("its output layer's weight is quantized or sharded")
    # TRL computes in the dtype of the hidden states.
    if torch.float64 in (hidden.dtype, weight.dtype):
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    return head.Layer(hidden, weight, bias, dtype=head.autocast_type(hidden) or hidden.dtype)


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,  # noqa: ARG001 - softlane has a memory budget instead
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
) -> tuple[Any, ...]:
    layer = _layer(hidden, weight, bias)
    if support_ids is not None or "log_sum_sq_probs" in outputs:
        raise _LeftToTrl("it asks for a sampler's support or for squared probabilities")
    # A scale before the cap is another cap and another temperature.
    cap = None if final_logit_softcapping is None else final_logit_softcapping / logit_scale
    config = LossConfig(-100, "none", 0.0, -1, cap, temperature / logit_scale, 0.0)
    task = head.Scores(targets, config, "mean_logits" in outputs)
    logprob, entropy, correct, *means = head.run("token_logprobs", layer, task)
    scores = None
    if score_ids is not None:
        picks = head.Picks(score_ids, config._replace(ignore_index=-1))
        (scores,) = head.run("gather_logprobs", layer, picks)
    return (
        logprob,
        entropy if "entropy" in outputs else None,
        None,
        means[0] if means else None,
        correct if "is_top1" in outputs else None,
        scores,
    )


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
) -> tuple[Any, ...]:
    student = _layer(student_hidden, student_weight, student_bias, "distillation")
    teacher = _layer(teacher_hidden, teacher_weight, teacher_bias)
    caps = student_final_logit_softcapping, teacher_final_logit_softcapping
    scales = student_logit_scale, teacher_logit_scale
    config = DistillationConfig(beta, temperature, *caps, "none", *scales)
    constant = head.Teacher._make(
        [*(x if x is None else x.detach() for x in teacher[:3]), teacher.dtype]
    )
    return tuple(
        head.run("linear_distillation_loss", student, head.Divergence(constant, None, config))
    )


class _StandIn:
    """Takes the place of one of TRL's autograd Functions."""

    def __init__(self, module: str, name: str, own: Callable[..., Any], trial: Any) -> None:
        self.module, self.name, self.own = importlib.import_module(module), name, own
        self.stock = getattr(self.module, name)
        self.replacement = self
        self.signature = inspect.signature(self.stock.forward)
        if list(self.signature.parameters)[1:] != list(inspect.signature(own).parameters):
            raise TypeError(f"{name} has other arguments")
        results = []
        for function in (self.stock.apply, own):
            hidden = trial[0].clone().requires_grad_()
            found = function(hidden, *trial[1:])
            results.append([*found, *torch.autograd.grad(found[0].square().sum(), hidden)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, msg=f"{name} has other results")

    def apply(self, *arguments: Any) -> Any:
        """Returns what TRL's Function would."""
        given = self.signature.bind(None, *arguments)
        given.apply_defaults()
        try:
            results = self.own(*given.args[1:])
        except _LeftToTrl as reason:
            _count_left(str(reason))
            return self.stock.apply(*arguments)
        _counts["softlane"] += 1
        return results


class _SmoothingCounter:
    """SFT with label smoothing takes the logits from the model, where `patch` can fuse them."""

    def __init__(self) -> None:
        self.module, self.name = trl.SFTTrainer, "compute_loss"
        self.stock = stock = trl.SFTTrainer.compute_loss

        @functools.wraps(stock)
        def compute_loss(trainer: Any, *arguments: Any, **options: Any) -> Any:
            before = deferred.counts["softlane"]
            result = stock(trainer, *arguments, **options)
            if trainer.label_smoother is not None and deferred.counts["softlane"] == before:
                _count_left("it smooths labels; see softlane.transformers.patch")
            return result

        self.replacement = compute_loss


class _Generation:
    """Patches the model for decoding while a trainer generates with it."""

    def __init__(self, module: str) -> None:
        self.module, self.name = importlib.import_module(module), "unwrap_model_for_generation"
        self.stock = getattr(self.module, self.name)

    @contextlib.contextmanager
    def replacement(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        """Gives what TRL's context does."""
        with self.stock(*arguments, **options) as model:
            inner = model.get_base_model() if hasattr(model, "get_base_model") else model
            if (
                not isinstance(inner, transformers.PreTrainedModel)
                or inner.device.type not in _devices
            ):
                yield model
                return
            classes = {module: type(module) for module in inner.modules()}
            try:
                yield patch(model, loss=False, sampling=True)
            finally:
                for module, kind in classes.items():
                    if type(module) is not kind:
                        module.__class__ = kind
                        _decoded.add(module)


@functools.cache
def _stand_ins() -> list[_StandIn | _SmoothingCounter | _Generation]:
    def layer(start: float) -> list[Tensor]:
        values = torch.arange(start, start + 76, dtype=torch.float32, device="cpu").square().sin()
        return [values[:20].view(5, 4), values[20:64].view(11, 4), values[64:75]]

    labels, outputs = torch.arange(5, device="cpu"), ("entropy", "mean_logits", "is_top1")
    scoring = *layer(0), labels, 0.7, 8, 3.0, 1.5, outputs, None, None
    distilling = *layer(0), *layer(80), 0.3, 0.7, 1.5, 3.0, 0.5, 2.0
    module = "trl.trainer.distillation_trainer"
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return [
                _StandIn("trl.trainer.utils", "_ChunkedLogProbFunction", _log_probs, scoring),
                _StandIn(module, "ChunkedDivergenceFunction", _divergence, distilling),
                _SmoothingCounter(),
                _Generation("trl.trainer.grpo_trainer"),
                _Generation("trl.trainer.rloo_trainer"),
            ]
    except Exception as error:
        raise RuntimeError(
            f"enable: TRL {trl.__version__} differs from {_TESTED_WITH}, which softlane was tested "
            f"with ({error}); install that version, or go without softlane.trl"
        ) from error


def _take(devices: set[str]) -> None:
    """Puts the stand-ins in place for these devices. With none, TRL has its own Functions."""
    before = set(_devices)
    _devices.clear()
    _devices.update(devices)
    while _decoded and not devices:
        _decoding.forget(_decoded.pop())
    try:
        for stand_in in _stand_ins() if devices or before else ():
            setattr(
                stand_in.module, stand_in.name, stand_in.replacement if devices else stand_in.stock
            )
    except RuntimeError:
        _devices.clear()
        raise


class _Enabled:
    def __init__(self, devices: set[str]) -> None:
        self.before = set(_devices)
        _take(devices)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _take(self.before)


def enable(*, cuda: bool = False) -> _Enabled:
    """Makes TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers use softlane.

    It holds until `disable()`, or to the end of a `with` block.

    Args:
        cuda: Whether to take CUDA tensors too. Those kernels have not yet run on a GPU.

    Raises:
        RuntimeError: This version of TRL computes something else. It is left as it was.
    """
    return _Enabled({"cpu", "cuda"} if cuda else {"cpu"})


def disable() -> None:
    """Gives TRL its own functions back."""
    _take(set())


def is_enabled() -> bool:
    """Returns whether TRL's trainers use softlane now."""
    return bool(_devices)


def call_counts() -> CallCounts:
    """Returns how many calls softlane has taken under `enable()`, and how many it left to TRL."""
    return CallCounts(**_counts)
