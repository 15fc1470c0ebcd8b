"""Arguments for the hostile model: ones that get through, and ones that repeat and differ."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import isfunction
from itertools import chain, islice, zip_longest
from types import CodeType
from typing import Any

from covo_fsm._support.json import dumps, loads
from covo_fsm.errors import InvalidArguments
from covo_fsm.messages import ToolCall
from covo_fsm.testing.laws import is_theirs
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.examples import example

MOST_VARIANTS = 30  # of one tool's call
PLAIN_WORD = re.compile(r"[.@-]?\w[\w.@-]{0,40}")  # no path, and no command with arguments
Scalar = str | int | float | bool


def leaves_of(tool: str, result: str) -> dict[str, Scalar]:
    """What a model could copy out of a result, each under the text for it in a story."""
    data: Any = result
    with suppress(ValueError, RecursionError):
        data = loads(result)
    leaves = {f"<{tool}>": data} if isinstance(data, Scalar) else {}
    parts: list[tuple[str, Any]] = [("", data)]
    for key, part in islice(parts, 200):
        if isinstance(part, dict):
            parts += part.items()
        elif isinstance(part, list):
            parts += ((key, item) for item in part[:1])
        elif part is not None:
            leaves.setdefault(f"<{tool}.{key}>" if key else f"<{tool}>", part)
    if isinstance(data, str) and (codes := re.findall(r"[\w-]*\d[\w-]*", data)):
        leaves[f"<{tool}.code>"] = codes[0]
    return leaves


def resolved(arguments: Mapping[str, Any], leaves: Mapping[str, Scalar]) -> dict[str, Any]:
    """Arguments with what earlier results had in place of the texts that stand for it."""
    return {k: leaves.get(v, v) if isinstance(v, str) else v for k, v in arguments.items()}


def constants_in(things: Iterable[object]) -> list[Scalar]:
    """The numbers and plain words in users' code, and in the data and functions that it names.

    A guard that compares with 500 is best tried at 500 and 501.
    """
    found: dict[tuple[type, Any], None] = {}
    queue, seen = list(things), set()
    for thing in islice(queue, 2000):
        if type(thing) in (int, float) and abs(thing) < 2**53:  # type: ignore[arg-type]
            found |= dict.fromkeys((type(thing), thing + step) for step in (0, 1))  # type: ignore[operator]
        elif isinstance(thing, str) and PLAIN_WORD.fullmatch(thing):
            found[str, thing] = None
        elif id(thing) not in seen:
            seen.add(id(thing))
            queue += islice(_parts_of(thing), 100)
    return [value for _, value in found]


def _parts_of(thing: Any) -> Iterable[object]:
    if isinstance(thing, dict):
        return chain(thing, thing.values())
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, list | tuple):
        return thing
    if isinstance(thing, CodeType):
        return thing.co_consts
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if not isfunction(function := getattr(thing, "__func__", thing)):
        return ()
    if not is_theirs(code := function.__code__):
        return [getattr(function, "__wrapped__", None)]
    named = [function.__globals__.get(name) for name in code.co_names]
    with suppress(ValueError):  # a variable that has no value yet
        named += [cell.cell_contents for cell in function.__closure__ or ()]
    return [*code.co_consts, *named, getattr(getattr(thing, "__self__", None), "__dict__", None)]


class Values:
    """Makes calls of the user's tools, and learns from those that succeed."""

    def __init__(self, given: Mapping[str, Mapping[str, Any]], guards: Iterable[object]) -> None:
        self._given = given
        self._of_guards = constants_in(guards)
        self._of_tools: dict[str, list[Scalar]] = {}
        self._accepted: defaultdict[str, list[Any]] = defaultdict(list)  # by an argument's name
        self._leaves: dict[str, Scalar] = {}

    def learn(self, succeeded: Iterable[ToolCall], leaves: Mapping[str, Scalar]) -> None:
        """Note what a story's calls got through with, and what came back."""
        self._leaves |= leaves
        for name, value in (pair for call in succeeded for pair in call.arguments.items()):
            if value not in self._accepted[name][:3]:
                self._accepted[name].append(value)

    def calls(self, tool: Tool, like: Mapping[str, Any] | None = None) -> list[ToolCall]:
        """Valid calls, the likeliest first. Most differ from that, or from `like`, in one value."""
        schema = tool.parameters
        usual = {
            name: next(iter(self._accepted[name]), value)
            for name, value in example(schema, "a").items()
        }
        usual |= self._given.get(tool.name, {}) if like is None else like
        if not self._is_valid(tool, usual):
            usual = example(schema, "a") | dict(self._given.get(tool.name, {}))
        options = {
            name: self._options(tool, name, usual) for name in schema.get("properties", usual)
        }
        changes = [[{name: value} for value in values] for name, values in options.items()]
        singles = filter(None, chain.from_iterable(zip_longest(*changes)))
        variants = [usual, *(usual | each for each in islice(singles, MOST_VARIANTS))]
        variants += islice((usual | each for each in _pairs(options)), MOST_VARIANTS // 3)
        distinct = {dumps(each): each for each in variants}
        return [ToolCall("", tool.name, each) for each in distinct.values()]

    def _options(self, tool: Tool, name: str, usual: dict[str, Any]) -> list[Any]:
        schema = tool.parameters.get("properties", {}).get(name, {})
        plain = usual.get(name, example(schema, "a", tool.parameters))
        if tool.name not in self._of_tools:
            self._of_tools[tool.name] = constants_in([tool.func, tool.options.before])
        copied = sorted(self._leaves, key=lambda leaf: not name.endswith(leaf[:-1].split(".")[-1]))
        near = [*_neighbours(plain), *schema.get("enum", ()), *self._accepted[name][:3]]
        mined = zip_longest(self._of_tools[tool.name], self._of_guards, copied)
        values = chain([plain], near, (v for each in mined for v in each if v is not None))
        fitting = (
            value
            for value in values
            if _same_sort(resolved({name: value}, self._leaves)[name], plain, self._leaves)
            and (name, value) not in usual.items()
            and self._is_valid(tool, usual | {name: value})
        )
        return list(islice({dumps(value): value for value in fitting}.values(), MOST_VARIANTS))

    def _is_valid(self, tool: Tool, arguments: Mapping[str, Any]) -> bool:
        try:
            tool.parse(resolved(arguments, self._leaves))
        except InvalidArguments:
            return False
        return True


def _same_sort(value: Any, other: Any, leaves: Mapping[str, Scalar]) -> bool:
    other = leaves.get(other, other) if isinstance(other, str) else other
    sorts = {float if type(each) is int else type(each) for each in (value, other)}
    return len(sorts) == 1 or not isinstance(other, Scalar) or not isinstance(value, Scalar)


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, 0, -1, 1_000_000]
    if isinstance(value, str):
        return [f"{value}2", value.swapcase()]
    return [[*value, *value], []] if isinstance(value, list) else []


def _pairs(options: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Two texts that a function has side by side may be a name and its password."""
    names = list(options)[:2]
    if len(names) == 2:
        first, second = (options[name] for name in names)
        for value in first[2:]:
            following = second[second.index(value) + 1 :] if value in second else second[2:]
            yield from ({names[0]: value, names[1]: other} for other in following[:2])
