"""Settings of the calling thread that last for a `with` block or a decorated function."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Mode:
    """A subclass gives the value to set, and `_swap`, which sets one and returns the last."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._previous: list[object] = []

    def _swap(self, value: Any) -> object:
        raise NotImplementedError

    def __enter__(self) -> None:
        self._previous.append(self._swap(self._value))

    def __exit__(self, *error: object) -> None:
        self._swap(self._previous.pop())

    def __call__(self, function: Function) -> Function:
        """Returns `function`, to be run in this mode. A generator is in it only while it runs."""

        def fresh() -> "Mode":
            # Calls may come from several threads.
            mode = copy.copy(self)
            mode._previous = []
            return mode

        def call(*arguments: Any, **options: Any) -> Any:
            with fresh():
                return function(*arguments, **options)

        def generate(*arguments: Any, **options: Any) -> Iterator[Any]:
            items, end = function(*arguments, **options), object()
            while True:
                with fresh():
                    item = next(items, end)
                if item is end:
                    return
                yield item

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))
