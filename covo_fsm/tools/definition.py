"""`Tool`, and the decorator that makes one from a function."""

import copy
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import (
    Any,
    Concatenate,
    Generic,
    Protocol,
    Self,
    TypedDict,
    Unpack,
    overload,
)

from attrs import field, frozen
from typing_extensions import ParamSpec, TypeVar

from covo_fsm._support.json import json_copy
from covo_fsm.errors import InvalidArguments, UsageError
from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.hooks.extensions import ToolHook
from covo_fsm.model import ToolSpec
from covo_fsm.tools.parameters import HintedParameters, Parameters
from covo_fsm.tools.signature import Signature, hint_of_value
from covo_fsm.tools.validation import Invalid, NoSchema, check_schema

P = ParamSpec("P", default=...)
Q = ParamSpec("Q")
R = TypeVar("R", default=Any, covariant=True)

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider takes


class ToolOptions(TypedDict, total=False):
    """The options of `@tool` and `Tool`.

    Attributes:
        needs_approval: Whether a call waits for a person, or a function of the context to say so.
        enabled: Whether the tool is offered and may run, or a function of the context to say so.
        idempotent: Whether a call is safe to run again, after a crash or by `RetryMiddleware`.
        ends_run: Whether its result is the run's output.
        parallel: Whether a call may overlap with others. By default, if the function is async.
        timeout: Seconds, after which the outcome is unknown. By default the agent's `tool_timeout`.
        before: Guards of this tool alone, each a function of the context.
        after: The same for its after-hooks.
    """

    needs_approval: bool | Callable[[ToolContext[Any]], bool | Awaitable[bool]]
    enabled: bool | Callable[[RunContext[Any]], bool | Awaitable[bool]]
    idempotent: bool
    ends_run: bool
    parallel: bool | None
    timeout: float | None
    before: ToolHook | Iterable[ToolHook]
    after: ToolHook | Iterable[ToolHook]


def _hooks(hooks: ToolHook | Iterable[ToolHook]) -> tuple[ToolHook, ...]:
    listed = tuple(hooks) if isinstance(hooks, Iterable) else (hooks,)
    if not all(map(callable, listed)):
        raise UsageError("before= and after= take a function of the context, or a list of them")
    return listed


@frozen(kw_only=True)
class Options:
    """`ToolOptions` with their defaults."""

    needs_approval: Any = False
    enabled: Any = True
    idempotent: bool = False
    ends_run: bool = False
    parallel: bool | None = None
    timeout: float | None = None
    before: tuple[ToolHook, ...] = field(default=(), converter=_hooks)
    after: tuple[ToolHook, ...] = field(default=(), converter=_hooks)

    def __attrs_post_init__(self) -> None:
        # Text or a function would count as true, and so switch on what was meant to be off.
        for name in ("idempotent", "ends_run"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name} is True or False, not {value!r}")
        if not isinstance(self.parallel, bool | None):
            raise UsageError(f"parallel is True or False, not {self.parallel!r}")
        for name in ("needs_approval", "enabled"):
            if not (isinstance(value := getattr(self, name), bool) or callable(value)):
                raise UsageError(f"{name} is a bool or a function of the context, not {value!r}")
        is_seconds = isinstance(self.timeout, int | float) and self.timeout > 0
        if self.timeout is not None and not is_seconds:
            raise UsageError(f"timeout is a number of seconds above 0, not {self.timeout!r}")


class Tool(Generic[P, R]):
    """A function that a model may call. Calling the tool itself calls the bare function.

    Args:
        name: 1 to 64 letters, digits, `_` or `-`.
        description: Tells the model when to call it.
        parameters: The JSON Schema of its arguments.
        func: Sync or async. It gets the validated arguments as keywords.
    """

    agent: Any = None  # the sub-agent that it asks, if it is one

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        func: Callable[P, R],
        **options: Unpack[ToolOptions],
    ) -> None:
        try:
            schema = json_copy(dict(parameters) if isinstance(parameters, Mapping) else parameters)
            check_schema(schema)
            signature = Signature(func, {})
            written = Parameters({"type": "object"} | schema, signature)
            self._set_up(name, description, func, signature, written, options)
        except UsageError as error:
            raise UsageError(f"tool {name!r}: {error}") from None

    def _set_up(
        self,
        name: str,
        description: str,
        func: Callable[P, R],
        signature: Signature,
        parameters: Parameters,
        options: ToolOptions,
    ) -> None:
        spec = ToolSpec(name, description, parameters.schema)
        if not isinstance(spec.name, str) or not TOOL_NAME.fullmatch(spec.name):
            raise UsageError("a name is 1 to 64 letters, digits, _ or -; give one with name=")
        if not isinstance(spec.description, str):
            raise UsageError(f"a description is text, not {spec.description!r:.60}")
        if unknown := options.keys() - (known := ToolOptions.__annotations__):
            raise UsageError(f"{min(unknown)} is no option. The options: {', '.join(known)}")
        self.spec = spec
        self.name = spec.name
        self.description = self.__doc__ = spec.description
        self.parameters = spec.parameters
        self.func = func
        self.options = Options(**options)
        self.is_async = signature.is_async
        self.parallel = self.is_async if self.options.parallel is None else self.options.parallel
        self.is_guarded = any(
            (self.options.before, self.options.after, self.options.needs_approval)
        )
        self.needs_self = signature.needs_self
        self._context_names = signature.context_names
        self._positional = [p for p in signature.parameters if p.kind is p.POSITIONAL_ONLY]
        self._parse = parameters.parse
        self.keyword_of = parameters.keyword_of
        self.defaults = parameters.defaults
        self.default_values = parameters.default_values
        self.hints = parameters.hints

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.func(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: Any = None
    ) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: Any = None) -> Any:
        if instance is None or not self.needs_self:
            return self
        bound: Any = copy.copy(self)
        bound.func, bound.needs_self = partial(bound.func, instance), False
        return bound

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @cached_property
    def is_check(self) -> bool:
        """Whether it is declared to return a `bool`. Then `None`, 0 and "" count as `False` too."""
        return hint_of_value(Signature(self.func, {}).return_hint()) in (bool, bool | None)

    def is_same_as(self, other: "Tool") -> bool:
        """Whether both are made alike of one function, as two lookups of a method's tool are."""
        mine, theirs = (
            (func.func, func.args, func.keywords) if isinstance(func, partial) else func
            for func in (self.func, other.func)
        )
        return mine == theirs and (self.spec, self.options) == (other.spec, other.options)

    def parse(self, arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Valid arguments as JSON data, and as the function's own types. Or `InvalidArguments`."""
        try:
            return self._parse(arguments)
        except Invalid as error:
            raise InvalidArguments(f"Invalid arguments for {self.name}: {error}") from None

    def parse_whole(self, arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The same `arguments`, with the defaults in the data. Parsing that gives the same call."""
        data, values = self.parse(arguments)
        return self.defaults | data, values

    def value_of(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """What the function would get for one argument of a call. Or `InvalidArguments`."""
        data, values = self.parse(self.defaults | dict(arguments))
        return values.get(self.keyword_of(name), data.get(name))

    def bind(self, values: dict[str, Any], context: ToolContext[Any]) -> Callable[[], Any]:
        """The call of the function with parsed arguments."""
        func: Any = self.func
        if not self._context_names and not self._positional:
            return partial(func, **values)
        keywords = values | dict.fromkeys(self._context_names, context)
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        return partial(func, *positional, **keywords)


def from_function(
    func: Callable[P, R],
    name: str | None = None,
    description: str | None = None,
    options: ToolOptions | None = None,
    names: Mapping[str, Any] | None = None,
) -> Tool[P, R]:
    """Make a tool. `names` resolves postponed annotations that refer to local classes."""
    signature = Signature(func, names or {})
    name = name or signature.name
    made: Tool[P, R] = Tool.__new__(Tool)
    try:
        documented, fields = signature.describe()
        hinted = HintedParameters(fields, signature, names)
        made._set_up(name, description or documented, func, signature, hinted, options or {})
    except NoSchema as error:
        raise UsageError(
            f"tool {name!r}: no JSON Schema for parameter {error}. Use a type that JSON can "
            "express, get the value from context.deps, or write the schema with Tool(...)"
        ) from None
    except UsageError as error:
        raise UsageError(f"tool {name!r}: {error}") from None
    return made


class _Decorator(Protocol):
    def __call__(self, func: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(
    func: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> _Decorator: ...
def tool(
    func: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a sync or async function a tool, described by its type hints and docstring.

    Args:
        func: The function. Without it, this returns a decorator.
        name: In place of the function's: 1 to 64 letters, digits, `_` or `-`.
        description: In place of its docstring.

    Raises:
        UsageError: A parameter's type has no JSON Schema, or an option cannot work.
    """
    names = sys._getframe(1).f_locals
    if names is sys._getframe(1).f_globals:
        names = {}
    decorate = partial(
        from_function, name=name, description=description, options=options, names=dict(names)
    )
    return decorate if func is None else decorate(func)
