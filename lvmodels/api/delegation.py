"""Members of results and models, made from functions of an `Estimate` or of a `Design`."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from lvmodels.design.design import Design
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

    def delegate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = function(self._estimate, *args, **kwargs)
        return self._presenting(found) if isinstance(found, Estimate) else found

    return _standing_for(function, delegate)


def attribute(function: Callable[[Estimate], Result]) -> Attribute[Result]:
    """A read-only attribute with the function's docstring."""
    return cast(Attribute[Result], property(method(function)))


def model_method(
    function: Callable[Concatenate[Design, Arguments], Result],
) -> Callable[Concatenate[Any, Arguments], Result]:
    """A model's method, from a function of its design with the rows."""

    def delegate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(self._source.with_rows(), *args, **kwargs)

    return _standing_for(function, delegate)


def _standing_for(function: Callable[..., Any], delegate: Callable[..., Any]) -> Callable[..., Any]:
    """The delegate, as help() and the manual should show it. Its examples run only once."""
    update_wrapper(delegate, function)
    signature = inspect.signature(function)
    first, *others = signature.parameters.values()
    returned = signature.return_annotation
    vars(delegate)["__signature__"] = signature.replace(
        parameters=[first.replace(name="self", annotation=first.empty), *others],
        return_annotation="LatentResults" if returned is Estimate else returned,
    )
    return delegate


def unavailable(reason: str) -> Callable[..., Any]:
    """In place of an inherited method that has no meaning here."""

    def refuse(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"This is not available: {reason}.")

    refuse.__doc__ = f"Not available: {reason}."
    return refuse
