"""Methods of Tensor as functions, whose first argument is the tensor."""

from collections.abc import Callable
from typing import Any

from softlane._native import Tensor
from softlane._tensor.kinds import checked


def _function(name: str) -> Callable[..., Any]:
    call = getattr(Tensor, name)

    def function(input: Tensor, *arguments: Any, **options: Any) -> Any:
        return call(checked(name, "input", input), *arguments, **options)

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
sqrt = _function("sqrt")
abs = _function("abs")
sigmoid = _function("sigmoid")
tanh = _function("tanh")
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
