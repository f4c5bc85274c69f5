"""Lets a lower layer of the package call a function that an upper layer provides."""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Hook(Generic[Parameters, Result]):
    """A function that is provided, through a decorator, while `graph_quant` is imported."""

    def provide(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        self._function = function
        return function

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._function(*args, **kwargs)
