import inspect
import re
import sys
import typing
from enum import Enum
from pkgutil import resolve_name

import pytest
from docstring_parser.google import parse

from tests.manual.public import ENTRIES, REFERENCE, is_constructed, is_shown, public_modules

TABLE = (REFERENCE / "README.md").read_text(encoding="utf-8").partition("## Common parameters")[2]
COMMON = set(re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE))))
MODULES = public_modules()


def test_every_public_name_has_an_entry():
    modules = [module for module in MODULES if module.__name__ in ENTRIES]
    shown = {
        (name, id(getattr(module, name)))
        for module in modules
        for name in module.__all__
        if f"{module.__name__}.{name}" not in sys.modules  # a submodule of its name hides it
    }
    shown |= {(entry.rpartition(".")[2], id(resolve_name(entry))) for entry in ENTRIES}
    missing = [
        f"{module.__name__}.{name}"
        for module in MODULES
        for name in module.__all__
        if (name, id(getattr(module, name))) not in shown
    ]
    assert missing == [], "add `::: NAME` to a page in docs/reference"


def with_bases(cls):
    bases = getattr(cls, "__orig_bases__", cls.__bases__)  # a TypedDict has no others
    bases = [typing.get_origin(base) or base for base in bases]
    ours = [base for base in bases if base.__module__.startswith("covo_fsm")]
    return [cls, *(each for base in ours for each in with_bases(base))]


def docstrings(cls):
    return " ".join(each.__doc__ or "" for each in with_bases(cls))


def callables(name, thing):
    """Each function, constructor and method of a public object, with the text that explains it."""
    if inspect.isfunction(thing):
        yield name, thing, thing.__doc__
    elif inspect.isclass(thing) and not issubclass(thing, Enum):
        if is_constructed(thing) and inspect.isfunction(thing.__init__):
            yield name, thing.__init__, docstrings(thing)
        for member, method in inspect.getmembers(thing, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("covo_fsm")
            if is_ours and is_shown(thing, member):
                yield f"{name}.{member}", method, inspect.getdoc(method)


def parameters(function, text):
    for name, parameter in inspect.signature(function).parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            options = typing.get_origin(options) or options
            yield from ((key, docstrings(options)) for key in options.__annotations__)
        elif name not in ("self", *COMMON):
            yield name, text or ""


@pytest.mark.parametrize(
    "module",
    MODULES,
    ids=lambda module: module.__name__,
)
def test_every_public_parameter_is_explained(module):
    unexplained = [
        f"{label}({parameter})"
        for name in module.__all__
        for label, function, docstring in callables(name, getattr(module, name))
        for parameter, text in parameters(function, docstring)
        if not re.search(rf"\b{parameter}\b", text)
    ]
    assert not unexplained, " ".join(unexplained)


def test_no_docstring_explains_a_parameter_that_is_gone():
    things = [(name, getattr(module, name)) for module in MODULES for name in module.__all__]
    gone = [
        f"{label}({listed.arg_name})"
        for name, thing in things
        for label, function, _ in callables(name, thing)
        for listed in parse((thing if label == name else function).__doc__ or "").params
        if listed.args[0] == "param"
        and listed.arg_name.lstrip("*") not in inspect.signature(function).parameters
    ]
    assert gone == []
