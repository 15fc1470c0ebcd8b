"""Whether two calls can affect each other, and so must be taken in order."""

from collections import defaultdict
from collections.abc import Collection

from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.keys import ANY_KEY

Keys = defaultdict[str, set[str]]  # by the name of a rule


class Footprint:
    """What some calls read of the rules' memory, and what they write to it.

    Two writes do not clash, since counts and marks add up in any order.
    """

    def __init__(self) -> None:
        self._reads: Keys = defaultdict(set)
        self._writes: Keys = defaultdict(set)

    def add(self, name: str, key: str, reads: bool, writes: bool) -> None:
        """Add one key of one name."""
        if reads:
            self._reads[name].add(key)
        if writes:
            self._writes[name].add(key)

    def add_rule(self, rule: Rule, tools: Collection[str], key: str) -> None:
        """Add what calls of these tools do under a rule."""
        writes = any(each.name in tools for each in rule.remembered)
        reads = any(each.name in tools for each in rule.tools)
        keeps_latest = writes and rule.where is not None  # then the order of writes does count
        self.add(rule.name, key, reads or keeps_latest, writes)

    def absorb(self, other: "Footprint") -> None:
        """Add all of another."""
        for mine, theirs in ((self._reads, other._reads), (self._writes, other._writes)):
            for name, keys in theirs.items():
                mine[name] |= keys

    def clashes_with(self, other: "Footprint") -> bool:
        """Whether one writes what the other reads."""
        return _meet(other._reads, self._writes) or _meet(other._writes, self._reads)


def _meet(some: Keys, others: Keys) -> bool:
    return any(
        ANY_KEY in keys or ANY_KEY in others[name] or not keys.isdisjoint(others[name])
        for name, keys in some.items()
        if name in others
    )
