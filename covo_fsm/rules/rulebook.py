"""An agent's rules together, and the mistakes that would keep one from working."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import chain, combinations
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from covo_fsm.errors import UsageError
from covo_fsm.rules.declaring import Rule
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.web_search import require_governable


def listed_rules(given: object) -> tuple[Rule, ...]:
    """Some rules that user code gave. Raises `UsageError` for anything else."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"expected a list of rules, not {type(given).__name__}")
    rules = tuple(given)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise UsageError(
                f"rules are made with only, never, at_most and always; not {rule!r:.60}"
            )
    return rules


class Rulebook(Sequence[Rule]):
    """Rules in order. Those of one name share their memory, so they must remember alike."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = listed_rules(rules)
        self.by_tool: dict[str, list[Rule]] = {}
        self.by_name: dict[str, Rule] = {}
        for rule in self._rules:
            memory = _memory_of(rule)
            if memory and memory != _memory_of(self.by_name.setdefault(rule.stored_as, rule)):
                raise UsageError(f"two rules are named {rule.name!r}; give one another name=")
            for name in rule.tool_names:
                self.by_tool.setdefault(name, []).append(rule)
        self.demands = [rule for rule in self._rules if rule.kind == "always"]

    def __getitem__(self, index: Any) -> Any:
        return self._rules[index]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"Rulebook({[rule.name for rule in self]})"

    def check(self, tools: Iterable[Tool], may_be_absent: bool = False) -> None:
        """Raise `UsageError` unless each rule fits these tools."""
        by_name = defaultdict(list)
        for tool in tools:
            by_name[tool.name].append(tool)
        for rule in self:
            _require_not_renamed(rule, by_name)
            for name in rule.tool_names:
                if not by_name[name] and not may_be_absent:
                    raise UsageError(
                        f"rule {rule.name!r}: there is no tool {name!r}. "
                        f"The tools: {', '.join(filter(by_name.get, by_name)) or 'none':.2000}"
                    )
                require_governable(by_name[name], f"rule {rule.name!r}")
            if isinstance(rule.same, str):
                _check_same(rule, rule.same, [t for n in rule.tool_names for t in by_name[n]])


def _require_not_renamed(rule: Rule, by_name: Mapping[str, list[Tool]]) -> None:
    """Rules go by names, so this one would bind nothing."""
    for each in rule.tools + rule.after:
        if each.tool is None or isinstance(each.tool, Tool) or by_name.get(each.name):
            continue
        for tool in chain.from_iterable(by_name.values()):
            if tool.func == each.tool:
                raise UsageError(
                    f"rule {rule.name!r}: the function {each.name!r} is offered as {tool.name!r}. "
                    "Give the rule that tool, or its name"
                )


def _memory_of(rule: Rule) -> object:
    if not rule.remembered:
        return None
    demanded = rule.tools if rule.kind == "always" else ()
    return rule.kind, rule.remembered, demanded, rule.same, rule.where is None


def _check_same(rule: Rule, same: str, tools: list[Tool]) -> None:
    types: list[tuple[str, set[str]]] = []
    for tool in tools:
        arguments = tool.parameters.get("properties", {})
        if same not in arguments:
            raise UsageError(
                f"rule {rule.name!r}: {tool.name} has no argument {same!r}. "
                f"It has: {', '.join(arguments) or 'none'}"
            )
        if kinds := _not_text(tool.hints.get(same)) or _types_of(arguments[same]):
            types.append((tool.name, kinds))
    for (one, its), (other, theirs) in combinations(types, 2):
        if its.isdisjoint(theirs):
            raise UsageError(
                f"rule {rule.name!r}: {same!r} is of type {min(its)} in {one} and {min(theirs)} in "
                f"{other}, so it is never the same. Make same= a function"
            )


def _not_text(hint: Any) -> set[str]:
    """The type of a parameter that is sent as text, but whose values never equal that text."""
    if get_origin(hint) is Annotated:
        return _not_text(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        kinds = [_not_text(each) for each in get_args(hint) if each is not NoneType]
        return set().union(*kinds) if all(kinds) else set()
    if hint is Decimal:
        return {"number"}
    return {hint.__name__} if hint in (datetime, time, timedelta, bytes) else set()


def _types_of(schema: Any) -> set[str]:
    """The JSON types that a schema takes, but for null. None, if it does not say."""
    if not isinstance(schema, dict):
        return set()
    members = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    if members:
        kinds = list(map(_types_of, members))
        return set().union(*kinds) if all(kinds) else set()
    named = schema.get("type", ())
    names = {named} if isinstance(named, str) else set(named)
    return {"number" if name == "integer" else name for name in names} - {"null"}
