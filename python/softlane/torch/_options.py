"""The options that go beyond PyTorch's, and the checks that they share."""

from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

# A number in this range, and its inverse, are ordinary float32 numbers.
_LEAST, _MOST = 1e-18, 1e18


class Extras(NamedTuple):
    """What the kernels add to a loss. The library reads the fields by position."""

    softcap: float = 0.0
    z_loss: float = 0.0
    temperature: float = 1.0
    first_class: int = 0
    # 0 unless the logits are a shard.
    all_classes: int = 0
    entropy: bool = False


def check_number(
    op: str, name: str, value: Any, least: float = _LEAST, most: float = _MOST
) -> float:
    """Returns `value` as a float. By default it must be positive."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be a number")
    if not least <= float(value) <= most:
        raise ValueError(f"{op}: {name} is {value}, but must be from {least:g} to {most:g}")
    return float(value)


def check_integer(op: str, name: str, value: Any, least: int = -(2**63)) -> int:
    """Returns `value` as an int that has 64 bits."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be an integer")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{op}: {name} is {value}, but must be from {least} to 2**63 - 1")
    return int(value)


def check_tensor(op: str, name: str, value: Any, device: Any = None) -> None:
    """Raises unless `value` is a tensor, and on `device` if that is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}, but must be a tensor")
    if device is not None and value.device != device:
        raise RuntimeError(
            f"{op}: {name} is on {value.device}, but the input is on {device}; move {name} with "
            f".to('{device}')"
        )


def check_shape(op: str, name: str, value: Tensor, shape: Any, why: str) -> None:
    """`why` completes "..., but must be (2, 3), "."""
    if tuple(value.shape) != tuple(shape):
        raise ValueError(
            f"{op}: {name} has shape {tuple(value.shape)}, but must be {tuple(shape)}, {why}"
        )


def extras_for(op: str, softcap: Any, z_loss: Any, temperature: Any) -> Extras:
    """Checks a loss's three options."""
    return Extras(
        0.0 if softcap is None else check_number(op, "softcap", softcap),
        check_number(op, "z_loss", z_loss, least=0),
        check_number(op, "temperature", temperature),
    )
