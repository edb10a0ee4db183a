"""Methods of Tensor as functions, whose first argument is the tensor."""

from collections.abc import Callable
from typing import Any

from softlane._native import Tensor


def _function(name: str) -> Callable[..., Any]:
    call = getattr(Tensor, name)

    def function(input: Tensor, *arguments: Any, **options: Any) -> Any:
        if not isinstance(input, Tensor):
            raise TypeError(
                f"{name}: input is of type {type(input).__name__}, but must be a Tensor; convert "
                "it with softlane.tensor()"
            )
        return call(input, *arguments, **options)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns `input.{name}(...)`."
    return function


add = _function("add")
sub = _function("sub")
mul = _function("mul")
div = _function("div")
matmul = _function("matmul")
exp = _function("exp")
log = _function("log")
relu = _function("relu")
sum = _function("sum")
mean = _function("mean")
max = _function("max")
min = _function("min")
argmax = _function("argmax")
reshape = _function("reshape")
transpose = _function("transpose")
permute = _function("permute")
squeeze = _function("squeeze")
unsqueeze = _function("unsqueeze")
clone = _function("clone")
