"""Members of the results, made from functions of an `Estimate`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from lvmodels.inference.estimate import Estimate

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Value = TypeVar("Value", covariant=True)
Results = TypeVar("Results")


class Attribute(Protocol[Value]):
    def __get__(self, results: Any, owner: type | None = None, /) -> Value: ...


@overload
def method(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[Estimate, Arguments], Estimate],
) -> Callable[Concatenate[Results, Arguments], Results]: ...
@overload
def method(
    function: Callable[Concatenate[Estimate, Arguments], Result],
) -> Callable[Concatenate[Any, Arguments], Result]: ...
def method(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method with the function's signature and docstring. An `Estimate` returns as results."""

    @wraps(function)
    def delegate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = function(self._estimate, *args, **kwargs)
        return self._presenting(found) if isinstance(found, Estimate) else found

    signature = inspect.signature(function)
    first, *others = signature.parameters.values()
    returned = signature.return_annotation
    vars(delegate)["__signature__"] = signature.replace(
        parameters=[first.replace(name="self", annotation=first.empty), *others],
        return_annotation="LatentResults" if returned is Estimate else returned,
    )
    return delegate


def attribute(function: Callable[[Estimate], Result]) -> Attribute[Result]:
    """A read-only attribute with the function's docstring."""
    return cast(Attribute[Result], property(method(function)))
