"""Which calls a rule is about."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve, field, frozen

from covo_fsm._support.callbacks import awaited
from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import name_of, require_takes


@frozen
class Call:
    """A tool call, as the functions of a rule see it.

    Attributes:
        name: The tool's name.
        arguments: The validated arguments as JSON data, with their defaults. A `Decimal` stays one.
        result: The result's text. `None` before the call, and if its outcome is unknown.
    """

    name: str
    arguments: dict[str, Any]
    result: str | None = None


@frozen
class Matching:
    """The calls of the tool with this `name` for which all `predicates` hold.

    `tool` is the tool or its function, unless only the name was given.
    """

    name: str
    predicates: tuple[Callable[[Call], object], ...] = ()
    tool: Callable[..., Any] | None = field(default=None, eq=False, repr=False)

    def __str__(self) -> str:
        conditions = " and ".join(map(name_of, self.predicates)).replace("<lambda>", "matching")
        return f"{self.name} ({conditions})" if conditions else self.name


Selection = tuple[Matching, ...]
Selector = Callable[..., Any] | str | Matching | Sequence["Selector"]


def matching(tool: Selector, predicate: Callable[[Call], object]) -> Selection:
    """Those calls of a tool for which `predicate(call)` is true. It is asked before the call."""
    require_takes(predicate, 1, "the predicate of matching, a function of the call,")
    return tuple(evolve(each, predicates=(*each.predicates, predicate)) for each in selection(tool))


def selection(given: object) -> Selection:
    """Tools in any of the forms that rules take, in one form."""
    if isinstance(given, Matching):
        return (given,)
    if isinstance(given, list | tuple) and given:
        return tuple(dict.fromkeys(each for item in given for each in selection(item)))
    if isinstance(given, str):
        return (Matching(given),)
    if callable(given):
        return (Matching(name_of(given), tool=given),)
    raise UsageError(
        f"a rule takes a tool, its name, matching(...), or a list of those; not {given!r:.60}"
    )


async def selects(selection: Selection, call: Call) -> bool:
    """Whether a call is among those selected."""
    for each in selection:
        if each.name != call.name:
            continue
        for predicate in each.predicates:
            if not await holds(predicate, call):
                break
        else:
            return True
    return False


async def holds(condition: Callable[..., object], *calls: Call) -> bool:
    """What a function of a rule says."""
    return as_verdict(await awaited(condition(*calls)), condition)


def as_verdict(answer: object, condition: object) -> bool:
    """The answer of a rule's function as a truth value."""
    if isinstance(answer, BaseException | type):  # it is true, and was meant as a refusal
        raise UsageError(f"{name_of(condition)} must return True or False, not {answer!r:.60}")
    return bool(answer)


def in_words(selection: Selection) -> str:
    """Such as "edit or write"."""
    return " or ".join(map(str, selection))
