"""What a function's signature and docstring say about it as a tool."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any, get_args, get_origin

from covo_fsm.errors import UsageError
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import ToolSpec
from covo_fsm.tools.fields import UNRESOLVED, Field, visible_to

NAMES_A_CONTEXT = re.compile(r"""['"]?(Optional\[)?(\w+\.)*(Tool|Run)Context\b""")
# What a docstring says of the parameters goes into their schemas, and the rest describes the tool.
PARAMETER_SECTION = re.compile(
    r"""
    ^(Args|Arguments|Parameters|Params): [ ]*\n ([ \t].*\n | \n)*      # Google
    | ^(Other[ ])?Parameters [ ]*\n -+\n ((?!.+\n-+\n) .*\n)*          # NumPy
    | ^[:@](param|parameter|arg|argument|type)[ ].*\n ([ \t].*\n)*     # reST and Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)


class Signature:
    """A function's parameters, less those that the application or the engine supplies."""

    def __init__(self, func: Callable[..., Any], names: Mapping[str, Any]) -> None:
        if not callable(func):
            raise UsageError(f"a tool is made from a function, not from {func!r:.60}")
        inner, bound = func, set[str]()
        while isinstance(inner, partial):  # what a partial binds is not for the model to change
            bound |= inner.keywords.keys()
            inner = inner.func
        if isinstance(getattr(inner, "spec", None), ToolSpec):
            raise UsageError(f"{inner!r} is a tool already, and would lose its options; use .func")
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self._doc = inspect.getdoc(inner) or ""
        is_wrapper = inner.__doc__ and hasattr(inner, "__wrapped__")
        if not (inspect.isroutine(inner) or isinstance(inner, type) or is_wrapper):
            inner = inner.__call__  # type: ignore[operator]
            self._doc = inspect.cleandoc(inner.__doc__ or self._doc)
        original = inspect.unwrap(inner)
        module = getattr(inspect.getmodule(original), "__dict__", {})
        self._globals = getattr(original, "__globals__", module)
        self._names = visible_to(original, names)
        self.is_async = inspect.iscoroutinefunction(inner)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise UsageError(f"{self.name} is a generator; report progress with context.update()")

        try:
            self._declared = inspect.signature(func)
        except ValueError as error:
            raise UsageError(f"{error}; wrap it in a function of your own") from None
        self._bound = bound
        parameters = [p for p in self._declared.parameters.values() if p.name not in bound]
        first = parameters[0] if parameters else None
        self.needs_self = bool(
            first
            and (first.name == "self" or (first.name, first.annotation) == ("cls", first.empty))
            and inspect.isfunction(func)
        )
        self.parameters = parameters[self.needs_self :]
        self.context_names = [p.name for p in self.parameters if self._is_context(p)]

    def takes(self, key: str) -> bool:
        """Whether the model may pass this keyword."""
        fits = any(p.name == key or p.kind is p.VAR_KEYWORD for p in self.parameters)
        return fits and key not in self._bound

    def return_hint(self) -> Any:
        """The return annotation; `Any` if there is none, or it cannot be resolved."""
        annotation = self._declared.return_annotation
        try:
            return Any if annotation is self._declared.empty else self._resolve(annotation)
        except UNRESOLVED:
            return Any

    def _resolve(self, annotation: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        return typing.get_type_hints(holder, self._globals, self._names, True)["hint"]

    def _is_context(self, parameter: inspect.Parameter) -> bool:
        try:
            hint = self._resolve(parameter.annotation)
        except UNRESOLVED:  # its `deps` type may be imported for type checkers alone
            return bool(NAMES_A_CONTEXT.match(str(parameter.annotation)))
        return _is_context_type(hint)

    def describe(self) -> tuple[str, list[Field]]:
        """The tool's description, and the fields that the model fills in."""
        description, notes = self._doc, {}
        if "\n" in self._doc:
            import docstring_parser

            doc = docstring_parser.parse(self._doc)
            notes = {note.arg_name: note.description or "" for note in doc.params}
            if notes:
                description = PARAMETER_SECTION.sub("", self._doc + "\n").strip()
        fields = []
        for parameter in self.parameters:
            name, default = parameter.name, parameter.default
            if name in self.context_names:
                continue
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise UsageError(
                    f"{parameter} has no schema; name each parameter, or use Tool(...)"
                )
            if name in ("context", "ctx") and parameter.annotation is parameter.empty:
                raise UsageError(f"annotate {name}: as ToolContext, or else the model fills it in")
            try:
                hint = self._resolve(parameter.annotation)
            except UNRESOLVED as error:
                raise UsageError(
                    f"the type of {name}: {error}; define it before the tool"
                ) from None
            fields.append(Field(name, hint, default, notes.get(name, "")))
        return description, fields


def _is_context_type(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if origin in (typing.Annotated, typing.Union, UnionType):
        return any(map(_is_context_type, get_args(hint)))
    return isinstance(origin, type) and issubclass(origin, RunContext)


def hint_of_value(hint: Any) -> Any:
    """A return annotation, less what only says how the value comes: `Annotated`, `Awaitable`."""
    match getattr(typing.get_origin(hint), "__name__", ""), typing.get_args(hint):
        case ("Annotated", (inner, *_)) | (
            "Awaitable" | "Coroutine" | "Future" | "Task",
            (*_, inner),
        ):
            return hint_of_value(inner)
    return hint
