"""Rules as properties: they watch the calls of one session, and refuse nothing.

This shares no logic with `Case`, which enforces rules, so that it can be a test of that too.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from inspect import isawaitable
from itertools import count
from typing import Any

from attrs import define, evolve, field, frozen

from covo_fsm._support.callbacks import awaited
from covo_fsm.errors import InvalidArguments
from covo_fsm.rules.case import FALSE_TEXTS, Outcome
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.keys import ANY_KEY, ONE_KEY, key_of
from covo_fsm.rules.selection import Call, Selection, as_verdict
from covo_fsm.rules.values import Reading, as_read
from covo_fsm.tools.definition import Tool


@frozen
class Violation:
    """A call that broke a rule.

    Attributes:
        rule: The rule's name.
        call_id: The call. For `always`, it is the one whose debt an answer left unpaid.
        tool: The name of that call's tool.
        reason: The rule's reason.
    """

    rule: str
    call_id: str
    tool: str
    reason: str

    def __str__(self) -> str:
        return f"call {self.call_id!r} of {self.tool} breaks the rule {self.rule}. {self.reason}"


@define(eq=False)
class Sighting:
    """One call. `started` and `ended` give its place among the others."""

    id: str
    call: Call
    values: dict[str, Any]  # what the function gets, where that is known
    is_check: bool
    approved: bool
    started: int
    ended: int = 0
    outcome: Outcome = "unknown"
    roles: dict["_Watch", tuple[str | None, bool]] = field(factory=dict)

    @classmethod
    def of(cls, id: str, name: str, arguments: Any, tool: Tool | None, *rest: Any) -> "Sighting":
        """With the `tool`, the arguments are read as its function would get them."""
        values, read = arguments, Reading(name, arguments)
        with suppress(InvalidArguments):  # the tool may have changed since the call
            if tool is not None:
                data, parsed = tool.parse(tool.defaults | arguments)
                values = {key: parsed.get(tool.keyword_of(key), data[key]) for key in data}
                read = as_read(tool, data, parsed)
        return cls(id, read.call(), values, bool(tool and tool.is_check), *rest)


class Observer:
    """Is told when each call starts and ends, and when the agent answers."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._watches = [_Watch(rule) for rule in rules]
        self._by_tool = defaultdict(list)
        for watch in self._watches:
            for name in watch.rule.tool_names:
                self._by_tool[name].append(watch)
        self._in_doubt: dict[object, Sighting] = {}
        self._returned: set[object] = set()
        self._clock = count(1)
        self._judged_from = 0

    def start(
        self, key: object, id: str, name: str, arguments: Any, tool: Tool | None, approved: bool
    ) -> object:
        """A call starts. If one with this `key` is still in doubt, this is it, and counts once.

        Returns a value that is equal for calls that all the rules select alike.
        """
        if key in self._in_doubt:
            self.end(key, "unknown")
        elif name in self._by_tool:
            seen = Sighting.of(id, name, arguments, tool, approved, next(self._clock))
            self._in_doubt[key] = seen
            for watch in self._by_tool[name]:
                _blaming(watch, seen, watch.start)
            return tuple((own is None, counts) for own, counts in seen.roles.values())
        return None

    def has_settled(self, key: object) -> bool:
        """Whether this call has returned. If its result was lost, it may start again."""
        return key in self._returned

    def end(self, key: object, outcome: Outcome, result: str | None = None) -> None:
        """A call is over."""
        seen = self._in_doubt.get(key)
        if seen is None or (outcome == "nothing" and seen.ended):  # its first start still counts
            return
        if outcome == "returned" and seen.is_check and result in FALSE_TEXTS:
            outcome = "false"
        seen.outcome, seen.ended = outcome, next(self._clock)
        if outcome != "unknown":
            del self._in_doubt[key]
        if outcome in ("returned", "false"):
            seen.call = evolve(seen.call, result=result)
            self._returned.add(key)
        for watch in seen.roles if outcome != "nothing" else ():
            _blaming(watch, seen, watch.end)

    def answer(self) -> None:
        """The agent has answered."""
        self._count_unfinished()
        for watch in self._watches:
            watch.broken += watch.debts.values()
        self.drop_debts()

    def drop_debts(self) -> None:
        """A run has failed, which drops what `always` was owed."""
        for watch in self._watches:
            watch.debts.clear()

    def excuse_all_so_far(self) -> None:
        """The calls until now still count, but none of them is reported."""
        self._judged_from = next(self._clock)

    def violations(self) -> list[Violation]:
        """All that are broken so far, in the order of the calls."""
        self._count_unfinished()
        found = [(seen, watch.rule) for watch in self._watches for seen in watch.culprits()]
        found = [pair for pair in found if pair[0].started >= self._judged_from]
        found.sort(key=lambda pair: pair[0].started)
        return [Violation(rule.name, seen.id, seen.call.name, rule.reason) for seen, rule in found]

    def _count_unfinished(self) -> None:
        for key in [key for key, seen in self._in_doubt.items() if not seen.ended]:
            self.end(key, "unknown")


class _Watch:
    """One rule. A call's role in it is its key, if the rule is about it, and whether it counts.

    Whether a call happened is known only at its end, and so limits are judged last of all.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.broken: list[Sighting] = []
        self.debts: dict[str, Sighting] = {}
        self._latest: dict[str, Call] = {}
        self._limited: list[tuple[Sighting, str]] = []
        self._counted: dict[Sighting, str] = {}

    def start(self, seen: Sighting) -> None:
        rule = self.rule
        key = self._key(seen) if selects(rule.tools, seen.call) else None
        counts = key is not None if rule.kind == "at_most" else selects(rule.after, seen.call)
        seen.roles[self] = key, counts
        if key is None or rule.kind == "always" or (seen.approved and rule.otherwise == "ask"):
            return
        if rule.kind != "only":
            self._limited.append((seen, key))
        elif not self._is_unlocked(key, seen.call):
            self.broken.append(seen)

    def _is_unlocked(self, key: str, call: Call) -> bool:
        rule, earlier = self.rule, self._latest.get(key)
        if earlier is None or (callable(rule.same) and key == key_of(None)):
            return False
        return rule.where is None or as_verdict(_now(rule.where(call, earlier)), rule.where)

    def end(self, seen: Sighting) -> None:
        rule, (key, counts) = self.rule, seen.roles[self]
        has_succeeded = seen.outcome == "returned"
        if rule.kind == "only":
            if counts and (has_succeeded or (seen.outcome == "false" and rule.where)):
                self._latest[self._key(seen)] = seen.call
        elif rule.kind != "always":
            if counts:
                self._counted[seen] = key if rule.kind == "at_most" and key else self._key(seen)
        else:
            if counts:
                self.debts[self._key(seen)] = seen
            for owed in (key, ANY_KEY) if key is not None and has_succeeded else ():
                debt = self.debts.get(owed)
                if debt and (debt is seen or debt.ended < seen.started):
                    del self.debts[owed]

    def _key(self, seen: Sighting) -> str:
        same = self.rule.same
        if not callable(same):
            return ONE_KEY if same is None else key_of(seen.values.get(same))
        if not seen.ended or seen.outcome != "unknown":
            return key_of(_now(same(seen.call)))
        with suppress(Exception):  # it needs the result, and there is none
            if (value := _now(same(seen.call))) is not None:
                return key_of(value)
        return ANY_KEY

    def culprits(self) -> Iterator[Sighting]:
        yield from (seen for seen in self.broken if seen.outcome != "nothing")
        starts = defaultdict(list)
        for seen in sorted(self._counted, key=lambda seen: seen.started):
            starts[self._counted[seen]].append(seen.started)
        for seen, key in self._limited:
            earlier = sum(bisect_left(starts[each], seen.started) for each in (key, ANY_KEY))
            if seen.outcome != "nothing" and earlier >= self.rule.limit:
                yield seen


def selects(selection: Selection, call: Call) -> bool:
    """Whether a call is among those selected."""
    return any(
        each.name == call.name and all(as_verdict(_now(p(call)), p) for p in each.predicates)
        for each in selection
    )


def _now(answer: object) -> object:
    """What a function gave. An async one gets a loop of its own, since the caller's may be busy."""
    if not isawaitable(answer):
        return answer
    waiting: Awaitable[object] = answer
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, asyncio.run, awaited(waiting)).result()


def _blaming(watch: _Watch, seen: Sighting, step: Callable[[Sighting], None]) -> None:
    try:
        step(seen)
    except Exception as error:
        error.add_note(f"In the rule {watch.rule.name}, at call {seen.id!r} of {seen.call.name}")
        raise
