"""Levels in a component that rise and fall with a run, and so must fall when a run goes wrong."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import FunctionType
from typing import Any

from covo_fsm.hooks.chain import name_of
from covo_fsm.testing.insides import differing, levels, names_in, walk
from covo_fsm.testing.laws import Law, Suspicion, is_theirs

LISTED_PARTS = ("hooks", "extensions", "middleware", "tools")
STATE = "context.state"
# What code uses that takes entries out of a dict, or that builds it anew without some.
REMOVALS = {"pop", "popitem", "clear", "DELETE_SUBSCR", "MAP_ADD", "filter", "items"}


def parts_in(options: Mapping[str, Any], key: str) -> Sequence[Any]:
    """The parts that one of an agent's options lists. A function that chooses tools is one."""
    given = options.get(key, ())
    return [given] if callable(given) else given


class Gauges:
    """The levels of one agent's parts, from the moment that it has opened.

    A gauge is a level that moves in runs which go well, and is back at the end of each: the room in
    a semaphore, a count of calls under way, a dict of start times. Logs, caches and counts of
    failures are none.
    """

    def __init__(self, options: Mapping[str, Any], deps: Any) -> None:
        self.parts = [(name_of(p), p) for key in LISTED_PARTS for p in parts_in(options, key)]
        self.parts.append(("deps", deps))
        self.at_first = self._at_rest = self.read()
        self._moved: set[str] = set()
        self._unsettled: set[str] = set()
        self._known: set[str] = set()  # those that have moved in earlier runs

    def read(self, state: Mapping[str, Any] | None = None) -> Counter[str]:
        """The levels now, with those of a session's state."""
        return levels([*self.parts, *_keys(state or {})])

    @property
    def learnt(self) -> set[str]:
        """The paths of the gauges, going by `note` and `settle`."""
        return self._moved - self._unsettled

    def note(self, state: Mapping[str, Any]) -> None:
        """Look at the levels in the middle of a run."""
        self._moved |= differing(self.read(state), self._at_rest)

    def settle(self, state: Mapping[str, Any], went_well: bool) -> None:
        """Look at them once it has ended."""
        before, self._at_rest = self._at_rest, self.read(state)
        if went_well:
            self._unsettled |= differing(before, self._at_rest)
        else:
            self._moved -= differing(before, self._at_rest) - self._known
        self._known = set(self._moved)

    def leak(self, known: set[str]) -> Suspicion | None:
        """The error for one of these gauges that is not where it was at first."""
        now = self.read()
        for path in sorted(differing(now, self.at_first) & known):
            how = (
                f"with no run under way, {path} is {now[path]} and not {self.at_first[path]}; "
                "it is put back when all goes well, so do that whatever the outcome"
            )
            return Suspicion(str(Law.NOTHING_LEFT_BEHIND.broken(how)))
        return None

    def require_runs_forgotten(self, run_ids: Collection[str]) -> None:
        """Raise if a dict has an entry for each of these runs, and no code could take one out."""
        things = list(walk(self.parts[:-1]))  # `deps` may stand in for a database
        codes = [each.__code__ for _, each in things if isinstance(each, FunctionType)]
        for path, thing in things if len(run_ids) > 1 else ():
            has_all = type(thing) in (dict, defaultdict) and all(id in thing for id in run_ids)
            if has_all and not any(REMOVALS & names_in(code) for code in filter(is_theirs, codes)):
                how = f"{path} has an entry for each run that has ended, and nothing removes one"
                raise Law.NOTHING_LEFT_BEHIND.broken(how)


def _keys(state: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{STATE}[{key!r}]", value) for key, value in state.items()]


def left_in(state: Mapping[str, Any], known: set[str]) -> list[str]:
    """Those of these gauges that stand above zero in a session's state."""
    return sorted((+levels(_keys(state))).keys() & known)
