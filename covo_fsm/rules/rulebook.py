"""An agent's rules together, and the mistakes that would keep one from working."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from covo_fsm.errors import UsageError
from covo_fsm.rules.declaring import Rule
from covo_fsm.tools.definition import Tool


class Rulebook(Sequence[Rule]):
    """Rules in order. Those of one name share their memory, so they must remember alike."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = tuple(rules)
        self.by_tool: dict[str, list[Rule]] = {}
        self.by_name: dict[str, Rule] = {}
        for rule in self._rules:
            if not isinstance(rule, Rule):
                raise UsageError(
                    f"rules are made with only, never, at_most and always; not {rule!r:.60}"
                )
            if _memory_of(rule) and rule.name not in self.by_name:
                self.by_name[rule.name] = rule
            elif _memory_of(rule) not in (None, _memory_of(self.by_name.get(rule.name, rule))):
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

    def check(self, tools: Iterable[Tool]) -> None:
        """Raise `UsageError` unless each rule fits these tools."""
        by_name = defaultdict(list)
        for tool in tools:
            by_name[tool.name].append(tool)
        for rule in self:
            for name in rule.tool_names:
                if name not in by_name:
                    raise UsageError(
                        f"rule {rule.name!r}: there is no tool {name!r}. "
                        f"The tools: {', '.join(by_name) or 'none':.2000}"
                    )
            if isinstance(rule.same, str):
                _check_same(rule, rule.same, [t for n in rule.tool_names for t in by_name[n]])


def _memory_of(rule: Rule) -> object:
    if not rule.remembered:
        return None
    demanded = rule.tools if rule.kind == "always" else ()
    return rule.kind, rule.remembered, demanded, rule.same, rule.where is None


def _check_same(rule: Rule, same: str, tools: list[Tool]) -> None:
    types: dict[str, str] = {}
    for tool in tools:
        arguments = tool.parameters.get("properties", {})
        if same not in arguments:
            raise UsageError(
                f"rule {rule.name!r}: {tool.name} has no argument {same!r}. "
                f"It has: {', '.join(arguments) or 'none'}"
            )
        schema = arguments[same]
        if not isinstance(schema, bool) and isinstance(kind := schema.get("type"), str):
            types.setdefault("number" if kind == "integer" else kind, tool.name)
    if len(types) > 1:
        found = " and ".join(f"a {kind} in {name}" for kind, name in types.items())
        raise UsageError(
            f"rule {rule.name!r}: {same!r} is {found}, so it is never the same. "
            "Make same= a function"
        )
