"""One call before some rules: what they say of it, and what they remember of it.

Each rule remembers one value for each key:

    only              the latest call that counts, if it has a `where`; or else just its tool
    never, at_most    how many calls may have happened
    always            how many calls have made a debt

A call is counted before it starts, and the count is taken back if it did not happen. So a crash
needs no repair, and two calls that run side by side cannot both be the last that is allowed.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import json_copy
from covo_fsm._support.log import log
from covo_fsm.errors import Deny
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.keys import ANY_KEY, ONE_KEY, key_of
from covo_fsm.rules.rulebook import Rulebook
from covo_fsm.rules.selection import Call, holds, selects
from covo_fsm.rules.values import Reading, as_remembered

Outcome = Literal["returned", "false", "nothing", "unknown"]
FALSE_TEXTS = ("false", "False", "null", "0", "0.0", "", "[]", "{}")  # as the result of a check
Memory = dict[str, dict[str, Any]]
Count = tuple[str, str]  # a rule's name, and a key


class RuleBroken(Deny):
    """A call, or an answer, goes against this `rule`."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(f"Refused by the rule {rule.name}. {rule.reason}")
        self.rule = rule


class Case:
    """One call, and the rules that share one session's `memory`.

    Attributes:
        counted: Where the memory has counted this call already.
        asks: The rules that want a person's approval of it.
    """

    def __init__(self, rules: Rulebook, memory: Memory, counted: Iterable[Count]) -> None:
        self.counted = {each for each in counted if each[0] in rules.by_name}
        self.asks: list[Rule] = []
        self._rules = rules
        self._memory = memory
        self._limits: list[tuple[Rule, str]] = []  # that it has passed, with its key for each
        self._remembering: dict[Count, Rule] = {}
        self._paying: list[Count] = []
        self._tried: set[Count] = set()  # by a write that may have failed, and landed even so

    # Before the call

    async def judge(self, call: Call, value_of: Callable[[str], object], may_refuse: bool) -> None:
        """Ask the rules in order, and raise `RuleBroken` for the first that denies.

        Args:
            value_of: Gives the value that the function will get for an argument.
            may_refuse: False for a call that is under way, which is only to be remembered.
        """

        async def key(rule: Rule) -> str:
            if isinstance(rule.same, str):
                return key_of(value_of(rule.same))
            return ONE_KEY if rule.same is None else key_of(await awaited(rule.same(call)))

        self.asks, self._limits, self._remembering, self._paying = [], [], {}, []
        rules = self._rules.by_tool.get(call.name, ())
        for rule in rules:
            with _blaming(rule):
                if await selects(rule.tools, call):
                    await self._submit_to(rule, await key(rule), call, may_refuse)
        for rule in rules:
            with _blaming(rule):
                if await selects(rule.after, call):  # a function may need the result, so it waits
                    own = ANY_KEY if callable(rule.same) else await key(rule)
                    self._remembering[rule.stored_as, own] = rule

    async def _submit_to(self, rule: Rule, key: str, call: Call, may_refuse: bool) -> None:
        if rule.kind == "at_most":
            self._remembering[rule.stored_as, key] = rule
        if rule.kind == "always":
            self._paying.append((rule.stored_as, key))
        elif may_refuse and not await self._allows(rule, key, call):
            if rule.otherwise == "deny":
                raise RuleBroken(rule)
            self.asks.append(rule)
        elif may_refuse and rule.kind != "only":
            self._limits.append((rule, key))

    async def _allows(self, rule: Rule, key: str, call: Call) -> bool:
        if rule.kind != "only":
            return self._is_within_limit(rule, key)
        earlier = self._memory.get(rule.stored_as, {}).get(key)
        # The rule may have been another when this was stored.
        if not isinstance(earlier, dict) or all(e.name != earlier.get("name") for e in rule.after):
            return False
        if callable(rule.same) and key == key_of(None):  # the function has found nothing
            return False
        if rule.where is None:
            return True
        read = as_remembered(earlier)
        return read is not None and await holds(rule.where, call, read.call())

    def _is_within_limit(self, rule: Rule, key: str) -> bool:
        counts = (rule.stored_as, key), (rule.stored_as, ANY_KEY)
        return sum(self._count(each) - (each in self.counted) for each in counts) < rule.limit

    def _count(self, count: Count) -> int:
        value = self._memory.get(count[0], {}).get(count[1], 0)
        return value if type(value) is int else 1  # a rule of another kind once had this name

    @property
    def to_count(self) -> set[Count]:
        """Where the call counts, unless it turns out not to have happened."""
        return {count for count, rule in self._remembering.items() if rule.kind != "only"}

    def at_start(self, counts: Collection[Count]) -> Memory:
        """The news of counting the call there. Raises if another has used up a limit meanwhile."""
        for rule, key in self._limits:
            if not self._is_within_limit(rule, key):
                raise RuleBroken(rule)
        self._tried.update(counts)
        return self._recounted(counts)

    def _recounted(self, counts: Collection[Count]) -> Memory:
        news: Memory = {}
        for count in self.counted.symmetric_difference(counts):
            total = self._count(count) + (1 if count in counts else -1)
            news.setdefault(count[0], {})[count[1]] = total if total > 0 else None
        return news

    # After the call

    async def at_end(
        self, call: Call | None, outcome: Outcome, may_pay: bool
    ) -> Callable[[Reading | None], Memory]:
        """Find the keys that had to wait. Returns what gives the news, from the call as stored.

        `call` is `None` if its arguments can no longer be read.
        """
        counts: set[Count] = set()
        for name, key in self.counted if outcome != "nothing" else ():
            counts.add((name, await self._late_key(self._rules.by_name[name], key, call)))
        marks: dict[Count, Rule] = {}
        for (name, key), rule in self._remembering.items():
            is_met = outcome == "returned" or (outcome == "false" and rule.where)
            if rule.kind == "only" and is_met:
                marks[name, await self._late_key(rule, key, call)] = rule

        def news(stored: Reading | None) -> Memory:
            changes = self._recounted(counts)
            self._settle_debts(changes, counts, pays=outcome == "returned" and may_pay)
            for (name, key), rule in marks.items():
                mark = stored._asdict() if stored and rule.where else {"name": call and call.name}
                changes.setdefault(name, {})[key] = json_copy(mark)
            return self._to_write(changes)

        return news

    def _settle_debts(self, changes: Memory, counts: Collection[Count], pays: bool) -> None:
        for name, key in self._paying if pays else ():
            changes.setdefault(name, {}).update(dict.fromkeys((key, ANY_KEY)))
        for name, key in counts:  # a debt stands, though one was paid while the call ran
            if self._rules.by_name[name].kind == "always" and not self._paying:
                changes.setdefault(name, {})[key] = max(self._count((name, key)), 1)

    @property
    def keeps_result(self) -> bool:
        """Whether a `where` will want to see the result."""
        return any(rule.where for rule in self._remembering.values())

    async def _late_key(self, rule: Rule, key: str, call: Call | None) -> str:
        if key != ANY_KEY or call is None or not callable(rule.same):
            return key
        if call.result is not None:
            with _blaming(rule):
                return key_of(await awaited(rule.same(call)))
        with suppress(Exception):  # it needs the result, and there is none
            if (value := await awaited(rule.same(call))) is not None:
                return key_of(value)
        log.warning("the outcome of %s is unknown, so %s counts it for all", call.name, rule.name)
        return ANY_KEY

    def _to_write(self, news: Memory) -> Memory:
        """What differs from the memory, and the true count where a failed write may have landed."""
        changed = {
            name: {k: v for k, v in values.items() if self._memory.get(name, {}).get(k) != v}
            for name, values in news.items()
        }
        for name, key in self._tried - self.counted:
            changed.setdefault(name, {}).setdefault(key, self._count((name, key)) or None)
        return {name: values for name, values in changed.items() if values}


@contextmanager
def _blaming(rule: Rule) -> Iterator[None]:
    """A traceback through a lambda does not say whose it is."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Deny):
            error.add_note(f"In the rule {rule.name}")
        raise
