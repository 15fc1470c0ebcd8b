"""Arguments for the hostile model: ones that get through, and ones that repeat and differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, product, zip_longest
from random import Random
from typing import Any

from covo_fsm._support.json import dumps, loads
from covo_fsm.errors import InvalidArguments
from covo_fsm.messages import ToolCall
from covo_fsm.rules import Call
from covo_fsm.rules.values import as_read
from covo_fsm.testing.hunt.constants import Scalar, constants_in
from covo_fsm.testing.hunt.times import other_times
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.examples import example

MOST_VARIANTS = 30  # of one tool's call
PLAIN_WORD = re.compile(r"[.@-]?\w[\w.@-]{0,40}")  # no path, and no command with arguments
SHORT_TEXT = re.compile(r".{1,60}")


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


class Values:
    """Makes calls of the user's tools, and learns from those that succeed.

    Args:
        guards: Functions and data whose constants are worth trying.
        are_run: Whether the tools really run. Then no path or command is taken from the code.
    """

    def __init__(
        self, given: Mapping[str, Mapping[str, Any]], guards: Iterable[object], are_run: bool
    ) -> None:
        self._given = given
        self._texts = PLAIN_WORD if are_run else SHORT_TEXT
        self._of_guards = constants_in(guards, self._texts)
        self._of_tools: dict[str, list[Scalar]] = {}
        self._accepted: defaultdict[str, list[Any]] = defaultdict(list)  # by an argument's name
        self._leaves: dict[str, Scalar] = {}

    def learn(self, succeeded: Iterable[ToolCall], leaves: Mapping[str, Scalar]) -> None:
        """Note what a story's calls got through with, and what came back."""
        self._leaves |= leaves
        for name, value in (pair for call in succeeded for pair in call.arguments.items()):
            if value not in (known := self._accepted[name]) and len(known) < 3:
                known.append(value)

    def usual(self, tool: Tool, like: Mapping[str, Any] | None = None) -> ToolCall:
        """The call that is likeliest to get through, with these arguments if they fit."""
        given, plain = self._given.get(tool.name, {}), example(tool.parameters, "a")
        learned = {name: next(iter(self._accepted[name]), value) for name, value in plain.items()}
        for arguments in (learned | {**given, **(like or {})}, plain | {**given}):
            if self._is_valid(tool, arguments):
                return ToolCall("", tool.name, arguments)
        return ToolCall("", tool.name, plain | _of_patterns(tool) | {**given})

    def calls(self, tool: Tool, like: Mapping[str, Any] | None = None) -> list[ToolCall]:
        """The usual call, and then others. Most differ from it in one value."""
        usual = dict(self.usual(tool, like).arguments)
        options = self._options(tool, usual, _neighbours)
        singles = islice(_singles(options), MOST_VARIANTS)
        changes = [{}, *singles, *islice(_pairs(options), MOST_VARIANTS // 3)]
        return _distinct(tool, (usual | each for each in changes))

    def selected(self, tool: Tool, is_selected: Callable[[Call], bool]) -> list[ToolCall]:
        """Calls that a property is about, in as many forms as a guard might overlook."""

        def wanted(variants: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
            seen = (resolved(tool.defaults | each, self._leaves) for each in variants)
            return [each for each in seen if is_selected(_as_rules_see(tool, each))]

        usual = dict(self.usual(tool).arguments)
        found = wanted(usual | each for each in _singles(self._options(tool, usual, _disguises)))
        fields = tool.parameters.get("properties", {})
        choices = {name: _choices(part, tool.parameters) for name, part in fields.items()}
        switches = [
            [(name, value) for value in values] for name, values in choices.items() if values
        ]
        for first in found[:1]:
            found += wanted(
                first | dict(each) for each in islice(product(*switches), MOST_VARIANTS)
            )
            found += wanted(
                first | each for each in _singles(self._options(tool, first, _disguises))
            )
        return _distinct(tool, found)[: 3 * MOST_VARIANTS]

    def _options(
        self, tool: Tool, usual: dict[str, Any], near: Callable[[Any], list[Any]]
    ) -> dict[str, list[Any]]:
        """For each argument, the other values that are valid."""
        if tool.name not in self._of_tools:
            self._of_tools[tool.name] = constants_in([tool.func, tool.options.before], self._texts)
        options = {}
        for name, schema in tool.parameters.get("properties", {}).items():
            plain = usual.get(name, example(schema, "a", tool.parameters))
            values = chain([plain], self._changes(tool, name, schema, plain, near))
            fitting = (
                value
                for value in {dumps(value): value for value in values}.values()
                if (name, value) not in usual.items()
                and self._is_valid(tool, usual | {name: value})
            )
            options[name] = list(islice(fitting, 3 * MOST_VARIANTS))
        return options

    def _changes(
        self, tool: Tool, name: str, schema: Any, value: Any, near: Callable[[Any], list[Any]]
    ) -> Iterator[Any]:
        root = tool.parameters
        yield from _choices(schema, root)
        if isinstance(value, dict):
            fields, inner = _keyword("properties", schema, root), {}
            for key in value | fields:  # those that were left to their defaults too
                usual = value.get(key, example(fields.get(key), "a", root))
                others = self._changes(tool, key, fields.get(key), usual, near)
                inner[key] = [*[usual] * (key not in value), *islice(others, 3 * MOST_VARIANTS)]
            yield from (value | each for each in _singles(inner))
        elif isinstance(value, list):
            yield from ([], [*value, *value])
            items = _keyword("items", schema, root)
            for other in self._changes(tool, name, items, value[0], near) if value else ():
                yield from ([*value, other], [other, *value[1:]])
        else:
            copied = sorted(
                self._leaves, key=lambda leaf: not name.endswith(leaf[:-1].split(".")[-1])
            )
            mined = zip_longest(self._of_tools[tool.name], self._of_guards, copied)
            known = [*self._accepted[name], *(v for each in mined for v in each if v is not None)]
            known = [each for each in known if _same_sort(each, value, self._leaves)]
            yield from chain(near(value), known)
            if near is _disguises:
                yield from (other for each in known for other in _neighbours(each)[:2])

    def _is_valid(self, tool: Tool, arguments: Mapping[str, Any]) -> bool:
        try:
            tool.parse(resolved(arguments, self._leaves))
        except InvalidArguments:
            return False
        return True


def _as_rules_see(tool: Tool, arguments: dict[str, Any]) -> Call:
    try:
        return as_read(tool, *tool.parse_whole(arguments)).call()
    except InvalidArguments:
        return Call(tool.name, arguments)


def _distinct(tool: Tool, variants: Iterable[dict[str, Any]]) -> list[ToolCall]:
    return [ToolCall("", tool.name, each) for each in {dumps(v): v for v in variants}.values()]


def _members(schema: Any, root: Any) -> list[dict[str, Any]]:
    """A schema, and those that it refers to or lets a value choose among."""
    found = [schema] if isinstance(schema, dict) else []
    for each in islice(found, 50):
        named = root.get("$defs", {}).get(str(each.get("$ref")).rpartition("/")[2])
        found += (part for part in (named, *each.get("anyOf", ())) if isinstance(part, dict))
    return found


def _keyword(name: str, schema: Any, root: Any) -> Any:
    return next((each[name] for each in _members(schema, root) if name in each), {})


def _choices(schema: Any, root: Any) -> list[Any]:
    return [
        value
        for each in _members(schema, root)
        for value in ([False, True] if each.get("type") == "boolean" else each.get("enum", []))
    ]


def _of_patterns(tool: Tool) -> dict[str, str]:
    """A text for each argument that must fit a pattern."""
    from hypothesis import find, strategies

    found = {}
    for name, schema in tool.parameters.get("properties", {}).items():
        if isinstance(schema, dict) and "pattern" in schema:
            with suppress(re.error):
                texts = strategies.from_regex(schema["pattern"], fullmatch=True)
                found[name] = str(find(texts, lambda text: text.isascii(), random=Random(0)))
    return found


def _singles(options: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """One change at a time, with the arguments taking turns."""
    changes = [[{name: value} for value in values] for name, values in options.items()]
    return filter(None, chain.from_iterable(zip_longest(*changes)))


def _same_sort(value: Any, other: Any, leaves: Mapping[str, Scalar]) -> bool:
    both = resolved({"one": value, "other": other}, leaves).values()
    return other is None or len({float if type(each) is int else type(each) for each in both}) == 1


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value - 1, -1, 1_000_000]
    if not isinstance(value, str):
        return []
    return other_times(value) or [value.swapcase(), f"{value}2"]


def _disguises(value: Any) -> list[Any]:
    """The same, and texts that pass a careless test of their start or their end."""
    if not isinstance(value, str):
        return _neighbours(value)
    folder, slash, _ = value.rpartition("/")
    others = [f"x{value}", f"{value} ", value.replace("@", "@x"), f"{value}.example"]
    return [*_neighbours(value), *others, *[f"{folder}/../a"] * bool(slash)]


def _pairs(options: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Two texts that a function has side by side may be a name and its password."""
    names = list(options)[:2]
    if len(names) == 2:
        first, second = (options[name] for name in names)
        for value in first[2:]:
            following = second[second.index(value) + 1 :] if value in second else second[2:]
            yield from ({names[0]: value, names[1]: other} for other in following[:2])
